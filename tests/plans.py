"""Plans and reports in the JSON form that the routes give."""

import copy
import json

from comfyui_stagehand.placement.comfyui.analysis.advice import advised
from comfyui_stagehand.placement.comfyui.analysis.analyzer import analyze
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.devices import machine_json
from machine_files import described  # noqa: F401 (most tests of plans want it too)


def plan(graph, *outputs, machine=None):
    """For the last of `outputs`, or the graph's own output nodes."""
    graph = copy.deepcopy(graph)
    if outputs:
        graph.add("TestbedDigest", value=outputs[-1])
    found = analyze(graph.prompt, machine and machine_json.from_json(machine)).to_json()["placement_plan"]
    return json.loads(json.dumps(found))


def advised_plan(graph, machine):
    machine = machine_json.from_json(machine)
    return advised(graph.prompt, machine, analyze(graph.prompt, machine)).to_json()["placement_plan"]


def codes(findings):
    return [finding["code"] for finding in findings]


def stage(plan_or_report, kind):
    """The last one of that kind."""
    return [each for each in plan_or_report["stages"] if each["kind"] == kind][-1]


def report(comfy):
    return SESSION.reports.get(comfy.prompt_id).to_json()
