"""One node in the editor's format: reading an old one, and writing those that replace it."""

from collections.abc import Mapping
from typing import Any

from ..stock_loaders import STOCK_LOADERS
from . import layout
from .rules import ORIGIN, Moved, NewNode, Replacement
from .shapes import Install, Shape

Json = dict[str, Any]

SEARCH_NAME = "Node name for S&R"  # what %Name.widget% in a file name refers to
_PLUMBING = ("StagehandLoader", "StagehandMergeModelConfigs", "StagehandVRAMConfig", *STOCK_LOADERS)
# These describe the old class, and would make the editor look for the wrong pack or widgets.
_STALE_PROPERTIES = (
    *("cnr_id", "aux_id", "ver", "models", "ue_properties", "widget_ue_connectable"),
    *("folded", "card_names", ORIGIN),
)


def values_of(node: Json, shape: Shape | None) -> Json:
    saved = node.get("widgets_values") or []
    names = shape.widgets if shape else ()
    return saved if isinstance(saved, dict) else dict(zip(names, saved, strict=False))


def face_of(replacement: Replacement) -> NewNode:
    """The node that takes the old one's place and looks. For a loader, that is where the file is chosen."""
    configs = (each for each in replacement.nodes if each.class_type == "StagehandModelConfig")
    return next(configs, replacement.heir)


def write(old: Json, replacement: Replacement, ids: Mapping[NewNode, Any], install: Install) -> list[Json]:
    """Draws the nodes without links, and all but the face in a place that is only wished for."""
    values, face = values_of(old, install.shape(old["type"])), face_of(replacement)
    written = {}
    for new in replacement.nodes:
        moved = {Moved(name): value for name, value in values.items()}
        node = _plain(new, moved, old, install.shape(new.class_type))
        if new is not face and new.inputs.get("folder") == "checkpoints":  # its part is folded away
            node["title"] = f"ModelConfig ({new.inputs['part']})"
        written[new] = {"id": ids[new], **node}
    # A loader's face is only as high as it must be, which leaves the old one's room to the others.
    _take_looks(written[face], old, keeps_height=len(written) == 1)
    _arrange(written, face)
    _share_downloads(old, [each for each in written.values() if each["type"] == "StagehandModelConfig"])
    return [written.pop(face), *written.values()]


def write_stock(
    new: NewNode, values: Mapping[Moved, Any], face: Json, sources: list[Json], install: Install
) -> Json:
    """Draws a stock node without links, in the place of `face`. Its inputs come from `sources`."""
    node = _plain(new, values, face, install.shape(new.class_type))
    _take_looks(node, face, keeps_height=True)
    downloads = (model for each in sources for model in (each.get("properties") or {}).get("models") or ())
    if unique := {str(model): model for model in downloads}:
        node["properties"]["models"] = list(unique.values())
    return node


def _plain(new: NewNode, old_values: Mapping[Moved, Any], old: Json, shape: Shape) -> Json:
    values = dict(shape.widgets)
    for name, value in new.inputs.items():
        if name in values:
            values[name] = old_values.get(value, values[name]) if isinstance(value, Moved) else value
    sockets = [name for name in shape.types if name not in values]
    # The editor shows these on request. Otherwise the node would outgrow the one that it replaces.
    is_own = new.class_type.startswith("Stagehand") and new.class_type not in _PLUMBING
    folded = [name for name in values if is_own and not isinstance(new.inputs.get(name), Moved)]
    return {
        "type": new.class_type,
        "pos": [0, 0],
        "size": [layout.WIDTH, layout.least_height(shape, len(values) - len(folded))],
        "flags": {"collapsed": True} if new.class_type in _PLUMBING else {},
        "order": 0,
        "mode": 0,
        **{key: old[key] for key in ("order", "mode", "color", "bgcolor") if key in old},
        "inputs": [{"name": name, "type": shape.types[name], "link": None} for name in sockets]
        + [
            {"name": name, "type": kind, "widget": {"name": name}, "link": None}
            for name, kind in shape.types.items()
            if name in values
        ],
        "outputs": [{"name": name, "type": kind, "links": []} for name, kind in shape.outputs],
        "properties": {SEARCH_NAME: new.class_type} | ({"folded": " ".join(folded)} if folded else {}),
        "widgets_values": list(values.values()),
        **({"widgets_values_named": values} if "widgets_values_named" in old else {}),
    }


def _take_looks(face: Json, old: Json, keeps_height: bool) -> None:
    face |= {key: old[key] for key in ("pos", "flags", "title", "shape") if key in old}
    width, height = layout.pair(old.get("size", face["size"]))
    face["size"] = [width, max(height * keeps_height, face["size"][1])]
    for key, value in (old.get("properties") or {}).items():
        if key not in _STALE_PROPERTIES and (key, value) != (SEARCH_NAME, old["type"]):
            face["properties"][key] = value


def _arrange(written: Mapping[NewNode, Json], face: NewNode) -> None:
    """Files in a column under the face, what they feed below them, and what feeds them to the left."""
    box, (x, y) = layout.box_of(written[face]), layout.pair(written[face]["pos"])
    row, step = -1, box.bottom - box.top + layout.GAP
    for new, node in written.items():
        if new.class_type == "StagehandVRAMConfig":  # it comes before its ModelConfig
            node["pos"] = [x - layout.WIDTH, y + (row + 1) * step]
        elif new.class_type == "StagehandModelConfig":
            row += 1
            if new is not face:
                node["pos"], node["size"] = [x, y + row * step], [box.right - box.left, node["size"][1]]
        elif new is not face:
            node["pos"] = [x, y + (row + 1) * step]


def _share_downloads(old: Json, configs: list[Json]) -> None:
    """Each gets those of its file. One for no file here may be for a name that a link supplies."""
    for model in (old.get("properties") or {}).get("models") or ():
        naming = [each for each in configs if each["widgets_values"][0] == model.get("name")]
        for config in naming or configs:
            config["properties"].setdefault("models", []).append(model)
