"""`stagehand run`."""

import argparse
import asyncio
import sys
import uuid
from typing import Any

import aiohttp

from ..placement.errors import MEMORY_CODES, StagehandError
from ..placement.tables import report_table
from . import options as shared
from .client import Client, connect
from .inputs import read_workflow
from .output import JsonObject, device_names, findings_text, say, say_json, verdict_text

_QUIET_SECONDS = 2  # after which the queue is asked whether the run is still there


def add_to(commands: Any) -> None:
    parser = shared.add_command(commands, "run", "run a workflow, and report each stage's memory", run)
    shared.add_workflow(parser)
    shared.add_server(parser)
    shared.add_convert(parser)
    parser.add_argument("--force", action="store_true", help="run even if it is refused for memory")


async def run(options: argparse.Namespace) -> int:
    saved = read_workflow(options.workflow)
    async with connect(options.server) as client:
        prompt = await saved.api_graph(client)
        asked = {name: True for name in ("force", "convert") if getattr(options, name)}
        result = await _refusal(client, prompt, asked) or await _run(client, prompt, saved.workflow, asked)
        if options.json:
            say_json(result)
        else:
            say(_readable(result, await client.ask("/stagehand/devices")))
    return 0 if result["status"] == "success" else 1


async def _refusal(client: Client, prompt: JsonObject, asked: JsonObject) -> JsonObject | None:
    """Asked first, because ComfyUI would still run the outputs that have no Stagehand node."""
    force, request = "force" in asked, {"prompt": prompt, "convert": "convert" in asked}
    if not (
        "convert" in asked or any(each["class_type"].startswith("Stagehand") for each in prompt.values())
    ):
        return None
    status, answer = await client.request("/stagehand/analyze", {**request, "advice": False})
    for each in answer.get("skipped", ()) if status == 200 else ():
        say(f"Node {each['node_id']} runs as it is. {each['reason']}", sys.stderr)
    if status != 200 or all(
        force and each["code"] in MEMORY_CODES for each in answer["placement_plan"]["blockers"]
    ):
        return None
    answer = await client.analyze(request)
    return {"status": "refused", "placement_plan": answer["placement_plan"]}


async def _run(
    client: Client, prompt: JsonObject, workflow: JsonObject | None, asked: JsonObject
) -> JsonObject:
    client_id = uuid.uuid4().hex
    # With the workflow in them, saved pictures open in the editor as they were laid out.
    extra: JsonObject = {"extra_pnginfo": {"workflow": workflow}} if workflow else {}
    extra |= {"stagehand": asked} if asked else {}
    async with client.session.ws_connect(f"{client.url}/ws?clientId={client_id}", max_msg_size=0) as events:
        _, queued = await client.request(
            "/prompt", {"prompt": prompt, "client_id": client_id, "extra_data": extra}
        )
        errors = _queue_errors(queued or {"error": "ComfyUI did not take the workflow. Its log says why."})
        if not (prompt_id := (queued or {}).get("prompt_id")):
            return {"status": "refused", "errors": errors}
        try:
            await _follow(client, events, prompt_id, prompt)
        except (asyncio.CancelledError, KeyboardInterrupt):
            await client.request("/queue", {"delete": [prompt_id]})
            if prompt_id in await _queued_ids(client):  # other people's runs go on
                await client.request("/interrupt", {"prompt_id": prompt_id})
            raise
    history = (await client.ask(f"/history/{prompt_id}")).get(prompt_id)
    messages = dict(history["status"]["messages"]) if history else {"execution_interrupted": {}}
    if failure := messages.get("execution_error"):
        errors.append(
            f"{failure['node_type']} (node {failure['node_id']}): {failure['exception_message'].strip()}"
        )
    status, report = await client.request(f"/stagehand/runs/{prompt_id}")
    return {
        "status": "cancelled" if "execution_interrupted" in messages else "failed" if errors else "success",
        "prompt_id": prompt_id,
        "errors": errors,
        "outputs": history["outputs"] if history else {},
        "stages": report["stages"] if status == 200 else [],
    }


async def _follow(
    client: Client, events: aiohttp.ClientWebSocketResponse, prompt_id: str, prompt: JsonObject
) -> None:
    """Shows progress on standard error until the run has left the queue."""
    progress = _Progress()
    try:
        while True:
            try:
                message = await events.receive(_QUIET_SECONDS)
            except asyncio.TimeoutError:
                if prompt_id not in await _queued_ids(client):
                    return
                continue
            if events.closed:
                raise StagehandError(f"{client.url} closed the connection during the run. Its log says why.")
            event = message.json() if message.type is aiohttp.WSMsgType.TEXT else {}
            kind, data = event.get("type"), event.get("data", {})
            if kind not in ("executing", "progress") or data.get("prompt_id") != prompt_id:
                continue
            if data["node"] is None:
                return
            title = f"{data['node']} {prompt.get(data['node'], {}).get('class_type', '')}"
            progress.show(title, f" {data['value']}/{data['max']}" if kind == "progress" else "")
    finally:
        progress.show("", "")


class _Progress:
    """One line that is rewritten on a terminal. Elsewhere, a line for each step."""

    def __init__(self) -> None:
        self._width = 0

    def show(self, title: str, steps: str) -> None:
        if sys.stderr.isatty():
            sys.stderr.write(f"\r{' ' * self._width}\r")
            say(title + steps, sys.stderr, end="")
            self._width = len(title + steps)
        elif title:
            say(title + steps, sys.stderr)


async def _queued_ids(client: Client) -> set[str]:
    queue = await client.ask("/queue")
    return {each[1] for each in (*queue["queue_running"], *queue["queue_pending"])}


def _queue_errors(answer: JsonObject) -> list[str]:
    errors = [
        f"{node['class_type']} (node {node_id}): {error['message']}: {error['details']}"
        for node_id, node in (answer.get("node_errors") or {}).items()
        for error in node["errors"]
    ]
    if (error := answer.get("error")) and not errors:
        return [error["message"] if isinstance(error, dict) else str(error)]
    return errors


def _readable(result: JsonObject, machine: JsonObject) -> str:
    if "placement_plan" in result:
        return "\n".join([verdict_text(result["placement_plan"]), findings_text(result["placement_plan"])])
    lines = [report_table(result["stages"], device_names(machine)), ""] if result.get("stages") else []
    for output in result.get("outputs", {}).values():
        files = (each for value in output.values() if isinstance(value, list) for each in value)
        for file in (each for each in files if isinstance(each, dict) and "filename" in each):
            lines.append("saved " + "/".join(filter(None, map(file.get, ("type", "subfolder", "filename")))))
    return "\n".join([*lines, *result["errors"], result["status"]])
