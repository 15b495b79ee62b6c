"""The workload as it grows while a graph is read."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ...config import Limit
from ...devices.machine import CPU
from ...errors import Finding, StagehandError
from ...planning.footprints import (
    Companion,
    ComponentFootprint,
    Estimate,
    ReleaseStep,
    StageFootprint,
    WorkingMemory,
    Workload,
)
from ...tracing.weightless import Weightless
from ...units import MIB
from ..build.environment import Environment
from ..estimate.passes import PassFootprint, float_bytes
from ..session.queued import LayerExtents
from .prompt import Node, Prompt, planned_inputs
from .sizes import layer_footprints
from .values import AuxiliaryModel, Loaded, Model

# A stage is listed for a node with no model if it makes this much.
_LARGE_RESULT_BYTES = 64 * MIB
_MAX_OPERATIONS_PER_NODE = 10_000


class WorkloadBuilder:
    def __init__(self, environment: Environment, prompt: Prompt) -> None:
        self.environment = environment
        self.prompt = prompt
        self.faults: list[Finding] = []
        self.warnings: list[Finding] = []
        self.settings: dict[str, object] = {}  # what the nodes that only describe have given, by node
        self._holders: dict[Finding, str] = {}  # of the setting that a Loader's fault is about
        self.limits: dict[str, Limit] = {}  # by Loader
        self.policies: dict[str, tuple[str, Any]] = {}  # by Loader: the node that gives it, and its value
        self.loaders: dict[str, Loaded] = {}
        self.needed: Collection[str] = ()  # the nodes that are sure to run, once the graph has been read
        self.paths: dict[str, set[str]] = {}  # the files of each managed component
        self.extents: dict[str, LayerExtents] = {}  # and where in them its weights lie
        self.files: set[str] = set()  # every file that was looked at
        self.signatures: dict[str, str] = {}  # by node: stands for all that leads to it, as far as plans go
        self.unfollowed: dict[str, str] = {}  # the signatures of the nodes that no rule reads
        self.guessed: set[str] = set()  # those of them that are taken to give what they gave before
        self.tokenizers: dict[str, Callable[..., Any]] = {}  # by the node that has used each
        self._is_complete = True
        self.steps: list[StageFootprint | ReleaseStep] = []
        self._components: dict[str, ComponentFootprint] = {}
        self._used: set[str] = set()
        self._small_result_bytes = 0
        self._mode = Weightless(0)

    def add_component(self, footprint: ComponentFootprint) -> ComponentFootprint:
        self._components[footprint.id] = footprint
        return footprint

    def add_fault(self, node: Node, error: StagehandError) -> None:
        self.faults.append(fault := Finding(error.code, str(error), node.id))
        if error.setting and error.code != "missing_file":
            sources = self.prompt.sources_of([node.id])
            for name in (name for name, each in self.settings.items() if each == error.setting):
                if name in sources:
                    self._holders.setdefault(fault, name)

    def warn(self, node: Node, code: str, message: str) -> None:
        self.warnings.append(Finding(code, message, node.id))

    def warn_of_uncounted(self, node: Node, what: str) -> None:
        self._is_complete = False
        self.warn(node, "uncounted_model", f"{node.name} loads {what}, which the plan does not count.")

    def sign(self, node: Node, inputs: dict[str, Any]) -> None:
        """Shapes are part of it, since a file can change under its name."""
        given = planned_inputs(self.prompt.entry(node.id))
        for name, link in node.links.items():
            shape = inputs[name].shape if isinstance(inputs.get(name), torch.Tensor) else None
            given[name] = self.signatures.get(link.node_id), link.output, shape
        text = ascii((node.class_type, sorted(given.items())))
        self.signatures[node.id] = hashlib.sha256(text.encode()).hexdigest()

    def add_stage(
        self,
        node: Node,
        footprint: PassFootprint,
        model: Any,
        auxiliaries: Sequence[Model | AuxiliaryModel] = (),
        device: torch.device | None = None,
        steps: int | None = 1,
    ) -> None:
        """Adds a pass of a model, which may be unknown. A node's like passes make one stage."""
        known = [each.footprint for each in (model, *auxiliaries) if isinstance(each, Model | AuxiliaryModel)]
        device = device or (known[0].device if known else self.environment.machine.main)
        is_model = isinstance(model, Model)
        beside = {
            each.footprint.id: each for each in auxiliaries if isinstance(each, Model) and _is_managed(each)
        }
        stage = StageFootprint(
            node.id,
            footprint.kind,
            footprint.title,
            device,
            footprint.ways,
            components=tuple(dict.fromkeys(each.id for each in known)),
            layers=layer_footprints(model, device) if is_model and model.footprint.managed else (),
            companions=tuple(
                Companion(layer_footprints(each, device), each.twin.prefix, name)
                for name, each in beside.items()
            ),
            loras=tuple(dict.fromkeys(lora.footprint.id for lora in model.loras)) if is_model else (),
            staged=node.class_type.startswith("Stagehand"),
            advice=footprint.advice,
            earlier_bytes=self._small_result_bytes,
            dtype=footprint.dtype,
            steps=steps and steps * footprint.windows,
            parallel_obstacle=footprint.parallel_obstacle,
            idle_layers=footprint.idle_layers,
        )
        self._used.update(stage.components)
        self._small_result_bytes = 0
        for index in reversed(range(len(self.steps))):
            like = self.steps[index]
            if not isinstance(like, StageFootprint) or (like.node_id, like.kind) != (node.id, stage.kind):
                break
            if like.components == stage.components:
                larger = max(like, stage, key=lambda each: next(iter(each.ways)).peak.padded_bytes)
                self.steps[index] = replace(
                    larger,
                    earlier_bytes=like.earlier_bytes,
                    steps=(like.steps or 0) + (steps or 0),
                    idle_layers=like.idle_layers & stage.idle_layers,
                )
                return
        self.steps.append(stage)

    def add_unknown_stage(
        self,
        node: Node,
        kind: str,
        model: Any,
        cause: str,
        auxiliaries: Sequence[Model | AuxiliaryModel] = (),
    ) -> None:
        for each in model.each() if isinstance(model, Model) else [model]:
            self.add_stage(node, PassFootprint(kind, node.name, [WorkingMemory()]), each, auxiliaries)
        when = "It is planned when it starts." if _is_managed(model) else "ComfyUI manages its memory."
        self.warn(node, "unknown_size", f"{node.name} cannot be sized before the run: {cause}. {when}")

    @contextmanager
    def weightless(self, node: Node) -> Iterator[None]:
        """Makes new tensors weightless. Those that outlive it count as results, which ComfyUI keeps."""
        mode = self._mode
        mode.operations_left, before = _MAX_OPERATIONS_PER_NODE, mode.live_bytes
        with mode.on():
            yield
        self._add_result(node, max(0, mode.live_bytes - before))

    def picture(self, node: Node, shape: Sequence[int]) -> torch.Tensor:
        self._add_result(node, float_bytes(shape))
        return self.counted_already(shape)

    def counted_already(self, shape: Sequence[int]) -> torch.Tensor:
        """A weightless tensor for the result of a stage, which has counted it."""
        with torch.inference_mode():
            return self._mode.uncounted(shape, torch.float32)

    def _add_result(self, node: Node, size_bytes: int) -> None:
        if size_bytes < _LARGE_RESULT_BYTES:
            self._small_result_bytes += size_bytes
            return
        working = WorkingMemory(Estimate.TRACED, result_bytes=size_bytes, host_bytes=size_bytes)
        self.add_stage(node, PassFootprint("data", node.name, [working]), None, device=CPU)

    def workload(self) -> Workload:
        """What has been read. A fault in a node that may not run is only a warning."""
        limit, needed, guessed = Limit(), self.needed, self.prompt.users_of(self.guessed)
        for node_id in self.limits.keys() & needed:
            limit = limit.and_also(self.limits[node_id])
        steps = (
            replace(step, certain=step.node_id in needed and step.node_id not in guessed)
            if isinstance(step, StageFootprint)
            else step
            for step in self.steps
        )
        at_holders = {fault: replace(fault, node_id=name) for fault, name in self._holders.items()}
        sure = dict.fromkeys(at_holders.get(fault, fault) for fault in self.faults if fault.node_id in needed)
        return Workload(
            # A stock loader reads its file whether or not a stage uses it.
            {name: each for name, each in self._components.items() if name in self._used or not each.managed},
            tuple(steps),
            limit,
            tuple(sure),
            (*self.warnings, *(fault for fault in self.faults if fault.node_id not in needed)),
            self._is_complete,
        )


def _is_managed(model: Any) -> bool:
    return isinstance(model, Model) and model.footprint.managed
