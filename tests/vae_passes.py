"""Graphs of one VAE pass, and cards that are too small for it."""

from comfyui_stagehand.placement.units import MIB
from harness import call
from jobs import DISK, STOCK, add_loader
from plans import plan, report
from testbed.graphs import Graph

FIXED_MIB = 64


def decoding(file, shape, settings=DISK, limit=None, change=None, node="StagehandVAEDecode", **inputs):
    """`change` gets the VAE on its way to the node."""
    graph = Graph()
    if settings == STOCK:
        vae, node = graph.add("VAELoader", vae_name=file), node.removeprefix("Stagehand")
    else:
        vae = add_loader(graph, [file], settings, limit)[2]
    if change:
        vae = call(graph, vae, lambda vae: [change(vae), vae][1])
    return graph, graph.add(node, samples=graph.add("TestbedLatent", shape=shape), vae=vae, **inputs)


def on_card(size_mib):
    return {"vram_gb": (FIXED_MIB + size_mib) / 1024}


def last(comfy):
    return report(comfy)["stages"][-1]


def whole_mib(*job):
    """What the whole pass is planned to take on the card, above the fixed allowance."""
    (peak,) = (size for device, size in plan(*job)["stages"][-1]["peak_mb"].items() if device != "cpu")
    return peak - FIXED_MIB


def losing(card, size_mib, vae):
    """Another program takes memory once the pass has been planned and begun."""

    def take(patcher, *_):
        if not taken:
            taken.append(card.used)
            card.capacity = card.used + int(size_mib * MIB)

    taken = []
    vae.patcher.add_callback("on_load_after", take)
