"""The share of stages with a known size in ComfyUI's official templates, once they are converted.

The published models are not at hand, so every file is a stand-in: Flux for pictures, Wan for video, CLIP-L
for text, and their VAEs or Stable Audio's. A node that needs its own model's insides counts as unknown.
"""

import argparse
import json
import re
import sys
import wave
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment

TARGET = 0.95
INPUTS = {"image": "picture.png", "file": "video.mp4", "audio": "sound.wav"}
FOLDERS = {
    "lora_name": "loras",
    "control_net_name": "controlnet",
    "style_model_name": "style_models",
    "audio_encoder_name": "audio_encoders",
}
LOADER_FOLDERS = {
    "CLIPVisionLoader": ("clip_name", "clip_vision"),
    "UpscaleModelLoader": ("model_name", "upscale_models"),
    "LatentUpscaleModelLoader": ("model_name", "latent_upscale_models"),
    "ModelPatchLoader": ("name", "model_patches"),
}
ROLES = {"diffusion_models": "diffusion", "text_encoders": "text_encoder", "vae": "vae"}
SMALL = "small.safetensors"


def write_stand_ins(base: Path) -> None:
    import av
    import torch
    from PIL import Image

    from testbed import architectures, models
    from testbed.random_weights import write_sparse

    upscaler: Any = {"body.0": (64, 3, 3, 3), "body.2": (64, 64, 3, 3), "body.4": (48, 64, 3, 3)}
    small = {
        f"{name}.{kind}": shape[: 1 if kind == "bias" else 4]
        for name, shape in upscaler.items()
        for kind in ("weight", "bias")
    }
    small |= {"body.1.weight": (64,), "body.3.weight": (64,)}
    files: dict[str, Any] = {
        "diffusion_models/picture.safetensors": architectures.flux(1, 1),
        "diffusion_models/video.safetensors": architectures.wan(128, 256, 2),
        "text_encoders/text.safetensors": architectures.clip_l(),
        "vae/picture_vae.safetensors": architectures.image_vae(16, quant_convs=False),
        "vae/video_vae.safetensors": architectures.wan_vae(8),
        "vae/sound_vae.safetensors": architectures.audio_vae(),
        **{
            f"{folder}/{SMALL}": small
            for folder in (*FOLDERS.values(), *(each for _, each in LOADER_FOLDERS.values()))
        },
        f"clip_vision/{SMALL}": {"vision_model.embeddings.position_embedding.weight": (257, 1280)},
    }
    for name, shapes in files.items():
        write_sparse(base / "models" / name, models.in_dtype(shapes, torch.float16))
    (inputs := base / "input").mkdir(parents=True)
    picture = Image.new("RGB", (832, 480))
    picture.save(inputs / INPUTS["image"])
    with av.open(str(inputs / INPUTS["file"]), "w") as container:
        stream: Any = container.add_stream("mpeg4", rate=16, width=832, height=480)
        for frame in [*[av.VideoFrame.from_image(picture)] * 81, None]:
            container.mux(stream.encode(frame and frame.reformat(format="yuv420p")))
    with wave.open(str(inputs / INPUTS["audio"]), "wb") as sound:
        sound.setparams((2, 2, 44100, 0, "NONE", ""))
        sound.writeframes(bytes(4 * 44100 * 5))


def use_stand_ins(prompt: dict[str, Any]) -> None:
    classes = " ".join(node["class_type"] for node in prompt.values())
    medium = "video" if re.search(r"ToVideo|LatentVideo|VideoLatent|Video15", classes) else "picture"
    vae = "sound" if medium == "picture" and "DecodeAudio" in classes else medium
    files = {"diffusion": medium, "text_encoder": "text", "vae": f"{vae}_vae"}
    for node in prompt.values():
        kind, inputs = node["class_type"], node["inputs"]
        if kind == "StagehandModelConfig" and (role := ROLES.get(inputs["folder"], inputs["part"])) in files:
            inputs |= {"file": f"{files[role]}.safetensors", "folder": "auto", "part": "all"}
        elif kind == "StagehandLoader":
            inputs["clip_type"] = "stable_diffusion"
        elif kind in LOADER_FOLDERS:
            inputs[LOADER_FOLDERS[kind][0]] = SMALL
        elif kind.startswith("Load"):
            inputs |= {name: file for name, file in INPUTS.items() if name in inputs}
        inputs |= dict.fromkeys(FOLDERS.keys() & inputs.keys(), SMALL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--causes", action="store_true", help="also list where sizes are lost")
    options = parser.parse_args()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    from comfy_cli.workflow_to_api import convert_ui_to_api

    from testbed.server import ComfyServer
    from testbed.templates import local_templates

    machine = json.loads((comfyui.ROOT / "tests" / "machines" / "one-24gb.json").read_bytes())
    counts: Counter[str] = Counter()
    with benchmarking.models_folder(None) as base:
        write_stand_ins(base)
        with ComfyServer(base, ["--cpu"], env={"TESTBED_PLAN_SECONDS": "600"}) as server:
            described = server.get("/object_info")
            for name, workflow in local_templates().items():
                answer = server.post("/stagehand/convert", {"prompt": convert_ui_to_api(workflow, described)})
                prompt = answer["prompt"]
                if answer["skipped"] or any(node["class_type"] not in described for node in prompt.values()):
                    counts["left out"] += 1
                    continue
                use_stand_ins(prompt)
                request = {"prompt": prompt, "machine": machine, "advice": False}
                plan = server.post("/stagehand/analyze", request)["placement_plan"]
                stages = [each for each in plan["stages"] if each["kind"] != "data"]
                # A stand-in's latent that its VAE refuses leaves no stage, and counts as an unknown one.
                stages += [
                    {"estimate": "unknown"} for each in plan["blockers"] if each["code"] == "wrong_vae"
                ]
                unknown = sum(each["estimate"] == "unknown" for each in stages)
                counts.update(
                    templates=1, whole=not unknown and plan["valid"], stages=len(stages), unknown=unknown
                )
                findings = [
                    *plan["blockers"],
                    *(each for each in plan["warnings"] if each["code"] == "unknown_size"),
                ]
                if findings and options.causes:
                    print(f"{name}: {unknown} unknown. {findings[0]['message']:.230}", flush=True)
    share = 1 - counts["unknown"] / counts["stages"]
    print(f"\n{counts['templates']} templates convert and have all their nodes; {counts['left out']} do not.")
    print(f"{counts['whole']} have no unknown stage. Of {counts['stages']} stages, {share:.1%} are known.")
    return benchmarking.verdict({f"at least {TARGET:.0%} of stages have a known size": share >= TARGET})


if __name__ == "__main__":
    sys.exit(main())
