"""The pack's HTTP routes. None takes a file path or reads a weight."""

import asyncio
import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web

from ..placement.comfyui.analysis import managing_all
from ..placement.comfyui.analysis.advice import advised
from ..placement.comfyui.analysis.analyzer import analyze
from ..placement.comfyui.analysis.install import this_install
from ..placement.comfyui.checking import interface
from ..placement.comfyui.checking.relied_on import Feature
from ..placement.comfyui.memory import survey
from ..placement.comfyui.session.state import KEPT_REPORTS, SESSION
from ..placement.conversion import api_graph, editor_graph, editor_restoring
from ..placement.conversion.rules import Skipped
from ..placement.devices import machine_json
from ..placement.errors import StagehandError
from ..placement.units import MIB, size_text

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * MIB


def register(server: Any) -> None:
    routes = server.routes
    server.app.on_response_prepare.append(_after_request)
    routes.get("/stagehand/devices")(_devices)
    routes.post("/stagehand/analyze")(_analyze)
    routes.post("/stagehand/convert")(_convert)
    routes.get("/stagehand/runs/{prompt_id}")(_run)


async def _after_request(request: web.Request, response: web.StreamResponse) -> None:
    """ComfyUI tells a node pack nothing of `/free` unless it has a model loaded."""
    if request.method == "POST" and request.path in ("/free", "/api/free"):
        SESSION.caches.clear()


async def _devices(request: web.Request) -> web.Response:
    return web.json_response(machine_json.to_json(await asyncio.to_thread(survey)))


async def _analyze(request: web.Request) -> web.Response:
    excuse = "The analyzer cannot read this graph ({}). It can still be queued."
    return await _answer(request, _analysis, excuse)


async def _convert(request: web.Request) -> web.Response:
    return await _answer(request, _conversion, "This graph cannot be converted ({}). It still runs as it is.")


async def _answer(request: web.Request, work: Callable[[bytes], dict[str, Any]], excuse: str) -> web.Response:
    body = bytearray()
    async for chunk in request.content.iter_any():
        if len(body) <= MAX_BODY_BYTES:
            body += chunk

    def has_left() -> bool:
        transport = request.transport
        return transport is None or transport.is_closing()

    try:
        text = await SESSION.analyzer.for_client(lambda: json.dumps(work(bytes(body))), has_left)
        return web.json_response(text=text or "null")
    except StagehandError as error:
        return _error(400, str(error))
    except Exception as error:
        log.warning("Stagehand: %s failed.", request.path, exc_info=True)
        return _error(500, excuse.format(f"{error!r:.200}"))


def _parsed(body: bytes, *graph_keys: str) -> dict[str, Any]:
    if len(body) > MAX_BODY_BYTES:
        raise StagehandError(f"The body is larger than {size_text(MAX_BODY_BYTES)}, the most that is read.")
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict) or request.keys().isdisjoint(graph_keys):
        raise StagehandError('The body must be JSON of the form {"prompt": <graph in API format>}.')
    return request


def _analysis(body: bytes) -> dict[str, Any]:
    request = _parsed(body, "prompt")
    interface.require(Feature.MODELS)
    graph, described = request["prompt"], request.get("machine")
    machine = None if described is None else machine_json.from_json(described)
    graph, skipped = managing_all.converted(graph) if request.get("convert") is True else (graph, None)
    analysis = analyze(graph, machine)
    answer = (analysis if request.get("advice") is False else advised(graph, machine, analysis)).to_json()
    return answer if skipped is None else managing_all.for_the_original(answer, request["prompt"], skipped)


def _conversion(body: bytes) -> dict[str, Any]:
    request = _parsed(body, "prompt", "workflow")
    key, to = "prompt" if "prompt" in request else "workflow", request.get("to", "stagehand")
    if to not in ("stagehand", "stock"):
        raise StagehandError(f'to is {to!r:.40}. Give "stagehand" or "stock".')
    notes: list[Skipped] = []
    if to == "stock":
        restore = api_graph.restore if key == "prompt" else editor_restoring.restore
        converted, skipped, notes = restore(request[key], this_install())
    else:
        converted, skipped = (api_graph if key == "prompt" else editor_graph).convert(
            request[key], this_install()
        )
    return {key: converted, "skipped": list(map(asdict, skipped)), "notes": list(map(asdict, notes))}


async def _run(request: web.Request) -> web.Response:
    if report := SESSION.reports.get(request.match_info["prompt_id"]):
        stage = run.stage if (run := SESSION.run) and run.report is report else None
        return web.json_response({**report.to_json(), "current": stage and stage.so_far()})
    message = f"No such run. Reports are kept for the last {KEPT_REPORTS} that ran a Stagehand stage."
    return _error(404, message)


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
