"""The Loader's CLIP and VAE: stock's classes, with each pass marked as a run."""

from typing import Any, NoReturn

import comfy.sd

from ..errors import StagehandError


class StagedCLIP(comfy.sd.CLIP):
    def clone(self, *args: Any, **kwargs: Any) -> Any:
        clone = super().clone(*args, **kwargs)
        clone.__class__ = StagedCLIP  # ComfyUI always makes a plain CLIP
        return clone

    def encode_from_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with self.patcher.running():
            return super().encode_from_tokens(*args, **kwargs)

    def encode_from_tokens_scheduled(self, *args: Any, **kwargs: Any) -> Any:
        with self.patcher.running():
            return super().encode_from_tokens_scheduled(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self.patcher.running():
            return super().generate(*args, **kwargs)


class StagedVAE(comfy.sd.VAE):
    if hasattr(comfy.sd.VAE, "clone"):  # after 0.33

        def clone(self, *args: Any, **kwargs: Any) -> Any:
            clone = super().clone(*args, **kwargs)
            clone.__class__ = StagedVAE
            return clone

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        with self.patcher.running():
            return super().decode(*args, **kwargs)

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        with self.patcher.running():
            return super().decode_tiled(*args, **kwargs)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        with self.patcher.running():
            return super().encode(*args, **kwargs)

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        with self.patcher.running():
            return super().encode_tiled(*args, **kwargs)


class MissingRoleError(StagehandError, AttributeError):
    """Also an AttributeError, because ComfyUI probes every node output with `hasattr`."""


class Missing:
    """Stands in for an output that the Loader has no file for. Only using it is an error."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingRoleError(vars(self).get("_message", name))
