"""A Text Encode node's last results, so that a new positive prompt does not encode the negative again.

With stock nodes ComfyUI's cache does that, because each prompt has a node of its own.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ...caches import CacheId
from ..session.state import SESSION

# By node, with the CLIP, which is another object whenever anything before the node changes.
_LAST = CacheId[tuple[weakref.ref[Any], dict[str, Any]]](16)


def encoded(clip: Any, node_id: str, texts: Sequence[str], encode: Callable[[str], Any]) -> list[Any]:
    """Encodes those of the texts that this node did not encode last time with the same CLIP."""
    last = SESSION.caches[_LAST].pop(node_id)
    known = last[1] if last and last[0]() is clip is not None else {}
    results = {text: known[text] if text in known else encode(text) for text in dict.fromkeys(texts)}
    SESSION.caches[_LAST].put(node_id, (weakref.ref(clip), results))
    return [results[text] for text in texts]
