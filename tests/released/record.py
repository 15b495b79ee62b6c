"""Freezes this checkout's interface in the next vN folder. Run it once, on the commit that is released:

    python scripts/test.py --machine cpu tests/released/record.py

A folder is never edited or recorded again. It holds its own requests, so those below may change freely.
"""

import json
import shutil
from pathlib import Path

from plans import described
from released import observing
from testbed import models
from testbed.comfyui import ROOT
from testbed.graphs import Graph
from testbed.workflows import Job, add_loader, add_stages, stock

JOB = Job((("checkpoints", Path(models.SD15)),), size=32, steps=1)
LLAMA = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "float16", "vocab_size": 256,
    "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2,
}  # fmt: skip
POLICY = {
    "mode": "manual", "primary_device": "second", "eligible_devices": "GPU-1a, GPU-2b", "reserve_mb": 4096,
    "require_all": True, "allow_cpu": True, "cpu_memory_mb": 512, "overrides": "vae = cpu\n# a comment",
}  # fmt: skip
DEVICE_MAP = [
    "device_map",
    "max_memory",
    "visible_devices",
    "dtype",
    "valid",
    "status",
    "blockers",
    "warnings",
]

# One recording shows only one of the two, depending on the machine or the finding.
NULLABLE = {
    "cgroup_limit_mb": ["integer", "null"],
    "free_mb": ["integer", "null"],
    "foreign_pids": ["array", "null"],
    "blockers[].node_id": ["null", "string"],
    "warnings[].node_id": ["null", "string"],
}


def job(size=32, batch=1, holding="disk", vram_gb=0, file=models.SD15, text="a fox", **decoding):
    graph = Graph()
    limit = {"vram_limit": graph.add("StagehandVRAMLimit", vram_gb=vram_gb, ram_gb=0)} if vram_gb else {}
    loader = add_loader(graph, (("checkpoints", Path(file)),), holding=holding, **limit)
    (decode,) = add_stages(graph, loader, Job((), prompt=text, steps=1), (size, size))["decode"]
    graph.prompt[decode.id]["inputs"].update(decoding)
    last(graph.prompt, "EmptyLatentImage")["batch_size"] = batch
    graph.add("PreviewImage", images=decode)
    return graph.prompt


def last(prompt, class_type):
    return [node["inputs"] for node in prompt.values() if node["class_type"] == class_type][-1]


def analyses():
    def on(prompt, name="one-24gb", **card):
        return {"prompt": prompt, "machine": described(name, **card)}

    hidden, again = job(), job()
    last(hidden, "StagehandVRAMConfig")["computation_device"] = "GPU-22222222"
    again["encode"] = {"class_type": "StagehandVAEEncode", "inputs": {"pixels": ["8", 0], "vae": ["4", 2]}}
    again["digest"] = {"class_type": "TestbedDigest", "inputs": {"value": ["encode", 0]}}
    return {
        "this machine": {"prompt": again},
        "a shared card": on(job(), "laptop-12gb-shared"),
        "stock loaders": on(stock(JOB).prompt),
        "a split batch": on(job(512, batch=8, vram_gb=3)),
        "bands and an eviction": on(job(512, holding="cuda", vram_gb=0.7)),
        "tiles": on(job(512, tiling="always", tile_size=256)),
        "no room": on(job(512, vram_gb=0.01)),
        "a missing file": on(job(file="absent.safetensors")),
        "a hidden card": on(hidden, "24gb-and-12gb", device=None),
        "no graph": {},
    }


def conversions():
    def drawn(number, class_type, value, inputs=(), outputs=()):
        return {
            "id": number, "type": class_type, "pos": [400 * number, 0], "size": [300, 100], "mode": 0,
            "inputs": inputs, "outputs": outputs, "properties": {}, "widgets_values": [value],
        }  # fmt: skip

    outputs = [
        {"name": each, "type": each, "links": [1] * (each == "CLIP")} for each in ("MODEL", "CLIP", "VAE")
    ]
    nodes = [
        drawn(1, "CheckpointLoaderSimple", models.SD15, outputs=outputs),
        drawn(2, "CLIPTextEncode", "a fox", [{"name": "clip", "type": "CLIP", "link": 1}]),
        drawn(3, "UnetLoaderGGUF", "other.gguf"),
    ]
    workflow = {"last_node_id": 3, "last_link_id": 1, "nodes": nodes, "links": [[1, 1, 1, 2, 0, "CLIP"]]}
    foreign = {"class_type": "UnetLoaderGGUF", "inputs": {"unet_name": "other.gguf"}}
    return {
        "API format": {"prompt": {**stock(JOB).prompt, "99": foreign}},
        "editor format": {"workflow": {**workflow, "version": 0.4}},
        "no graph": {},
    }


def test_record(studio, tmp_path):
    name = f"v{len(observing.RELEASES) + 1}"
    release = tmp_path / name
    shutil.copytree(ROOT / "workflows", release / "workflows", ignore=shutil.ignore_patterns("*.jpg"))
    shutil.copytree(ROOT / "tests" / "machines", release / "machines")
    requests = {
        "posts": {"/stagehand/analyze": analyses(), "/stagehand/convert": conversions()},
        "run": job(text=name),  # ComfyUI would answer another release's same job from its cache
        "language_model": LLAMA,
        "device_maps": {
            "a shared card": ["laptop-12gb-shared.json"],
            "no room": ["one-24gb.json", "--reserve-mb", "99999"],
        },
        "policy": POLICY,
    }
    info = studio.get("/object_info")
    answers = observing.answers(studio, requests, release, tmp_path)
    for types in (each["types"] for each in answers.values()):
        types.update({path: both for path in types for end, both in NULLABLE.items() if path.endswith(end)})
    # A better estimate may rightly end this warning.
    codes = answers["POST /stagehand/analyze"]["words"]["placement_plan.warnings[].code"]
    codes[:] = [code for code in codes if code != "tight"]
    recorded = {
        "requests": requests,
        "answers": answers,
        "nodes": observing.nodes(info),
        "commands": observing.command_line(),
        "programs": {"entry_points": observing.entry_points(), "demo_flags": observing.demo_flags()},
        "library": {
            "signatures": observing.signatures(),
            "policy": observing.policy_fields(POLICY),
            "device_map": observing.device_map_attributes(tmp_path, DEVICE_MAP),
        },
        "examples": {
            path.name: observing.example(studio, observing.opened(path, info))
            for path in sorted((release / "workflows").iterdir())
        },
        "machines": {
            path.name: observing.machine(studio, path, requests["run"])
            for path in sorted((release / "machines").iterdir())
        },
    }
    for part, data in recorded.items():
        (release / f"{part}.json").write_text(compact(data) + "\n", "utf-8")
    shutil.copytree(release, Path(__file__).with_name(name))


def compact(data, depth=2):
    """A line for each entry of the first two levels."""
    if not (depth and data and isinstance(data, dict)):
        return json.dumps(data, separators=(",", ":"))
    return "{\n" + ",\n".join(f"{json.dumps(key)}:{compact(data[key], depth - 1)}" for key in data) + "\n}"
