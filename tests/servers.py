"""A real server for the pass that is running."""

import contextlib

from testbed import comfyui
from testbed.server import ComfyServer, fully_loading_flags, on_virtual_cards


@contextlib.contextmanager
def serving(config, folder, models_dir, *card_options, machine=None):
    flags, launcher = ["--preview-method", "latent2rgb"], None
    if config.option.frontend:
        flags += ["--front-end-root", str(comfyui.frontend(config.option.frontend))]
    machine = machine or config.option.machine
    if machine == "cpu":
        flags.append("--cpu")
    elif machine == "cuda":
        flags += fully_loading_flags()
    else:
        launcher = on_virtual_cards(*card_options, *["--dynamic-vram"] * config.option.dynamic_vram)
    with ComfyServer(folder, flags, launcher, models_dir) as server:
        assert ("DynamicVRAM support detected" in server.log) == ("--dynamic-vram" in (launcher or ()))
        yield server
    assert "STREAM RACE" not in server.log


@contextlib.contextmanager
def held_queue(server):
    """What is queued meanwhile is validated, and never runs."""
    holder = server.queue({"1": {"class_type": "TestbedWait", "inputs": {}}})
    server.wait_for_event(holder, "executing")
    try:
        yield
    finally:
        server.post("/queue", {"clear": True})
        server.post("/interrupt")
        server.wait(holder)


def with_digest(graph, *outputs):
    return graph.prompt, graph.add("TestbedDigest", value=outputs[-1])


def sha256(server, job):
    prompt, digest = with_digest(*job)
    found = server.run(prompt).digest(digest)
    assert found["finite"]
    return found["sha256"]
