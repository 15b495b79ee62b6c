"""The demo's photograph: reading it, doing without the trained VAE, and what bands do with that VAE."""

import subprocess
import sys

import numpy
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

import demo
from testbed import comfyui, contact_sheet, photos, round_trips, trained_vae
from testbed.server import ComfyServer, on_virtual_cards
from testbed.testbed_nodes import psnr

pytestmark = pytest.mark.cpu_only

RED, BLUE, WHITE, GREY = (255, 0, 0), (0, 0, 255), (255, 255, 255), (100, 100, 100)


def read_back(path, picture, **options):
    picture.save(path, **options)
    return photos.read_photo(path)


def near(colour):
    return pytest.approx(colour, abs=3)


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "options", "expected"),
    [
        ("RGB", RED, "webp", {"lossless": True}, RED),
        ("L", 100, "jpg", {}, GREY),
        ("1", 1, "png", {}, WHITE),
        ("CMYK", (0, 255, 255, 0), "jpg", {}, RED),
        ("RGBA", (255, 0, 0, 128), "png", {}, (255, 127, 127)),
        ("LA", (0, 0), "png", {}, WHITE),
        ("P", RED, "gif", {"transparency": 0}, WHITE),
        ("I;16", 100 * 257, "png", {}, GREY),
        ("I;16B", 100 * 257, "tif", {}, GREY),
        ("F", 100 / 255, "tif", {}, GREY),
        ("RGB", RED, "png", {"icc_profile": b"broken"}, RED),
    ],
)
def test_a_photograph_keeps_its_colour_in_any_mode(tmp_path, mode, value, suffix, options, expected):
    photo = read_back(tmp_path / f"été 写真.{suffix}", Image.new(mode, (40, 30), value), **options)
    assert photo.mode == "RGB" and photo.getpixel((9, 9)) == near(expected)


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    photo = read_back(tmp_path / "photo.png", Image.new("RGB", (40, 30), RED), icc_profile=swapped)
    assert photo.getpixel((9, 9)) == near(BLUE) and "icc_profile" not in photo.info


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_photograph_taken_sideways_is_upright(tmp_path, suffix):
    sideways, exif = Image.new("RGB", (2400, 1600), BLUE), Image.Exif()
    sideways.paste(RED, (0, 0, 1200, 1600))
    exif[ExifTags.Base.Orientation] = 6  # its left edge is the top
    photo = read_back(tmp_path / f"photo.{suffix}", sideways, exif=exif)
    assert photo.height > photo.width
    assert photo.getpixel((9, 9)) == near(RED) and photo.getpixel((9, photo.height - 9)) == near(BLUE)


@pytest.mark.parametrize(
    ("size", "aspect"),
    [((1, 1), 1), ((451, 301), 1.5), ((9000, 7), 2), ((3, 700), 0.5), ((16320, 12240), 4 / 3)],
)
def test_any_size_becomes_one_that_the_vae_takes_whole(tmp_path, size, aspect):
    photo = read_back(tmp_path / "photo.jpg", Image.new("L", size))
    assert photo.width % 8 == photo.height % 8 == 0
    assert photo.width * photo.height == pytest.approx(photos.AREA, rel=0.03)
    assert photo.width / photo.height == pytest.approx(aspect, rel=0.03)


@pytest.fixture
def run_demo(monkeypatch, tmp_path):
    """The demo's `main` in this process. Its first part only notes that it ran, and gives `first_part`."""

    def run(*arguments, first_part=True):
        monkeypatch.setattr(sys, "argv", ["demo.py", *map(str, arguments)])
        monkeypatch.setattr(demo, "compare_workflows", lambda *_: [print("first part"), first_part][1])
        return demo.main()

    monkeypatch.setattr(demo.environment, "enter", lambda: None)
    monkeypatch.setattr(demo, "DEMO", tmp_path / "demo")
    return run


@pytest.mark.parametrize(
    ("name", "cause", "way_out"),
    [
        ("missing.jpg", "there is no file", "check the name"),
        ("album", "is a folder", "name one file"),
        ("notes.jpg", "is not a picture", "JPEG or PNG"),
        ("cut.png", "truncated", "Export it again"),
    ],
)
def test_a_bad_photograph_is_refused_before_anything_runs(run_demo, tmp_path, capsys, name, cause, way_out):
    (tmp_path / "album").mkdir()
    (tmp_path / "notes.jpg").write_text("not a picture")
    (tmp_path / "cut.png").write_bytes(photos.sample_path().read_bytes()[:50_000])
    with pytest.raises(SystemExit) as refusal:
        run_demo("--photo", tmp_path / name)
    printed = capsys.readouterr()
    message = f"{printed.err}{refusal.value.code}"
    assert refusal.value.code and name in message and cause in message and way_out in message
    assert "first part" not in printed.out


@pytest.mark.parametrize(("first_part", "status"), [(True, 0), (False, 1)])
def test_without_the_model_the_demo_says_so_and_keeps_its_status(
    run_demo, monkeypatch, tmp_path, capsys, first_part, status
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(trained_vae, "FOLDER", tmp_path / "empty")
    assert run_demo(first_part=first_part) == status
    printed = capsys.readouterr().out
    assert "first part" in printed and "could not be downloaded" in printed
    assert not list(tmp_path.rglob("*.jpg"))


def test_the_demo_s_help_needs_no_package():
    command = [sys.executable, "-S", comfyui.ROOT / "scripts" / "demo.py", "--help"]
    assert b"--photo" in subprocess.run(command, capture_output=True, check=True).stdout


def test_the_sheet_shows_each_picture_above_its_amplified_difference():
    reference = torch.full((64, 320, 3), 100 / 255)
    sheet = numpy.array(contact_sheet.draw({"one": reference, "other": reference + 10 / 255}, "one", ""))

    def blocks(column):
        values, counts = numpy.unique(sheet[:, column, 0], return_counts=True)
        return set(values[counts == 64].tolist())

    assert blocks(310) == {100, 0} and blocks(-20) == {110, 10 * contact_sheet.GAIN}


def test_with_the_trained_vae_bands_are_far_nearer_to_the_whole_than_tiles(tmp_path):
    """On a virtual card, because RAM is too unsteady for a limit that gives so small a crop bands."""
    if torch.version.cuda is None:
        pytest.skip("Virtual GPUs need a CUDA build of torch.")
    try:
        vae_file = trained_vae.download()
    except trained_vae.ModelUnavailable as error:
        pytest.skip(f"{trained_vae.REPOSITORY} could not be downloaded. {error}")
    whole, tiled = round_trips.whole(vae_file), round_trips.tiled(vae_file, 64)
    # One limit cannot band both passes of so small a crop, so only the decodes differ.
    (encode,) = whole.stages["encode"]
    tiled.prompt[encode.id] = whole.prompt[encode.id]
    folders = [("vae", vae_file.parent)]
    with ComfyServer(tmp_path, ["--fp32-vae"], on_virtual_cards(), model_folders=folders) as server:
        round_trips.put_photo(server, photos.read_photo(photos.sample_path()).crop((136, 24, 200, 152)))
        limit_mib = round_trips.banding_limit_mib(server, vae_file, on_gpu=True, kinds=["decode"])
        pictures = []
        for workflow in (whole, tiled, round_trips.staged(vae_file, limit_mib, on_gpu=True)):
            run = server.run(workflow.prompt)
            pictures.append(round_trips.take_picture(server))
        assert server.get(f"/stagehand/runs/{run.prompt_id}")["stages"][-1]["way"] == "banded"
    expected, tiles, bands = pictures
    assert psnr(bands, expected) > 80 and psnr(tiles, expected) < 40
