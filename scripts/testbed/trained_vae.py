"""Downloads a trained VAE, for what random weights cannot show."""

from pathlib import Path

from huggingface_hub import hf_hub_download

from .comfyui import CACHE

REPOSITORY = "stabilityai/sd-vae-ft-mse"
FOLDER = CACHE / "trained-models"


class ModelUnavailable(Exception):
    """The message is the cause, in one line."""


def download() -> Path:
    """A copy from an earlier run serves without the network."""
    try:
        return Path(hf_hub_download(REPOSITORY, "diffusion_pytorch_model.safetensors", cache_dir=FOLDER))
    except Exception as error:  # the hub's, its HTTP client's and the disk's errors have no other common base
        raise ModelUnavailable(f"{type(error).__name__}: {' '.join(str(error).split())}") from error
