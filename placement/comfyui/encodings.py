"""A Text Encode node's last results, so that a new positive prompt does not encode the negative again.

With stock nodes ComfyUI's cache does that, because each prompt has a node of its own.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import comfy.sd

# By CLIP and node. They go with the CLIP, which is another object whenever anything before the node changes.
_LAST: weakref.WeakKeyDictionary[Any, dict[str, dict[str, Any]]] = weakref.WeakKeyDictionary()


def encoded(clip: Any, node_id: str, texts: Sequence[str], encode: Callable[[str], Any]) -> list[Any]:
    # A checkpoint without a text encoder gives None, which the stock node has a message for.
    by_node = _LAST.setdefault(clip, {}) if isinstance(clip, comfy.sd.CLIP) else {}
    known = {text: result for text, result in by_node.get(node_id, {}).items() if text in texts}
    by_node[node_id] = known
    for text in texts:
        if text not in known:
            known[text] = encode(text)
    return [known[text] for text in texts]
