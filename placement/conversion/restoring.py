"""What each of Stagehand's nodes becomes on the way back to stock. Both graph formats share these rules."""

from collections.abc import Mapping

from ..stock_loaders import STOCK_LOADERS
from .restoration import Restoration, StagedNode, stock_node
from .restored_loaders import LoaderRestorer
from .rules import Moved, Skipped, Stays
from .shapes import Install

_SETTINGS = tuple(
    f"Stagehand{name}" for name in ("ModelConfig", "MergeModelConfigs", "VRAMConfig", "VRAMLimit", "Policy")
)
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


def restore(graph: Mapping[str, StagedNode], install: Install) -> Restoration:
    result = Restoration()
    loaders = LoaderRestorer(graph, install, result)
    for node in graph.values():
        if not node.class_type.startswith("Stagehand") or node.class_type in _SETTINGS:
            continue
        try:
            if node.class_type in _PASSED_ON:
                result.outputs[node.id, 0] = node.taken(_PASSED_ON[node.class_type])
            elif node.class_type in ("StagehandLoader", *STOCK_LOADERS):
                loaders.restore(node)
            elif node.class_type == "StagehandTextEncode":
                _restore_text_encode(node, install, result)
            elif node.class_type in _TWINS:
                _restore_twin(node, install, result)
            else:
                raise Stays("Stock has nothing like it. Delete it.")
            result.removed.add(node.id)
        except Stays as reason:
            result.skipped.append(Skipped(node.id, f"{node.class_type:.80}: {reason}"))
    loaders.finish()
    result.removed |= _idle_settings(graph, result.removed)
    taken = {value for new in result.places for value in new.inputs.values() if isinstance(value, Moved)}
    for node in map(graph.__getitem__, sorted(result.removed)):
        for name in sorted(name for name in node.promoted if node.taken(name) not in taken):
            result.note(node, f"Stock has no {name}. Remove it from the subgraph's node that shows it.")
    return result


def _restore_twin(node: StagedNode, install: Install, result: Restoration) -> None:
    own, class_type, changes = install.shape(node.class_type), _TWINS[node.class_type], {}
    if "tiling" in own.types:
        sizes = {name: node.values.get(name, own.widgets[name]) for name in _TILE_SIZES}
        is_changed = any(node.is_open(name) or sizes[name] != own.widgets[name] for name in sizes)
        if is_changed or node.setting("tiling", "auto") == "always":
            class_type += "Tiled"
            if not (sizes["tile_size"] or node.is_open("tile_size")):
                changes["tile_size"] = install.shape(class_type).widgets["tile_size"]
    stock = install.shape(class_type)
    names = (name for name in (*stock.types, *stock.widgets) if name in node.values or name in node.links)
    new = stock_node(install, class_type, {**{name: node.taken(name) for name in names}, **changes})
    for index in range(len(stock.outputs)):
        result.give((node.id, index), new, index)


def _restore_text_encode(node: StagedNode, install: Install, result: Restoration) -> None:
    """A negative prompt that is not connected is kept too, unless it is empty."""
    for index, name in enumerate(("positive", "negative")):
        has_text = name in node.values or name in node.links
        if index == 0 or index in node.used_outputs or node.values.get(name):
            inputs = {"text": node.taken(name) if has_text else "", "clip": node.taken("clip")}
            result.give((node.id, index), stock_node(install, "CLIPTextEncode", inputs), 0)


def _idle_settings(graph: Mapping[str, StagedNode], removed: set[str]) -> set[str]:
    """The nodes that only describe, and lead to none that stays."""
    settings = {name for name, node in graph.items() if node.class_type in _SETTINGS}
    linked = {link for node in graph.values() for link in node.links.values()}
    # One that is used, and by no node here, leads out of its subgraph.
    leaving = [name for name in settings if graph[name].used_outputs and (name, 0) not in linked]
    kept, waiting = set(leaving), [*(graph.keys() - settings - removed), *leaving]
    while waiting:
        fresh = ({link[0] for link in graph[waiting.pop()].links.values()} & settings) - kept
        kept |= fresh
        waiting += fresh
    return settings - kept
