"""Follows a ComfyUI server's websocket, and notes the time and memory at each node's boundaries."""

import asyncio
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from .memory import ResidentMeter


@dataclass(frozen=True)
class Event:
    """A websocket message. A binary one has the type `preview` and its payload in `data["bytes"]`."""

    type: str
    data: dict[str, Any]
    time: float


@dataclass
class NodeRun:
    """One node as the client saw it, so its boundaries lag the server's by the delivery of a message."""

    start: float
    end: float = 0.0
    peak_bytes: int = 0
    end_bytes: int = 0
    end_mapped_bytes: int = 0

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    nodes: dict[str, NodeRun] = field(default_factory=dict)
    finished: bool = False


class EventListener:
    def __init__(self, url: str, meter: ResidentMeter) -> None:
        self._meter = meter
        self._traces: dict[str, Trace] = {}
        self._prompt_id = ""
        self._node: NodeRun | None = None
        self._connected = threading.Event()
        # The thread ends by itself when the server closes the socket.
        threading.Thread(target=lambda: asyncio.run(self._listen(url)), daemon=True).start()
        if not self._connected.wait(60):
            raise TimeoutError(f"No websocket message came from {url}.")

    def trace(self, prompt_id: str) -> Trace:
        """What has been seen of a prompt. It grows while the prompt runs."""
        return self._traces.setdefault(prompt_id, Trace())

    async def _listen(self, url: str) -> None:
        async with aiohttp.ClientSession() as session, session.ws_connect(url, max_msg_size=0) as socket:
            async for message in socket:
                self._connected.set()
                if message.type is aiohttp.WSMsgType.TEXT:
                    body = message.json()
                    data = body["data"] if isinstance(body["data"], dict) else {"value": body["data"]}
                    self._record(Event(body["type"], data, time.monotonic()))
                elif message.type is aiohttp.WSMsgType.BINARY:
                    self._record(Event("preview", {"bytes": message.data}, time.monotonic()))

    def _record(self, event: Event) -> None:
        self._prompt_id = event.data.get("prompt_id") or self._prompt_id
        trace = self.trace(self._prompt_id)
        trace.events.append(event)
        if event.type == "execution_start":
            self._meter.take_peak_bytes()  # what came before belongs to no node of this prompt
        elif event.type == "executing":
            if self._node is not None:
                self._node.end = event.time
                self._node.peak_bytes = max(self._node.peak_bytes, self._meter.take_peak_bytes())
                self._node.end_bytes = self._meter.resident_bytes()
                self._node.end_mapped_bytes = self._meter.mapped_bytes()
            node_id = event.data["node"]
            self._node = None if node_id is None else trace.nodes.setdefault(node_id, NodeRun(event.time))
            # ComfyUI announces "no node" last, once the history is written.
            trace.finished = node_id is None
