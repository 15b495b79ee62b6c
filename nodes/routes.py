"""The pack's HTTP routes. None takes a file path or reads a weight."""

import asyncio
import json
import logging
from typing import Any

from aiohttp import web

from ..placement.comfyui.analysis.analyzer import analyze, in_background
from ..placement.comfyui.memory import survey
from ..placement.comfyui.runs import KEPT_RUNS, RUNS
from ..placement.devices import machine_json
from ..placement.errors import StagehandError
from ..placement.units import MIB, size_text

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * MIB


def register(routes: web.RouteTableDef) -> None:
    routes.get("/stagehand/devices")(_devices)
    routes.post("/stagehand/analyze")(_analyze)
    routes.get("/stagehand/runs/{prompt_id}")(_run)


async def _devices(request: web.Request) -> web.Response:
    return web.json_response(machine_json.to_json(await asyncio.to_thread(survey)))


async def _analyze(request: web.Request) -> web.Response:
    body = bytearray()
    async for chunk in request.content.iter_any():
        if len(body) <= MAX_BODY_BYTES:
            body += chunk
    try:
        return web.json_response(text=await in_background(lambda: json.dumps(_analysis(bytes(body)))))
    except StagehandError as error:
        return _error(400, str(error))
    except Exception as error:
        log.warning("Stagehand: the analyzer failed.", exc_info=True)
        return _error(400, f"The analyzer cannot read this graph ({error!r:.200}). It can still be queued.")


def _analysis(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_BODY_BYTES:
        raise StagehandError(
            f"The body is larger than {size_text(MAX_BODY_BYTES)}, the most that is analyzed."
        )
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict) or "prompt" not in request:
        raise StagehandError('The body must be JSON of the form {"prompt": <graph in API format>}.')
    machine = request.get("machine")
    return analyze(request["prompt"], None if machine is None else machine_json.from_json(machine)).to_json()


async def _run(request: web.Request) -> web.Response:
    if report := RUNS.report(request.match_info["prompt_id"]):
        return web.json_response(report.to_json())
    return _error(404, f"No such run. Reports are kept for the last {KEPT_RUNS} that ran a Stagehand stage.")


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
