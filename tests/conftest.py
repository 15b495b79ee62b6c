"""Starts a real ComfyUI in this process: on the CPU, two virtual GPUs or a real one. With --pure, none."""

import atexit
import contextlib
import ctypes
import gc
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

# Before torch's first allocation. Page faults would take a sixth of the suite's time.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# A busy machine must not change a plan. The harness and the servers' test pack follow it.
os.environ.setdefault("TESTBED_PLAN_SECONDS", "600")

import pytest
import torch

import virtual_gpu
from real_machine import RealMachine
from testbed import comfyui

CARD_BYTES = [16 << 30, 8 << 30]
MODELS_DIR = comfyui.CACHE / "test-models"
CARDS = pytest.StashKey()
COMFY = pytest.StashKey()
TESTS = Path(__file__).resolve().parent
IS_WINE = sys.platform == "win32" and hasattr(ctypes.cdll.ntdll, "wine_get_version")
PURE_FOLDERS = ("bands", "devices", "language", "planning", "runtime", "slices", "weights")


def pytest_addoption(parser):
    parser.addoption("--machine", choices=["cpu", "gpu", "cuda"], default="cpu", help="ComfyUI's device")
    parser.addoption("--pure", action="store_true", help="only the folders that need no ComfyUI, without it")
    parser.addoption("--thorough", action="store_true", help="also run tests outside their main pass")
    parser.addoption("--dynamic-vram", action="store_true", help="set that switch of newer ComfyUI versions")
    parser.addoption(
        "--half", type=int, choices=[1, 2], help="only every other file, from the first or second"
    )
    parser.addoption("--frontend", metavar="VERSION", help="the editor to test, in place of ComfyUI's own")
    parser.addoption("--rehearse", action="store_true", help="run the tests marked gpu on virtual cards")


def pytest_configure(config):
    if config.option.help:
        return
    config.stash[CARDS] = None
    if not config.option.pure:
        start_comfyui(config)
    elif config.option.machine == "cpu":
        comfyui.import_from_pack("cli")  # gives the pack its name
    else:
        raise pytest.UsageError("--pure runs on the CPU alone.")


def start_comfyui(config):
    base_dir = Path(tempfile.mkdtemp(prefix="stagehand-tests-"))
    atexit.register(shutil.rmtree, base_dir, ignore_errors=True)
    flags = ["--cpu"]
    if config.option.machine == "gpu":
        if torch.version.cuda is None:
            pytest.exit("Virtual GPUs need a CUDA build of torch.", pytest.ExitCode.NO_TESTS_COLLECTED)
        config.stash[CARDS], flags = virtual_gpu.install(CARD_BYTES), virtual_gpu.COMFY_FLAGS
    elif config.option.machine == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError("--machine cuda needs a CUDA card. --machine gpu has virtual ones.")
        config.stash[CARDS], flags = RealMachine(), virtual_gpu.COMFY_FLAGS
    flags = [*flags, *comfyui.editor_flags(base_dir)]
    comfyui.import_comfyui(comfyui.locate(), [*flags, "--base-directory", str(base_dir)])

    from harness import Comfy

    config.stash[COMFY] = Comfy(base_dir, MODELS_DIR)
    if config.option.dynamic_vram and not virtual_gpu.has_dynamic_vram():
        raise pytest.UsageError("This ComfyUI has no dynamic VRAM. Set COMFYUI_PATH to a newer one.")


def pytest_report_header(config):
    if config.option.pure:
        return "no ComfyUI"
    import comfyui_version

    return f"ComfyUI {comfyui_version.__version__}, --machine {config.option.machine}"


def is_pure(path):
    return any(path.resolve().is_relative_to(TESTS / folder) for folder in PURE_FOLDERS)


def pytest_ignore_collect(collection_path, config):
    if collection_path == TESTS / "windows" and sys.platform != "win32":
        return True
    return True if config.option.pure and not is_pure(collection_path) and collection_path != TESTS else None


def pytest_sessionfinish(session):
    if session.config.option.pure and (imported := {"comfy", "folder_paths"} & sys.modules.keys()):
        pytest.exit(f"The pure tests imported {', '.join(sorted(imported))}.", pytest.ExitCode.TESTS_FAILED)


def pytest_collection_modifyitems(config, items):
    """Each pass drops what belongs to the other, so that a skip always means something is missing."""
    for item in items:
        if is_pure(item.path):
            if "models_dir" in item.fixturenames:  # and so `comfy` and `studio`
                raise pytest.UsageError(f"{item.nodeid} needs ComfyUI, so it belongs in another folder.")
            if "cards" not in item.fixturenames:
                item.add_marker(pytest.mark.cpu_only)
        if IS_WINE and (lacking := item.get_closest_marker("not_under_wine")):
            item.add_marker(pytest.mark.skip(f"Wine {lacking.args[0]}"))
        if item.get_closest_marker("cpu_only") and "machine" in item.fixturenames:
            raise pytest.UsageError(f"{item.nodeid} would run in no pass: it is cpu_only and takes machine.")

    files = sorted({item.path for item in items})
    other_half = set(files[2 - config.option.half :: 2]) if config.option.half else ()

    def belongs(item):
        if item.path in other_half:
            return False
        if config.option.machine == "cuda":
            return "machine" not in item.fixturenames and not item.get_closest_marker("cpu_only")
        mainly = item.get_closest_marker("mainly")
        if mainly and mainly.args[0] != config.option.machine and not config.option.thorough:
            return False
        if config.option.machine == "cpu":
            return "machine" not in item.fixturenames
        return not item.get_closest_marker("cpu_only")

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture(scope="session")
def models_dir():
    from testbed import models

    models.write_small_models(MODELS_DIR)
    return MODELS_DIR


@pytest.fixture(scope="session")
def studio(request, tmp_path_factory, models_dir):
    """A server as users meet it: two cards, the pack's own folder, and the examples' files."""
    from example_files import write_stand_ins
    from servers import serving

    if torch.version.cuda is None:
        pytest.skip("Virtual GPUs need a CUDA build of torch.")
    folder = tmp_path_factory.mktemp("studio")
    (folder / "custom_nodes").mkdir()
    assert comfyui.import_from_pack("cli.main").main(["link", str(folder)]) == 0
    write_stand_ins(folder / "models", models_dir)
    with serving(request.config, folder, models_dir, machine="gpu") as server:
        yield server
    shutil.rmtree(folder / "models")


@pytest.fixture
def cards(request):
    """The machine with cards, or None in the CPU pass. Any stream race on virtual ones fails the test."""
    cards = request.config.stash[CARDS]
    yield cards
    if isinstance(cards, virtual_gpu.Machine):
        for card, capacity in zip(cards.cards, CARD_BYTES, strict=True):
            card.capacity, card.capability, card.integrated, card.foreign = capacity, (8, 6), False, 0
            card.pool = None
        cards.refuse_pinning = False
        races, cards.races[:] = list(cards.races), []
        assert races == []


@pytest.fixture
def machine(cards):
    """For tests of the GPU pass alone."""
    return cards


@pytest.fixture
def comfy(request, cards, models_dir, caplog):
    """ComfyUI with nothing cached or loaded. A fault that the pack survives fails the test."""
    comfy = request.config.stash[COMFY]
    comfy.begin()
    caplog.set_level(logging.DEBUG, "comfyui_stagehand")
    with virtual_gpu.dynamic_vram() if request.config.option.dynamic_vram else contextlib.nullcontext():
        yield comfy
        comfy.reset()
    if not request.node.get_closest_marker("falls_back"):
        own = (each for each in caplog.get_records("call") if each.name.startswith("comfyui_stagehand"))
        assert [f"{each.getMessage()} {each.exc_text}" for each in own if each.exc_info] == []


@pytest.fixture
def merging_by_comfyui(comfy, monkeypatch):
    """Plain LoRAs take the way of all other patches, with its large temporaries."""
    low_rank = comfyui.import_from_pack("placement.comfyui.models.low_rank")
    monkeypatch.setattr(low_rank, "_terms_of", lambda patches: [])


@pytest.fixture(params=["beside_reading", "after_reading"])
def merging_order(request, comfy, monkeypatch):
    moving = comfyui.import_from_pack("placement.runtime.moving")
    monkeypatch.setattr(moving, "_MERGES_AFTER_READING", request.param == "after_reading")
    return request.param


@pytest.fixture
def full_flux(comfy):
    from testbed import full_size

    return full_size.write_flux(comfy.base_dir / "models")


@pytest.fixture
def card(machine):
    sys.last_traceback = sys.last_value = None  # a failed test's tensors
    gc.collect()
    return machine.cards[0]
