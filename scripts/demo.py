"""Runs a staged workflow beside the stock one in real ComfyUI, and compares their memory and pictures.

It sets up whatever it needs under .cache/. With no files given it makes a small Flux of random weights.
Then it takes a photograph through a trained VAE (a download of 335 MB): whole, in tiles and in bands.
COMFYUI_PATH names a ComfyUI to use in place of the pinned one.
"""

import argparse
import sys
from pathlib import Path

from testbed import comfyui, environment, workflows
from testbed.arguments import readable_file, safetensors_file, whole_number
from testbed.workflows import CLIP_LOADERS, Job

DEMO = comfyui.CACHE / "demo"
Files = tuple[tuple[str, Path], ...]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    own = parser.add_argument_group("your own models: a checkpoint, or all four of the others")
    own.add_argument("--checkpoint", type=safetensors_file, metavar="FILE")
    own.add_argument("--diffusion-model", type=safetensors_file, metavar="FILE")
    own.add_argument(
        "--text-encoder", type=safetensors_file, metavar="FILE", action="append", help="once for each file"
    )
    own.add_argument("--vae", type=safetensors_file, metavar="FILE")
    own.add_argument("--clip-type", metavar="TYPE", help="as in ComfyUI's CLIP loaders, such as flux")
    parser.add_argument("--prompt", default=Job.prompt)
    parser.add_argument("--size", type=whole_number(16, 16), help="pixels (default 256; 512 with own models)")
    parser.add_argument("--steps", type=whole_number(), help="default 4; 20 with own models")
    parser.add_argument("--cfg", type=float, help="default 1; 7 with a checkpoint")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    photo = parser.add_mutually_exclusive_group()
    photo.add_argument("--photo", type=readable_file, metavar="FILE", help="default: one of scikit-image's")
    photo.add_argument("--no-photo", action="store_true", help="leave out the photograph and its download")
    options = parser.parse_args()

    separate = {
        "--diffusion-model": options.diffusion_model,
        "--text-encoder": options.text_encoder,
        "--vae": options.vae,
        "--clip-type": options.clip_type,
    }
    given = [flag for flag, value in separate.items() if value]
    if given and options.checkpoint:
        parser.error(f"--checkpoint holds every model, so it does not go with {', '.join(given)}")
    if given and len(given) < len(separate):
        parser.error(f"separate files also need {', '.join(flag for flag in separate if flag not in given)}")
    encoders = options.text_encoder or []
    if len(encoders) > len(CLIP_LOADERS):
        parser.error(f"ComfyUI loads at most {len(CLIP_LOADERS)} --text-encoder files")
    for index, encoder in enumerate(encoders):
        # ComfyUI looks a file up by name, in the first folder that has one.
        for rival in (earlier.with_name(encoder.name) for earlier in encoders[:index]):
            if rival.exists() and not rival.samefile(encoder):
                parser.error(f"ComfyUI would load {rival} in place of {encoder}; rename one of them")
    return options


def own_files(options: argparse.Namespace) -> Files:
    if options.checkpoint:
        return (("checkpoints", options.checkpoint),)
    if options.diffusion_model:
        encoders = (("text_encoders", path) for path in options.text_encoder)
        return (("diffusion_models", options.diffusion_model), *encoders, ("vae", options.vae))
    return ()


def random_files() -> Files:
    from testbed import models

    names = (models.FLUX, models.CLIP_L, models.FLUX_VAE)
    paths = [models.model_path(DEMO / "models", name) for name in names]
    if not all(path.exists() for path in paths):
        print(f"Writing 1.1 GiB of random weights into {DEMO / 'models'}", flush=True)
        comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
        models.write_small_models(DEMO / "models", names)
    return tuple((path.parent.name, path) for path in paths)


def choose_job(options: argparse.Namespace) -> Job:
    own = own_files(options)
    return Job(
        files=own or random_files(),
        clip_type=options.clip_type or ("auto" if own else "stable_diffusion"),
        prompt=options.prompt,
        size=options.size or (512 if own else 256),
        steps=options.steps or (20 if own else 4),
        cfg=options.cfg if options.cfg is not None else 7.0 if options.checkpoint else 1.0,
    )


def compare_workflows(options: argparse.Namespace, on_gpu: bool) -> bool:
    """Whether the staged workflow draws the stock one's picture."""
    from testbed.measurement import measure, print_table

    job = choose_job(options)
    sides = {}
    for name, workflow in (("stock", workflows.stock(job)), ("staged", workflows.staged(job))):
        print(
            f"Running the {name} workflow on a fresh server, on the {'GPU' if on_gpu else 'CPU'}", flush=True
        )
        sides[name] = measure(workflow, DEMO / name, [] if on_gpu else ["--cpu"], job.files)

    print_table(sides)
    if on_gpu:
        print("These figures are host memory. What the GPU holds is not counted.")
    print()
    for name, side in sides.items():
        print(f"{name + ' picture:':16}{side.picture}")
    if not own_files(options):
        print("Random weights draw noise. For a real picture, give your own models: see --help.")
    if not all(side.digest["finite"] for side in sides.values()):
        print("A picture holds values that are NOT FINITE, so the comparison means nothing.")
        return False
    same = sides["stock"].digest == sides["staged"].digest
    print("The pictures match bit for bit." if same else "The pictures DIFFER.")
    return bool(same)


def main() -> int:
    options = parse_arguments()
    environment.enter()
    from testbed import photos

    try:
        photo = None if options.no_photo else photos.read_photo(options.photo or photos.sample_path())
    except photos.PhotoError as error:
        sys.exit(f"error: {error}")

    import torch

    from testbed import photo_comparison
    from testbed.server import ServerError

    on_gpu = not options.cpu and (torch.cuda.is_available() or torch.backends.mps.is_available())
    try:
        passed = compare_workflows(options, on_gpu)
        if photo is not None:
            credit = "" if options.photo else photos.SAMPLE_CREDIT
            passed &= photo_comparison.show(photo, credit, DEMO, on_gpu)
    except ServerError as error:
        sys.exit(f"error: {error}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
