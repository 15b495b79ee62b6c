"""Plans and reports in the JSON form that the routes give."""

import copy
import json
from pathlib import Path

from comfyui_stagehand.placement.comfyui.analysis.analyzer import analyze
from comfyui_stagehand.placement.comfyui.runs import RUNS
from comfyui_stagehand.placement.devices import machine_json


def described(name, host=None, /, **card):
    """A file from machines/, with changes to its host and its first card."""
    machine = json.loads((Path(__file__).parent / "machines" / f"{name}.json").read_text())
    machine["host"].update(host or {})
    machine["gpus"][0].update(card)
    return machine


def plan(graph, *outputs, machine=None):
    """For the last of `outputs`, or the graph's own output nodes."""
    graph = copy.deepcopy(graph)
    if outputs:
        graph.add("TestbedDigest", value=outputs[-1])
    found = analyze(graph.prompt, machine and machine_json.from_json(machine)).to_json()["placement_plan"]
    return json.loads(json.dumps(found))


def codes(findings):
    return [finding["code"] for finding in findings]


def stage(plan_or_report, kind):
    """The last one of that kind."""
    return [each for each in plan_or_report["stages"] if each["kind"] == kind][-1]


def report(comfy):
    return RUNS.report(comfy.prompt_id).to_json()
