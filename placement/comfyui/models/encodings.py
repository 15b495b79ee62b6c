"""A Text Encode node's last results, so that it encodes no more often than stock nodes would.

Those have a node for each prompt and a loader for each model, so ComfyUI's cache serves them. Here a new
positive prompt would encode the negative again, and another diffusion model in the Loader both.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ...caches import CacheId
from ..build.twins import Twin
from ..queue import executing_node_id, nodes_behind
from ..session.state import SESSION

LAST = CacheId[tuple[object, dict[str, Any]]](16)  # by node, with the CLIP's origin


def encoded(clip: Any, texts: Sequence[str], encode: Callable[[str], Any]) -> list[Any]:
    """Encodes those of the texts that the executing node did not encode last time with a like CLIP."""
    node_id, origin = executing_node_id(), _origin(clip)
    last = SESSION.caches[LAST].pop(node_id)
    known = last[1] if last and last[0] == origin else {}
    results = {text: known[text] if text in known else encode(text) for text in dict.fromkeys(texts)}
    SESSION.caches[LAST].put(node_id, (origin, results))
    return [results[text] for text in texts]


def _origin(clip: Any) -> object:
    """Equal for two CLIPs that encode alike."""
    behind = nodes_behind("clip")
    if clip is None or not behind:
        return object()
    if behind[0]["class_type"] != "StagehandLoader":
        return weakref.ref(clip), behind  # a node may change a CLIP and pass the same object on
    files = ((file.config, file.weights.identity, file.device) for file in clip.recipe.files)
    return Twin(clip.recipe, SESSION.caches).key, *files
