"""Which stock loaders give what Stagehand's loaders and their ModelConfigs give."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from ..config import Tier
from ..stock_loaders import STOCK_LOADERS
from .restoration import Output, Restoration, StagedNode, settings_of, stock_node, was_a
from .rules import CLIP_FILES, LOADER_OUTPUTS, Moved, NewNode, Stays
from .shapes import Install

_CONFIG, _MERGE = "StagehandModelConfig", "StagehandMergeModelConfigs"
_CHECKPOINT_LOADERS = ("CheckpointLoaderSimple", "ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader")
_OUTPUT_OF_FOLDER = {"diffusion_models": "MODEL", "text_encoders": "CLIP", "vae": "VAE", "vae_approx": "VAE"}
_OUTPUT_OF_PART = {"diffusion": "MODEL", "text_encoder": "CLIP", "vae": "VAE", "audio_vae": "VAE"}


class _File(NamedTuple):
    config: StagedNode
    folder: str
    part: str

    @property
    def name(self) -> str:
        return str(self.config.values.get("file", ""))

    @property
    def is_gguf(self) -> bool:
        return self.name.lower().endswith(".gguf")

    @property
    def output(self) -> str | None:
        """None for a whole checkpoint."""
        return _OUTPUT_OF_FOLDER.get(self.folder) or _OUTPUT_OF_PART.get(self.part)


class LoaderRestorer:
    def __init__(self, graph: Mapping[str, StagedNode], install: Install, result: Restoration) -> None:
        self._graph, self._install, self._result = graph, install, result
        self._checkpoint_users: dict[Hashable, dict[Output, _File]] = {}

    def restore(self, node: StagedNode) -> None:
        """Gives no output of a loader that must stay. A checkpoint's wait for `finish`."""
        made = {0: self._auxiliary(node)} if node.class_type in STOCK_LOADERS else dict(self._loader(node))
        if node.used_outputs - made.keys():
            raise Stays("An output is in use that it has no file for. Disconnect that, and convert again.")
        for index, each in made.items():
            if isinstance(each, _File):
                self._checkpoint_users.setdefault(_checkpoint_key(each), {})[node.id, index] = each
            else:
                self._result.give((node.id, index), *each)

    def finish(self) -> None:
        for users in self._checkpoint_users.values():
            self._add_checkpoint(users)

    def _auxiliary(self, node: StagedNode) -> tuple[NewNode, int] | _File:
        stock = STOCK_LOADERS[node.class_type]
        file, *others = self._files(node, "model_config", stock.folder)
        if file.folder == "checkpoints" and node.class_type == "StagehandCLIPVisionLoader" and not others:
            return file
        if others or file.folder != stock.folder:
            raise Stays(f"{stock.node} takes one file from the {stock.folder} folder. Put it there.")
        self._note_dtypes(file)
        return stock_node(self._install, stock.node, {stock.input: file.config.taken("file")}, node.origin), 0

    def _loader(self, node: StagedNode) -> Iterator[tuple[int, tuple[NewNode, int] | _File]]:
        files = self._files(node, "model_configs")
        if stray := next(
            (each for each in files if each.folder not in (*_OUTPUT_OF_FOLDER, "checkpoints")), None
        ):
            raise Stays(f"No stock loader of that kind lists {stray.folder}. Move {stray.name:.200}.")
        named = [[each for each in files if each.output == kind] for kind in LOADER_OUTPUTS]
        whole = [each for each in files if each.output is None]
        first = next((index for index, each in enumerate(named) if each), 0)
        for index in sorted(node.used_outputs & {0, 1, 2} or {first}):
            chosen = named[index] or whole
            if len(chosen) == 1 and chosen[0].folder == "checkpoints" and chosen[0].part != "audio_vae":
                yield index, chosen[0]
            elif chosen and LOADER_OUTPUTS[index] == "CLIP":
                yield index, (self._clip_loader(node, chosen, files), 0)
            elif len(chosen) > 1:
                raise Stays(f"It has several files for its {LOADER_OUTPUTS[index]}. Leave one.")
            elif chosen:
                make = self._diffusion_loader if index == 0 else self._vae_loader
                yield index, (make(node, chosen[0]), 0)

    def _diffusion_loader(self, node: StagedNode, file: _File) -> NewNode:
        inputs = {"unet_name": file.config.taken("file")}
        if file.is_gguf:
            self._result.note(node, "Stock reads no GGUF, so this needs the pack ComfyUI-GGUF.")
            self._note_dtypes(file)
            return stock_node(self._install, "UnetLoaderGGUF", inputs)
        dtypes = self._dtypes(file)
        fp8 = next((each for each in dtypes if each.startswith("float8")), None)
        dtype = fp8.replace("float8", "fp8") if fp8 else "default"
        was_fast = settings_of(node.origin, "UNETLoader").get("weight_dtype") == f"{dtype}_fast"
        is_fast = was_fast or dtypes[-1] == fp8 == "float8_e4m3fn"
        self._note_dtypes(file, kept=fp8)
        return stock_node(
            self._install, "UNETLoader", {**inputs, "weight_dtype": dtype + "_fast" * is_fast}, node.origin
        )

    def _vae_loader(self, node: StagedNode, file: _File) -> NewNode:
        self._note_dtypes(file)
        class_type, name = (
            ("LTXVAudioVAELoader", "ckpt_name") if file.folder == "checkpoints" else ("VAELoader", "vae_name")
        )
        return stock_node(self._install, class_type, {name: file.config.taken("file")}, node.origin)

    def _clip_loader(self, node: StagedNode, encoders: list[_File], files: list[_File]) -> NewNode:
        folders = [each.folder for each in encoders]
        names: tuple[str, ...]
        if sorted(folders) == ["checkpoints", "text_encoders"]:
            class_type = "LTXAVTextEncoderLoader"
            names = tuple("ckpt_name" if each == "checkpoints" else "text_encoder" for each in folders)
        elif "checkpoints" in folders or len(encoders) > len(CLIP_FILES):
            raise Stays("No stock loader joins these text encoders. Use up to four separate files.")
        else:
            count, names = list(CLIP_FILES.items())[len(encoders) - 1]
            class_type = f"{count}CLIPLoader" + "GGUF" * any(each.is_gguf for each in encoders)
        inputs: dict[str, Any] = {
            name: each.config.taken("file") for name, each in zip(names, encoders, strict=True)
        }
        shape = self._install.shape(stock_node(self._install, class_type, {}).class_type)
        if "type" in shape.types:
            inputs["type"] = self._clip_type(node, class_type, files)
        on_cpu = all(self._vram_setting(each, "computation_device") == "cpu" for each in encoders)
        if "device" in shape.types and (on_cpu or "device" in settings_of(node.origin, class_type)):
            inputs["device"] = "cpu" if on_cpu else "default"
        if class_type.endswith("GGUF"):
            self._result.note(node, "Stock reads no GGUF, so this needs the pack ComfyUI-GGUF.")
        for each in encoders:
            self._note_dtypes(each)
        return stock_node(self._install, class_type, inputs, node.origin)

    def _clip_type(self, node: StagedNode, class_type: str, files: list[_File]) -> str | Moved:
        offered = self._install.shape(class_type).choices["type"]
        defined = self._install.shape(node.class_type).choices["clip_type"]
        if node.is_open("clip_type"):
            return node.taken("clip_type")
        given = node.values.get("clip_type", "auto")
        described = [(each.name, each.folder, each.part) for each in files]
        clip_type = self._install.clip_type_of(described) if given == "auto" else given
        if clip_type == "stable_diffusion":
            # Stock reads a type that it offers but does not define, such as sdxl, as this one.
            alike = [each for each in offered if each == clip_type or each not in defined]
            remembered = settings_of(node.origin, class_type).get("type")
            clip_type = remembered if remembered in alike else next(iter(alike), None)
        # One that a stock loader had may be for a newer ComfyUI.
        if clip_type in offered or (node.origin and clip_type == given):
            return node.taken("clip_type") if clip_type == given else str(clip_type)
        raise Stays(f"Set its clip_type to one that {class_type} offers: {', '.join(offered)}.")

    def _add_checkpoint(self, users: Mapping[Output, _File]) -> None:
        """One stock loader for all that was taken from a checkpoint, or it would be read several times."""
        nodes = {output: self._graph[output[0]] for output in users}
        kinds = {
            output: self._install.shape(node.class_type).outputs[output[1]][1]
            for output, node in nodes.items()
        }
        heir, *others = sorted(users, key=lambda output: not nodes[output].origin)
        origin = nodes[heir].origin
        for class_type in sorted(_CHECKPOINT_LOADERS, key=lambda each: not was_a(origin, each)):
            offered = [kind for _, kind in self._install.shape(class_type).outputs]
            if set(kinds.values()) <= set(offered):
                break
        new = stock_node(self._install, class_type, {"ckpt_name": users[heir].config.taken("file")}, origin)
        for output in (heir, *others):
            self._result.give(output, new, offered.index(kinds[output]))
        for file in {each.config.id: each for each in users.values()}.values():
            self._note_dtypes(file)

    def _files(self, node: StagedNode, name: str, usual_folder: str | None = None) -> list[_File]:
        """Those of the ModelConfigs that lead to an input, through any Merges."""
        files, seen, waiting = [], set(), [node.links.get(name)]
        while waiting:
            link = waiting.pop()
            source = self._graph.get(link[0]) if link else None
            if source is None or source.class_type not in (_CONFIG, _MERGE):
                raise Stays("Connect its ModelConfigs directly, in the same graph, and convert again.")
            if source.id in seen:
                continue
            seen.add(source.id)
            if source.class_type == _MERGE:
                waiting += (source.links[each] for each in sorted(source.links, reverse=True))
            else:
                files.append(_File(source, self._folder(source, usual_folder), source.setting("part", "all")))
        if not files:
            raise Stays("It has no ModelConfig. Connect one, or delete it.")
        return files

    def _folder(self, config: StagedNode, usual: str | None) -> str:
        name, given = str(config.values.get("file", "")), str(config.setting("folder", "auto"))
        found = None if "file" in config.links else self._install.folder_of(name, given)
        # Conversion leaves the folder of a tiny VAE open.
        is_tiny_vae = name.startswith(("tae", "lighttae"))
        if folder := found or (given != "auto" and given) or usual or (is_tiny_vae and "vae"):
            return str(folder)
        raise Stays(f"It is not known what kind of file {name:.200} is. Set folder in its ModelConfig.")

    def _vram_setting(self, file: _File, name: str) -> str:
        link = file.config.links.get("vram_config")
        settings = self._graph.get(link[0]) if link else None
        return str(settings.values.get(name, "auto")) if settings else "auto"

    def _dtypes(self, file: _File) -> list[str]:
        return [self._vram_setting(file, f"{tier.value}_dtype") for tier in Tier]

    def _note_dtypes(self, file: _File, kept: str | None = None) -> None:
        if lost := sorted(set(self._dtypes(file)) - {"auto", "disk", kept}):
            text = f"Stock cannot load {file.name:.200} in {' and '.join(lost)}, so the picture can change."
            self._result.note(file.config, text)


def _checkpoint_key(file: _File) -> Hashable:
    is_a_part = file.part != "all" and not file.config.is_open("file")
    return ("file", file.name) if is_a_part else ("node", file.config.id)
