"""Takes the manual's pictures: python scripts/test.py --machine cpu tests/web/pictures.py"""

import re

import pytest
from PIL import Image

from editor import browsing, expect
from example_files import SD15, example, write_stand_ins
from jobs import STOCK, Job
from servers import serving
from testbed.comfyui import ROOT

FOLDER = ROOT / "docs" / "pictures"


@pytest.fixture
def editor(request, tmp_path, models_dir, monkeypatch):
    monkeypatch.delenv("TESTBED_PLAN_SECONDS")
    write_stand_ins(tmp_path / "models", models_dir, is_full_size=True)
    with serving(request.config, tmp_path, models_dir, machine="gpu") as server, browsing(server) as editor:
        yield editor


def take(editor, name, width, height):
    path = FOLDER / f"{name}.png"
    editor.page.screenshot(path=path, clip={"x": 0, "y": 0, "width": width, "height": height})
    Image.open(path).quantize(256, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def wait_for_plan(editor, words):
    expect(editor.status).to_contain_text(re.compile(words))
    expect(editor.panel).not_to_contain_text("Looking for")


def test_take_the_pictures(editor):
    FOLDER.mkdir(exist_ok=True)
    job = Job("sd15", STOCK, SD15)
    latent = job.graph.add("EmptyLatentImage", width=128, height=128, batch_size=1)
    job.graph.add("SaveImage", images=job.picture(steps=24, latent=latent)[2], filename_prefix="first")
    editor.js("async (prompt) => { await app.loadApiJson(prompt, 'My workflow') }", job.graph.prompt)
    editor.dismiss()
    entry = editor.open_edit_menu().filter(has_text="Convert to Stagehand").last
    entry.hover()
    take(editor, "convert", 700, 560)
    entry.click()
    editor.show_panel()
    expect(editor.panel).to_contain_text("Convert back to stock")
    wait_for_plan(editor, "Fits")
    editor.dismiss()
    take(editor, "plan", 370, 620)
    editor.run()
    expect(editor.panel).to_contain_text(re.compile(r"step 1\d of 24, about"))
    take(editor, "running", 370, 420)
    expect(editor.panel.locator(".stagehand-running")).to_be_empty()
    wait_for_plan(editor, "Fits, about")
    take(editor, "measured", 370, 420)

    editor.open(example("Wan 720p on 6 GB"))
    editor.panel.get_by_label("What if").select_option("RTX 2060")
    editor.panel.get_by_label("RAM, GiB", exact=True).fill("32")
    wait_for_plan(editor, "Fits on RTX 2060")
    editor.dismiss()
    editor.js("() => { Object.assign(app.canvas.ds, {scale: 0.8, offset: [510, 520]}) }")
    editor.page.mouse.move(900, 200)
    take(editor, "editor", 1400, 640)

    editor.open(example("SDXL with a plan per model"))
    editor.panel.get_by_label("What if").select_option("GTX 1650")
    expect(editor.panel.get_by_role("button", name="Apply").first).to_be_visible()
    take(editor, "advice", 370, 420)
