"""What each of Stagehand's nodes becomes on the way back to stock. Both graph formats share these rules."""

from collections.abc import Hashable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..config import Tier
from ..stock_loaders import STOCK_LOADERS
from .rules import CLIP_FILES, LOADER_OUTPUTS, Moved, NewNode, Skipped, Stays
from .shapes import Install

Output = tuple[str, int]  # a node's id, and which of its outputs

_CONFIG, _MERGE = "StagehandModelConfig", "StagehandMergeModelConfigs"
_SETTINGS = (_CONFIG, _MERGE, "StagehandVRAMConfig", "StagehandVRAMLimit", "StagehandPolicy")
_PASSED_ON = {"StagehandRelease": "value", "StagehandManage": "model"}
_TWINS = {
    "StagehandSampler": "KSampler",
    "StagehandSamplerAdvanced": "KSamplerAdvanced",
    "StagehandSamplerCustomAdvanced": "SamplerCustomAdvanced",
    "StagehandVAEDecode": "VAEDecode",
    "StagehandVAEEncode": "VAEEncode",
    "StagehandVAEDecodeAudio": "VAEDecodeAudio",
}
_TILE_SIZES = ("tile_size", "overlap", "temporal_size", "temporal_overlap")
_CHECKPOINT_LOADERS = ("CheckpointLoaderSimple", "ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader")
_OUTPUT_OF_FOLDER = {"diffusion_models": "MODEL", "text_encoders": "CLIP", "vae": "VAE", "vae_approx": "VAE"}
_OUTPUT_OF_PART = {"diffusion": "MODEL", "text_encoder": "CLIP", "vae": "VAE", "audio_vae": "VAE"}


@dataclass(frozen=True)
class StagedNode:
    """Any node of the graph that is to be restored."""

    id: str
    class_type: str
    values: Mapping[str, Any]
    links: Mapping[str, Output]
    used_outputs: Set[int]
    promoted: Set[str] = frozenset()  # the widgets that are shown on a subgraph's node
    origin: Any = None

    def is_open(self, name: str) -> bool:
        return name in self.links or name in self.promoted

    def setting(self, name: str, default: Any) -> Any:
        """Reads an input that decides which nodes to make."""
        if self.is_open(name):
            raise Stays(
                f"The {name} of node {self.id} is set from elsewhere. Set it there, and convert again."
            )
        return self.values.get(name, default)

    def taken(self, name: str) -> Moved:
        return Moved(name, self.id)


class Place(NamedTuple):
    """The old nodes that a stock node takes after."""

    heir_of: str | None  # whose id it gets
    looks_of: str


@dataclass
class Restoration:
    places: dict[NewNode, Place] = field(default_factory=dict)
    # Where links from an old output now come from: a new node, or whatever fed an old input.
    outputs: dict[Output, tuple[NewNode, int] | Moved] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Skipped] = field(default_factory=list)  # of what was converted, and is not quite the same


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


def restore(graph: Mapping[str, StagedNode], install: Install) -> Restoration:
    return _Restorer(graph, install).run()


class _Restorer:
    def __init__(self, graph: Mapping[str, StagedNode], install: Install) -> None:
        self._graph, self._install = graph, install
        self._result = Restoration()
        self._checkpoint_users: dict[Hashable, dict[Output, tuple[str, _File]]] = {}

    def run(self) -> Restoration:
        result = self._result
        for node in self._graph.values():
            if node.class_type.startswith("Stagehand") and node.class_type not in _SETTINGS:
                try:
                    self._restore(node)
                except Stays as reason:
                    result.skipped.append(Skipped(node.id, f"{node.class_type:.80}: {reason}"))
        for users in self._checkpoint_users.values():
            self._add_checkpoint(users)
        self._remove_idle_settings()
        taken = {value for new in result.places for value in new.inputs.values() if isinstance(value, Moved)}
        for node in map(self._graph.__getitem__, sorted(result.removed)):
            for name in sorted(name for name in node.promoted if node.taken(name) not in taken):
                self._note(node, f"Stock has no {name}. Remove it from the subgraph's node that shows it.")
        return result

    def _restore(self, node: StagedNode) -> None:
        """Changes nothing if the node must stay."""
        made: dict[int, tuple[NewNode, int] | Moved | _File]
        if node.class_type in _PASSED_ON:
            made = {0: node.taken(_PASSED_ON[node.class_type])}
        elif node.class_type == "StagehandLoader":
            made = dict(self._loader(node))
        elif node.class_type in STOCK_LOADERS:
            made = {0: self._auxiliary(node)}
        elif node.class_type == "StagehandTextEncode":
            made = dict(self._text_encodes(node))
        elif node.class_type in _TWINS:
            made = dict(self._twin(node))
        else:
            raise Stays("Stock has nothing like it. Delete it.")
        if node.used_outputs - made.keys():
            raise Stays("An output is in use that it has no file for. Disconnect that, and convert again.")
        self._result.removed.add(node.id)
        for index, each in made.items():
            if isinstance(each, _File):
                kind = self._install.shape(node.class_type).outputs[index][1]
                self._checkpoint_users.setdefault(_checkpoint_key(each), {})[node.id, index] = kind, each
            else:
                self._result.outputs[node.id, index] = each
                if not isinstance(each, Moved):
                    self._place(each[0], node.id)

    def _place(self, new: NewNode, old_id: str) -> None:
        """A loader goes where its file was chosen."""
        places, inputs = self._result.places, new.inputs.values()
        files = (each.node_id for each in inputs if isinstance(each, Moved) and each.name == "file")
        is_taken = any(each.heir_of == old_id for each in places.values())
        places.setdefault(new, Place(None if is_taken else old_id, next(files, None) or old_id))

    def _stock(self, class_type: str, inputs: Mapping[str, Any], origin: Any = None) -> NewNode:
        shape = self._install.shape_of(class_type)
        if shape is None:
            raise Stays(f"This ComfyUI has no {class_type}. Update it, and convert again.")
        required = (name for name in shape.types if name in shape.widgets and name not in shape.optional)
        defaults = {name: shape.widgets[name] for name in required}
        remembered = {
            name: each for name, each in _settings_of(origin, class_type).items() if name in shape.types
        }
        return NewNode(class_type, {**defaults, **remembered, **inputs})

    def _note(self, node: StagedNode, text: str) -> None:
        self._result.notes.append(Skipped(node.id, f"{node.class_type}: {text}"))

    def _twin(self, node: StagedNode) -> Iterator[tuple[int, tuple[NewNode, int]]]:
        own, class_type, changes = self._install.shape(node.class_type), _TWINS[node.class_type], {}
        if "tiling" in own.types:
            sizes = {name: node.values.get(name, own.widgets[name]) for name in _TILE_SIZES}
            is_changed = any(node.is_open(name) or sizes[name] != own.widgets[name] for name in sizes)
            if is_changed or node.setting("tiling", "auto") == "always":
                class_type += "Tiled"
                if not (sizes["tile_size"] or node.is_open("tile_size")):
                    changes["tile_size"] = self._install.shape(class_type).widgets["tile_size"]
        stock = self._install.shape(class_type)
        names = (name for name in (*stock.types, *stock.widgets) if name in node.values or name in node.links)
        new = self._stock(class_type, {**{name: node.taken(name) for name in names}, **changes})
        return ((index, (new, index)) for index in range(len(stock.outputs)))

    def _text_encodes(self, node: StagedNode) -> Iterator[tuple[int, tuple[NewNode, int]]]:
        for index, name in enumerate(("positive", "negative")):
            has_text = name in node.values or name in node.links
            if index == 0 or index in node.used_outputs or node.values.get(name):
                inputs = {"text": node.taken(name) if has_text else "", "clip": node.taken("clip")}
                yield index, (self._stock("CLIPTextEncode", inputs), 0)

    def _auxiliary(self, node: StagedNode) -> tuple[NewNode, int] | _File:
        stock = STOCK_LOADERS[node.class_type]
        file, *others = self._files(node, "model_config", stock.folder)
        if file.folder == "checkpoints" and node.class_type == "StagehandCLIPVisionLoader" and not others:
            return file
        if others or file.folder != stock.folder:
            raise Stays(f"{stock.node} takes one file from the {stock.folder} folder. Put it there.")
        self._note_dtypes(file)
        return self._stock(stock.node, {stock.input: file.config.taken("file")}, node.origin), 0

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
            self._note(node, "Stock reads no GGUF, so this needs the pack ComfyUI-GGUF.")
            self._note_dtypes(file)
            return self._stock("UnetLoaderGGUF", inputs)
        dtypes = self._dtypes(file)
        fp8 = next((each for each in dtypes if each.startswith("float8")), None)
        dtype = fp8.replace("float8", "fp8") if fp8 else "default"
        was_fast = _settings_of(node.origin, "UNETLoader").get("weight_dtype") == f"{dtype}_fast"
        is_fast = was_fast or dtypes[-1] == fp8 == "float8_e4m3fn"
        self._note_dtypes(file, kept=fp8)
        return self._stock("UNETLoader", {**inputs, "weight_dtype": dtype + "_fast" * is_fast}, node.origin)

    def _vae_loader(self, node: StagedNode, file: _File) -> NewNode:
        self._note_dtypes(file)
        class_type, name = (
            ("LTXVAudioVAELoader", "ckpt_name") if file.folder == "checkpoints" else ("VAELoader", "vae_name")
        )
        return self._stock(class_type, {name: file.config.taken("file")}, node.origin)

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
        shape = self._install.shape(self._stock(class_type, {}).class_type)
        if "type" in shape.types:
            inputs["type"] = self._clip_type(node, class_type, files)
        on_cpu = all(self._vram_setting(each, "computation_device") == "cpu" for each in encoders)
        if "device" in shape.types and (on_cpu or "device" in _settings_of(node.origin, class_type)):
            inputs["device"] = "cpu" if on_cpu else "default"
        if class_type.endswith("GGUF"):
            self._note(node, "Stock reads no GGUF, so this needs the pack ComfyUI-GGUF.")
        for each in encoders:
            self._note_dtypes(each)
        return self._stock(class_type, inputs, node.origin)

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
            remembered = _settings_of(node.origin, class_type).get("type")
            clip_type = remembered if remembered in alike else next(iter(alike), None)
        # One that a stock loader had may be for a newer ComfyUI.
        if clip_type in offered or (node.origin and clip_type == given):
            return node.taken("clip_type") if clip_type == given else str(clip_type)
        raise Stays(f"Set its clip_type to one that {class_type} offers: {', '.join(offered)}.")

    def _add_checkpoint(self, users: Mapping[Output, tuple[str, _File]]) -> None:
        """One stock loader for all that was taken from a checkpoint, or it would be read several times."""
        (first_id, _), (_, file) = next(iter(users.items()))
        origins = [node for node, _ in users if self._graph[node].origin]
        origin = self._graph[origins[0]].origin if origins else None
        remembered = [
            each
            for each in _CHECKPOINT_LOADERS
            if isinstance(origin, dict) and origin.get("class_type") == each
        ]
        for class_type in (*remembered, *_CHECKPOINT_LOADERS):
            kinds = [kind for _, kind in self._install.shape(class_type).outputs]
            if all(kind in kinds for kind, _ in users.values()):
                break
        new = self._stock(class_type, {"ckpt_name": file.config.taken("file")}, origin)
        self._place(new, origins[0] if origins else first_id)
        for output, (kind, _) in users.items():
            self._result.outputs[output] = new, kinds.index(kind)
        for each in {each.config.id: each for _, each in users.values()}.values():
            self._note_dtypes(each)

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
            self._note(file.config, text)

    def _remove_idle_settings(self) -> None:
        removed, graph = self._result.removed, self._graph
        settings = {name for name, node in graph.items() if node.class_type in _SETTINGS}
        linked = {link for node in graph.values() for link in node.links.values()}
        # One that is used, and by no node here, leads out of its subgraph.
        leaving = [name for name in settings if graph[name].used_outputs and (name, 0) not in linked]
        kept, waiting = set(leaving), [*(graph.keys() - settings - removed), *leaving]
        while waiting:
            fresh = ({link[0] for link in graph[waiting.pop()].links.values()} & settings) - kept
            kept |= fresh
            waiting += fresh
        removed |= settings - kept


def _checkpoint_key(file: _File) -> Hashable:
    is_a_part = file.part != "all" and not file.config.is_open("file")
    return ("file", file.name) if is_a_part else ("node", file.config.id)


def _settings_of(origin: Any, class_type: str) -> Mapping[str, Any]:
    """Those that the stock node had before it was converted, if it was of that class."""
    settings = (
        origin.get("settings")
        if isinstance(origin, dict) and origin.get("class_type") == class_type
        else None
    )
    return settings if isinstance(settings, dict) else {}
