"""The interface as JSON, seen from outside. A release is recorded, and later checked, through these."""

import argparse
import contextlib
import enum
import inspect
import io
import json
import random
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

from comfy_cli.workflow_to_api import convert_ui_to_api

from comfyui_stagehand.cli.main import main
from comfyui_stagehand.placement.language.device_map import plan_device_map
from comfyui_stagehand.placement.policy import Policy
from testbed.comfyui import ROOT
from testbed.server import Refused

RELEASES = sorted(path for path in Path(__file__).parent.glob("v[0-9]*") if path.is_dir())

# Inputs whose choices come from ComfyUI or the model folders, but for these.
OWN_CHOICES = {"file": [], "sampler_name": [], "scheduler": [], "clip_type": ["auto"]}
# Objects whose keys are data: devices, ids or modules.
MAPS = re.compile(r"(.*\.)?(\w+_mb|weights|prompt|device_map|max_memory)")
# What is inside these has ComfyUI's form.
OPAQUE = re.compile(r"outputs|prompt\.\*\.inputs|workflow\.nodes\[\]\.\w+|workflow\.links")
# Values that programs compare.
WORDS = re.compile(r"(.*\.)?(status|code|role|kind|way|estimate|class_type)|workflow\.nodes\[\]\.type")
JSON_TYPES = {
    dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number",
    type(None): "null", type(...): "absent",
}  # fmt: skip


def nodes(object_info):
    return {name: node(info) for name, info in object_info.items() if name.startswith("Stagehand")}


def node(info):
    inputs = [
        {"name": name, "required": group == "required", **node_input(name, *info["input"][group][name])}
        for group in ("required", "optional")
        for name in info["input_order"].get(group, ())
    ]
    outputs = zip(info["output_name"], info["output"], info["output_is_list"], strict=True)
    return {
        "inputs": inputs,
        "outputs": [{"name": name, "type": kind, "is_list": is_list} for name, kind, is_list in outputs],
    }


def node_input(name, kind, options=None):
    options = options or {}
    found = {"type": kind, **{key: options[key] for key in ("default", "min", "max") if key in options}}
    # Each of these adds or removes a saved widget value, and so shifts those after it.
    found.update({key: True for key in ("control_after_generate", "forceInput") if options.get(key)})
    if kind == "COMBO" or isinstance(kind, list):
        choices = options.get("options", kind)
        found.update(
            type="COMBO", choices=[each for each in choices if each in OWN_CHOICES.get(name, choices)]
        )
        if name not in OWN_CHOICES:
            found.setdefault("default", choices[0])
    return found


def command_line():
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with contextlib.suppress(SystemExit):
            main([])
    return dict(commands("stagehand", parse.call_args.args[0]))


def commands(name, parser):
    positionals, flags = [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                yield from commands(f"{name} {word}", subparser)
        elif action.option_strings:
            flags.update(dict.fromkeys(action.option_strings, argument(action)))
        else:
            positionals.append({"name": action.metavar or action.dest, **argument(action)})
    yield name, {"positionals": positionals, "flags": flags}


def argument(action):
    found = {"required": action.required, "nargs": action.nargs, "default": plain(action.default)}
    if isinstance(action, argparse._AppendAction):
        found["repeats"] = True
    if action.choices:
        found["choices"] = list(action.choices)
    elif action.nargs != 0:
        found["accepts"] = [each for each in ("7", "1.5", "word") if converts(action.type or str, each)]
    return found


def converts(function, text):
    try:
        function(text)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    return True


def entry_points():
    table = (ROOT / "pyproject.toml").read_text("utf-8").partition("[project.scripts]")[2].partition("\n[")[0]
    return dict(re.findall(r'^(\S+) *= *"(.+)"', table, re.MULTILINE))


def demo_flags():
    shown = subprocess.check_output([sys.executable, ROOT / "scripts" / "demo.py", "--help"], text=True)
    return sorted(set(re.findall(r"--[a-z][\w-]*", shown.partition("\n\n")[0])))


def stagehand(*arguments):
    """The exit status and the JSON that was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*map(str, arguments), "--json"])
    return status, json.loads(printed.getvalue() or "null")


def signatures():
    functions = {"plan_device_map": plan_device_map, "Policy": Policy, "Policy.parse": Policy.parse}
    return {
        name: {"parameters": [parameter(each) for each in inspect.signature(function).parameters.values()]}
        for name, function in functions.items()
    }


def parameter(given):
    has_default = given.default is not given.empty
    required = not has_default and given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD)
    default = {"default": plain(given.default)} if has_default else {}
    return {"name": given.name, "required": required, "passed": given.kind.description, **default}


def policy_fields(inputs):
    policy = Policy.parse(**inputs)
    return {name: plain(getattr(policy, name)) for name in inspect.signature(Policy).parameters}


def device_map_attributes(folder, names):
    """On the CPU, which every machine has."""
    policy = Policy.parse(mode="single", primary_device="cpu", allow_cpu=True, cpu_memory_mb=64)
    found = plan_device_map(folder, policy)
    return {name: plain(getattr(found, name)) for name in names if hasattr(found, name)}


def plain(value):
    text = json.dumps(value, default=lambda each: each.value if isinstance(each, enum.Enum) else str(each))
    return json.loads(text)


def language_model(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def answers(server, requests, release, folder):
    """By route or command: each request's status, and the form of all its answers together."""
    replies = {"GET /stagehand/devices": {"this machine": ask(server, "/stagehand/devices")}}
    for route, bodies in requests["posts"].items():
        replies[f"POST {route}"] = {case: ask(server, route, body) for case, body in bodies.items()}
    (folder / "run.json").write_text(json.dumps(requests["run"]))
    status, result = stagehand("run", folder / "run.json", "--server", server.url)
    replies["stagehand run --json"] = {"a small job": (status, result)}
    replies["GET /stagehand/runs/{prompt_id}"] = {
        "a finished run": ask(server, f"/stagehand/runs/{(result or {}).get('prompt_id')}"),
        "no such run": ask(server, "/stagehand/runs/none"),
    }
    mapping = ["device-map", language_model(folder, requests["language_model"]), "--machine"]
    replies["stagehand device-map --json"] = {
        case: stagehand(*mapping, release / "machines" / machine, *flags)
        for case, (machine, *flags) in requests["device_maps"].items()
    }
    return {name: summary(cases) for name, cases in replies.items()}


def ask(server, route, body=None):
    try:
        return 200, server.get(route) if body is None else server.post(route, body)
    except Refused as refusal:
        return refusal.status, refusal.body


def summary(cases):
    types, words = {}, {}
    for is_error in (False, True):
        for path, values in walk([body for status, body in cases.values() if (status >= 400) == is_error]):
            label = f"{'on error, ' * is_error}{path or 'the answer'}"
            types[label] = sorted({JSON_TYPES.get(type(each), "no JSON") for each in values})
            if WORDS.fullmatch(path):
                words[label] = sorted({each for each in values if isinstance(each, str)})
    return {"statuses": {case: status for case, (status, _) in cases.items()}, "types": types, "words": words}


def walk(values, path=""):
    """Each path into some JSON values, with all that is found there. A missing key gives `...`."""
    if values:
        yield path, values
    if not values or OPAQUE.fullmatch(path):
        return
    yield from walk([item for each in values if isinstance(each, list) for item in each], f"{path}[]")
    objects = [each for each in values if isinstance(each, dict)]
    if MAPS.fullmatch(path):
        yield from walk([value for each in objects for value in each.values()], f"{path}.*")
    else:
        for key in sorted({key for each in objects for key in each}):
            yield from walk([each.get(key, ...) for each in objects], f"{path}.{key}".lstrip("."))


def opened(path, object_info):
    """A saved workflow in API format, where each widget value has its input's name."""
    random.seed(0)  # for {this|that} in prompts
    return convert_ui_to_api(json.loads(path.read_bytes()), object_info)


def example(server, prompt):
    plan = server.post("/stagehand/analyze", {"prompt": prompt})["placement_plan"]
    return {
        "inputs": {
            f"{node['class_type']} {key}": node["inputs"]
            for key, node in prompt.items()
            if node["class_type"].startswith("Stagehand")
        },
        "blockers": plan["blockers"],
        "staged": plan["summary"]["staged"],
        "roles": {each["id"]: each["role"] for each in plan["components"]},
        "stages": {f"{each['node_id']} {each['kind']}": each["estimate"] for each in plan["stages"]},
    }


def machine(server, path, prompt):
    status, loaded = stagehand("devices", "--machine", path)
    assert status == 0, f"{path.name} is refused."
    body = {"prompt": prompt, "machine": json.loads(path.read_bytes())}
    plan = server.post("/stagehand/analyze", body)["placement_plan"]
    return {
        "gpus": {f"{number}": card for number, card in enumerate(loaded["gpus"])},
        "host": loaded["host"],
        "status": plan["status"],
        "devices": {each["id"]: each["device"] for each in plan["components"]},
    }
