"""A pack with no nodes, whose route makes a server fail once at a chosen point.

POST /testbed/fault takes {"kind": "read error" | "out of memory" | "cancelled" | null, "after": a count}, and
answers whether the fault before it struck.
"""

import errno
import os
import sys
import threading
from typing import Any

import comfy.model_management as management
import server
import torch
from aiohttp import web
from comfy_execution.utils import get_executing_context

NODE_CLASS_MAPPINGS: dict[str, Any] = {}


class Fault:
    def __init__(self) -> None:
        self._kind, self._left, self._struck = "", 0, False
        self._lock = threading.Lock()
        self._hook: Any = None
        self._is_auditing = False

    def set(self, kind: str | None, after: int) -> bool:
        with self._lock:
            struck, self._struck, self._kind, self._left = self._struck, False, kind or "", after
        # Only once they are wanted, since they slow every other use of the server.
        if kind and not self._is_auditing:
            self._is_auditing = True
            sys.addaudithook(self._on_audit)
        if self._hook:
            self._hook.remove()
        self._hook = kind and torch.nn.modules.module.register_module_forward_pre_hook(self._on_call)
        return struck

    def _is_due(self, kind: str) -> bool:
        with self._lock:
            self._left -= kind == self._kind
            due = kind == self._kind and self._left == -1
            self._struck |= due
            return due

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """On whichever thread opens the file: the run's, the stream's or the analyzer's."""
        if event == "open" and str(arguments[0]).endswith(".safetensors") and self._is_due("read error"):
            raise OSError(errno.EIO, "Injected read error")

    def _on_call(self, module: torch.nn.Module, inputs: Any) -> None:
        if get_executing_context() is None:
            return
        if self._is_due("out of memory"):
            raise torch.cuda.OutOfMemoryError("Injected: out of memory")
        if self._is_due("cancelled"):
            management.interrupt_current_processing()  # as POST /interrupt does


FAULT = Fault()


async def set_deadline(app: web.Application) -> None:
    """Once all packs are loaded, gives an analysis the time that TESTBED_PLAN_SECONDS says."""
    for name, module in list(sys.modules.items()):
        if name.endswith(".placement.comfyui.session.state") and "TESTBED_PLAN_SECONDS" in os.environ:
            module.SESSION.analyzer.seconds = float(os.environ["TESTBED_PLAN_SECONDS"])


server.PromptServer.instance.app.on_startup.append(set_deadline)


@server.PromptServer.instance.routes.post("/testbed/fault")
async def set_fault(request: web.Request) -> web.Response:
    body = await request.json()
    return web.json_response({"struck": FAULT.set(body.get("kind"), body.get("after", 0))})
