"""A Transformers model with shapes and no weights, from a local folder's config and headers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import StagehandError
from ..weights.file import WeightFile
from ..weights.members import shard_names


@dataclass(frozen=True)
class Skeleton:
    model: torch.nn.Module
    dtype: torch.dtype
    block_classes: list[str]  # of the modules that must stay on one device
    quantization: str  # empty if there is none
    is_sized: bool  # False for a quantised model without safetensors files, which is counted unpacked

    def blocks(self) -> dict[str, list[torch.Tensor]]:
        """The smallest pieces that a map can place, each with its tensors."""

        def below(name: str, module: torch.nn.Module) -> Iterator[tuple[str, list[torch.Tensor]]]:
            if type(module).__name__ in self.block_classes or not any(True for _ in module.children()):
                yield name, [*module.parameters(), *module.buffers()]
                return
            prefix = f"{name}." if name else ""
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            yield from ((prefix + each, [tensor]) for each, tensor in own)
            for each, child in module.named_children():
                yield from below(prefix + each, child)

        return dict(below("", self.model))


def read_skeleton(folder: Path) -> Skeleton:
    if not (folder / "config.json").is_file():
        raise StagehandError(
            f"There is no config.json in {folder}. Give the folder of a downloaded Transformers model.",
            "missing_file",
        )
    models = {shard_names(str(path))[0]: path for path in sorted(folder.glob("*.safetensors"), reverse=True)}
    files = [WeightFile(str(path), path.name) for path in models.values()]
    entries = {name: entry for file in files for name, entry in file.header.entries.items()}
    config, model = _build(folder)

    stored: Counter[torch.dtype] = Counter()
    for entry in entries.values():
        if entry.dtype in (torch.float16, torch.bfloat16, torch.float32):
            stored[entry.dtype] += entry.size_bytes
    named = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    commonest = max(stored, key=stored.__getitem__, default=torch.float32)
    dtype = named if isinstance(named, torch.dtype) else commonest
    wide = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else set()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(torch.float32 if wide & set(name.split(".")) else dtype)

    settings = getattr(config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = str(settings.get("quant_method", "quantised" if settings else "")).lower()
    if not method and any(
        (folder / name).is_file() for name in ("quantize_config.json", "quant_config.json")
    ):
        method = "gptq" if any(name.endswith(".g_idx") for name in entries) else "quantised"
    if method:
        _pack(model, {name: entry.size_bytes for name, entry in entries.items()})
    classes = {name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()}
    return Skeleton(model, dtype, sorted(classes), method, bool(entries) or not method)


def _build(folder: Path) -> tuple[Any, Any]:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        named = getattr(transformers, (config.architectures or [""])[0], None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        with torch.device("meta"):
            model = (
                named(config) if named and is_model else transformers.AutoModelForCausalLM.from_config(config)
            )
        model.tie_weights()
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise StagehandError(
            f"Transformers cannot build a model from {folder / 'config.json'} ({cause}). Download it "
            "again, or update Transformers. Code that comes with a model is never run.",
            "bad_file",
        ) from error
    return config, model


def _pack(model: Any, stored_bytes: dict[str, int]) -> None:
    """Gives each linear layer the size that it has in the files, scales and all."""
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if weight is not None and weight.ndim == 2 and module is not model.get_output_embeddings():
            prefixes = (f"{name}.", f"{name.removeprefix(f'{model.base_model_prefix}.')}.")
            own = {key: size for key, size in stored_bytes.items() if key.startswith(prefixes)}
            size = sum(size for key, size in own.items() if not key.endswith(".bias"))
            if size and not isinstance(module, torch.nn.Embedding):
                packed = torch.empty(size, dtype=torch.uint8, device="meta")
                module.weight = torch.nn.Parameter(packed, requires_grad=False)
