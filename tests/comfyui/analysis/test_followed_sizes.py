"""Sizes that the plan takes from ComfyUI's newer video, sound and text nodes, beside what those give."""

import json
import wave

import av
import nodes
import pytest
import torch
from PIL import Image

from comfyui_stagehand.placement.planning.wording import picture_text
from jobs import DISK, Job
from plans import codes, described, plan, stage
from testbed import architectures, models
from testbed.graphs import Graph
from testbed.random_weights import write_sparse

pytestmark = pytest.mark.cpu_only

TRACKS = json.dumps([[{"x": 3 + step, "y": 9} for step in range(9)]])


def add_with_defaults(graph, class_type, **offered):
    """Gives the node those of `offered` that it takes."""
    if class_type not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip(f"this ComfyUI has no {class_type}")
    declared = nodes.NODE_CLASS_MAPPINGS[class_type].INPUT_TYPES()
    defaults = {n: spec[1]["default"] for n, spec in declared["required"].items() if "default" in spec[-1]}
    taken = {*declared["required"], *declared.get("optional", ())}
    return graph.add(class_type, **defaults | {name: each for name, each in offered.items() if name in taken})


@pytest.mark.parametrize(
    "class_type",
    [
        *("WanTrackToVideo", "WanMoveTrackToVideo", "WanSoundImageToVideoExtend", "WanAnimate2ToVideo"),
        *("WanSCAILToVideo", "WanDancerVideo", "BerniniConditioning", "ARVideoI2V"),
    ],
)
def test_a_video_node_is_planned_with_the_latent_that_it_gives(comfy, class_type):
    job = Job("wan", DISK)
    graph, (positive, negative) = job.graph, job.conditioning()
    picture = graph.add("EmptyImage", width=40, height=24, batch_size=1, color=0)
    tracks = {"tracks": TRACKS} if class_type == "WanTrackToVideo" else {}
    node = add_with_defaults(
        graph, class_type, model=job.model, vae=job.vae, positive=positive, negative=negative, width=64,
        height=32, length=9, start_image=picture, reference_image=picture, video_latent=job.empty_latent(),
        **tracks,
    )  # fmt: skip
    latent = node[list(nodes.NODE_CLASS_MAPPINGS[class_type].RETURN_TYPES).index("LATENT")]
    decoded = graph.add("StagehandVAEDecode", samples=latent, vae=job.vae)
    planned = plan(graph, decoded)
    assert {each["estimate"] for each in planned["stages"]} == {"traced"}
    assert (
        stage(planned, "decode")["title"] == f"Decoding {picture_text(*comfy.run(graph, decoded).shape[:3])}"
    )


@pytest.mark.parametrize(("start", "duration"), [(0.0, 0.0), (0.5, 1.0), (-1.0, 0.0), (1.5, 9.0)])
def test_a_slice_of_a_video_has_the_frames_that_it_gives(comfy, start, duration):
    job, path = Job("wan", DISK), comfy.base_dir / "input" / "sliced.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=8, width=32, height=16)
        for frame in [*(av.VideoFrame.from_image(Image.new("RGB", (32, 16))) for _ in range(16)), None]:
            container.mux(stream.encode(frame and frame.reformat(format="yuv420p")))
    video = job.graph.add("LoadVideo", file=path.name)
    video = add_with_defaults(job.graph, "Video Slice", video=video, start_time=start, duration=duration)
    frames = job.graph.add("GetVideoComponents", video=video)[0]
    planned = plan(job.graph, job.graph.add("StagehandVAEEncode", pixels=frames, vae=job.vae))
    given = comfy.run(job.graph, frames).shape[:3]
    assert stage(planned, "vae_encode")["title"] == f"Encoding {picture_text(*given)}"


def test_a_longer_sound_file_takes_more_working_memory(comfy):
    write_sparse(
        comfy.scratch("vae", "sound.safetensors"), models.in_dtype(architectures.audio_vae(), torch.float16)
    )

    def working_mb(seconds):
        with wave.open(str(comfy.base_dir / "input" / f"{seconds}.wav"), "wb") as sound:
            sound.setparams((2, 2, 44100, 0, "NONE", ""))
            sound.writeframes(bytes(4 * 44100 * seconds))
        graph = Graph()
        vae, audio = (
            graph.add("VAELoader", vae_name="sound.safetensors"),
            graph.add("LoadAudio", audio=f"{seconds}.wav"),
        )
        machine = described("one-24gb")
        planned = plan(graph, graph.add("VAEEncodeAudio", audio=audio, vae=vae), machine=machine)
        return stage(planned, "vae_encode")["parts_mb"][machine["gpus"][0]["uuid"]]["working"]

    assert working_mb(8) == pytest.approx(4 * working_mb(2), rel=0.1)


def test_a_prompt_that_a_model_writes_is_planned_at_its_longest_and_says_so(comfy):
    def planned(max_length):
        job = Job("sd15", DISK)
        text = add_with_defaults(
            job.graph, "TextGenerate", clip=job.clip, prompt="a fox", max_length=max_length
        )
        job.graph.prompt[text.id]["inputs"]["sampling_mode"] = "off"
        return plan(*job.latent(conditioning=job.conditioning(text)), machine=described("one-24gb"))

    short, long = planned(16), planned(1000)
    assert short["stages"][0]["title"] == "Writing the prompt"
    assert "longest_text" in codes(short["warnings"]) and short["verdict"] == "fits"
    assert max(stage(long, "encode")["peak_mb"].values()) >= max(stage(short, "encode")["peak_mb"].values())
    assert stage(long, "sample")["parts_mb"] != stage(short, "sample")["parts_mb"]
