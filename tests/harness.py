"""ComfyUI's own server object, queue and executor, driven from the test's thread."""

import asyncio
import contextlib
import copy
import gc
import importlib.util
import itertools
import json
import os
import sys
import uuid

import comfy.model_management
import comfy.model_patcher
import execution
import folder_paths
import nodes
import pytest
import server
import torch

from testbed import testbed_nodes
from testbed.comfyui import ROOT
from testbed.graphs import Node
from testbed.server import MODEL_FOLDERS
from virtual_gpu import has_dynamic_vram

PACK = "comfyui_stagehand"


class Failed(Exception):
    def __init__(self, event, data):
        self.cancelled = event == "execution_interrupted"
        self.node_type = data["node_type"]
        self.message = data.get("exception_message", "cancelled").strip()
        super().__init__(f"{self.node_type}: {self.message}\n{''.join(data.get('traceback', []))}")


class Refused(Exception):
    """At the queue."""

    def __init__(self, error, node_errors):
        # ComfyUI puts the name of an input before a validator's message.
        details = (each["details"] for node in node_errors.values() for each in node["errors"])
        self.messages = [each.split(" - ", 1)[-1] for each in details]
        self.message = "\n".join(self.messages)
        super().__init__(self.message or error)


class Call:
    """Runs a test's function on a value in the middle of a graph, and passes on its result."""

    functions = {}  # noqa: RUF012
    FUNCTION = "call"
    RETURN_TYPES = (testbed_nodes.AnyType("*"),)

    @classmethod
    def INPUT_TYPES(cls):
        anything = (testbed_nodes.AnyType("*"), {})
        return {
            "required": {"value": anything, "function": ("INT", {"max": 1 << 30})},
            "optional": {"after": anything},
        }

    def call(self, value, function, after=None):
        return (self.functions[function](value),)


class Output(Call):
    OUTPUT_NODE = True


class Switch:
    """As KJNodes writes it. Older ComfyUI has none of its own."""

    FUNCTION = "choose"
    RETURN_TYPES = Call.RETURN_TYPES

    @classmethod
    def INPUT_TYPES(cls):
        lazy = (testbed_nodes.AnyType("*"), {"lazy": True})
        return {"required": {"switch": ("BOOLEAN", {}), "on_false": lazy, "on_true": lazy}}

    def check_lazy_status(self, switch, **branches):
        return ["on_true" if switch else "on_false"]

    def choose(self, switch, on_false=None, on_true=None):
        return (on_true if switch else on_false,)


_numbers = itertools.count()


def call(graph, value, function, node_type="TestCall", **after):
    Call.functions[number := next(_numbers)] = function
    return graph.add(node_type, value=value, function=number, **after)


@contextlib.contextmanager
def stock_loaders_load_fully(graph):
    """The reference is stock with fully loaded models, so a graph that has any runs without dynamic VRAM."""
    with pytest.MonkeyPatch.context() as patches:
        loaders = {"UNETLoader", "CheckpointLoaderSimple", "CLIPLoader", "VAELoader"}
        if comfy.model_management.cpu_mode():
            loaders.add("ControlNetLoader")  # stock models cannot run on the CPU with the switch set
        if has_dynamic_vram() and any(node["class_type"] in loaders for node in graph.prompt.values()):
            patches.setattr("comfy.memory_management.aimdo_enabled", False)
            patches.setattr("comfy.model_patcher.CoreModelPatcher", comfy.model_patcher.ModelPatcher)
        yield


def attributes():
    """Every function, class and class attribute of ComfyUI and torch, by identity."""
    found = {}
    for name, module in list(sys.modules.items()):
        package = name.split(".")[0]
        if package in ("torch", "nodes", "execution", "server", "folder_paths") or package.startswith(
            "comfy"
        ):
            for key, value in [] if package == PACK else list(vars(module).items()):
                if issubclass(type(value), type):
                    found.update(
                        {(name, key, member): each for member, each in vars(value).items() if is_code(each)}
                    )
                if is_code(value):
                    found[name, key] = value
    return found


def is_code(value):
    return callable(value) or type(value) in (property, classmethod, staticmethod)


class Comfy:
    def __init__(self, base_dir, models_dir):
        self.base_dir = base_dir
        self._references = {}
        self._tests = itertools.count()
        for folder in MODEL_FOLDERS:
            for root in (models_dir, base_dir / "models"):
                (root / folder).mkdir(parents=True, exist_ok=True)
            folder_paths.add_model_folder_path(folder, str(models_dir / folder))
        self._loop = asyncio.new_event_loop()
        self._server = server.PromptServer(self._loop)
        self.wait_for(nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False))
        self.attributes_before_import = attributes()
        self._register_pack()
        self._session = sys.modules[f"{PACK}.placement.comfyui.session.state"].SESSION
        self._session.analyzer.seconds = float(os.environ["TESTBED_PLAN_SECONDS"])
        self.attributes_after_import = attributes()
        nodes.NODE_CLASS_MAPPINGS.update(
            testbed_nodes.NODE_CLASS_MAPPINGS, TestCall=Call, TestOutput=Output, LazySwitchKJ=Switch
        )
        gc.freeze()
        cache_args = {"lru": 0, "ram": 0, "ram_inactive": 0}
        self._executor = execution.PromptExecutor(self._server, execution.CacheType.CLASSIC, cache_args)

    def _register_pack(self):
        spec = importlib.util.spec_from_file_location(PACK, ROOT / "__init__.py")
        sys.modules[PACK] = pack = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(pack)
        extension = self.wait_for(pack.comfy_entrypoint())
        for node in self.wait_for(extension.get_node_list()):
            nodes.NODE_CLASS_MAPPINGS[node.GET_SCHEMA().node_id] = node

    def wait_for(self, coroutine):
        return self._loop.run_until_complete(coroutine)

    def scratch(self, folder, name):
        """A path in a model folder, for a file that is deleted after the test."""
        folder_paths.filename_list_cache.clear()
        path = self.base_dir / "models" / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def run(self, graph, *wanted, force=False, partly=False):
        """Queues the graph, and returns the values of the wanted outputs. With `partly`, others may fail."""
        graph, values = copy.deepcopy(graph), {}
        for index, link in enumerate(wanted):
            call(graph, link, lambda value, index=index: values.update({index: value}), "TestOutput")
        self.prompt_id = prompt_id = str(uuid.uuid4())
        self._server.trigger_on_prompt(
            {"prompt": graph.prompt, "extra_data": {"stagehand": {"force": force}}}
        )
        valid, error, outputs, node_errors = self.wait_for(
            execution.validate_prompt(prompt_id, graph.prompt, None)
        )
        if not valid or (node_errors and not partly):
            raise Refused(error, node_errors)
        queue = self._server.prompt_queue
        queue.put((0, prompt_id, graph.prompt, {}, outputs, {}))
        _, item = queue.get()
        try:
            with stock_loaders_load_fully(graph):
                self._executor.execute(graph.prompt, prompt_id, {}, outputs)
        finally:
            queue.task_done(item, {}, None)
        self.wait_for(asyncio.sleep(0))
        while not self._server.messages.empty():
            self._server.messages.get_nowait()
        for event, data in self._executor.status_messages:
            if event in ("execution_error", "execution_interrupted"):
                raise Failed(event, data)
        results = [values.pop(index) for index in range(len(wanted))]
        return results[0] if len(results) == 1 else results

    def digest(self, graph, *wanted):
        """The exact bytes of the wanted outputs, which must be finite."""
        found = testbed_nodes.digest(self.run(graph, *wanted))
        assert found["finite"]
        return found["sha256"]

    def reference(self, graph, *wanted):
        """`digest` from a clean state, computed once for each graph."""
        key = json.dumps([graph.prompt, [each[0] if isinstance(each, Node) else each for each in wanted]])
        if key not in self._references:
            self._forget_models()
            self._references[key] = self.digest(graph, *wanted)
            self._forget_models()
        return self._references[key]

    def begin(self):
        """Sets imports and caches aside from collections, which would take most of a short test's time."""
        gc.collect()
        if self._session.ledger.models or next(self._tests) % 50 == 49:
            gc.unfreeze()
            gc.collect()
        gc.freeze()
        self._executor.reset()  # its caches have cycles, so frozen ones would keep their models

    def reset(self):
        Call.functions.clear()
        # Twins and traces stay, since making them again would double the suite's time.
        self._session.caches._caches.pop(sys.modules[f"{PACK}.placement.comfyui.analysis.reuse"].KNOWN, None)
        self._session.rates = type(self._session.rates)(folder_paths.get_user_directory)
        self._session.rates.path.unlink(missing_ok=True)
        self._session.seen_outputs = type(self._session.seen_outputs)()
        self._forget_models()
        sys.modules[f"{PACK}.placement.devices.host"].PROCESS.idle_bytes = None
        for path in (self.base_dir / "models").rglob("*"):
            if not path.is_dir():
                path.unlink()
        folder_paths.filename_list_cache.clear()

    def _forget_models(self):
        self._session.caches._caches.pop(sys.modules[f"{PACK}.placement.comfyui.models.encodings"].LAST, None)
        with torch.inference_mode():
            self._executor.reset()
            gc.collect()
            comfy.model_management.unload_all_models()
            comfy.model_management.cleanup_models()
            getattr(comfy.model_management, "reset_cast_buffers", int)()
