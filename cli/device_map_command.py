"""`stagehand device-map`. Torch is imported late, so that help comes at once."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..placement.policy import DEFAULT_RESERVE_MB, Mode, Policy
from ..placement.units import size_text
from . import options as shared
from .client import connect
from .inputs import read_machine
from .output import say, say_json

if TYPE_CHECKING:
    from ..placement.devices.machine import Machine
    from ..placement.language.device_map import DeviceMap


def add_to(commands: Any) -> None:
    purpose = "give the device_map, max_memory and visible cards for a Transformers model"
    parser = shared.add_command(commands, "device-map", purpose, run)
    parser.add_argument("folder", type=Path, help="a downloaded model, with its config.json")
    parser.add_argument("--server", metavar="URL", help="plan for this ComfyUI's machine, not for this one")
    shared.add_machine(parser)
    shared.add_json(parser)
    add = parser.add_argument_group("policy", "as on the Policy node").add_argument
    add("--mode", default=Mode.AUTO.value, type=str.lower, choices=[mode.value for mode in Mode])
    add("--primary-device", default="main", metavar="DEVICE", help="main, cpu or the start of a UUID")
    add("--eligible-devices", default="", metavar="UUID,UUID", help="default: every visible card")
    add("--reserve-mb", type=int, default=DEFAULT_RESERVE_MB, metavar="MIB", help="left free on each card")
    add("--require-all", action="store_true", help="use every eligible card")
    add("--allow-cpu", action="store_true", help="let what the cards cannot hold stay in RAM")
    add("--cpu-memory-mb", type=int, default=0, metavar="MIB", help="the RAM that --allow-cpu may take")
    add("--override", action="append", default=[], metavar="MODULE=DEVICE", help="may be repeated")


async def run(options: argparse.Namespace) -> int:
    from ..placement.language.device_map import plan_device_map

    # It would warn of each card that is only described.
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    policy = Policy.parse(
        options.mode,
        options.primary_device,
        options.eligible_devices,
        options.reserve_mb,
        options.require_all,
        options.allow_cpu,
        options.cpu_memory_mb,
        "\n".join(options.override),
    )
    found = plan_device_map(options.folder, policy, await _machine(options))
    if options.json:
        say_json(found.to_json())
    else:
        say(_readable(found))
    return 0 if found.valid else 1


async def _machine(options: argparse.Namespace) -> Machine | None:
    from ..placement.devices import machine_json

    if options.machine:
        return machine_json.from_json(read_machine(options.machine))
    if not options.server:
        return None
    async with connect(options.server) as client:
        return machine_json.from_json(await client.ask("/stagehand/devices"))


def _readable(found: DeviceMap) -> str:
    lines = [found.status]
    lines += [f"blocker ({each.code}): {each.message}" for each in found.blockers]
    lines += [f"warning ({each.code}): {each.message}" for each in found.warnings]
    if found.valid:
        names = dict(enumerate(found.visible_devices))
        for slot, size in found.weight_bytes.items():
            name = f"{slot} ({names[slot]})" if isinstance(slot, int) else slot
            lines.append(f"  {name}: {size_text(size)} of {size_text(found.max_memory[slot])}")
        lines += [
            "",
            f"CUDA_VISIBLE_DEVICES={','.join(found.visible_devices)}",
            f"dtype={found.dtype!r}",
            f"max_memory={found.max_memory!r}",
            f"device_map={found.device_map!r}",
        ]
    return "\n".join(lines)
