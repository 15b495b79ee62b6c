"""`stagehand device-map`. Torch is imported late, so that help comes at once."""

from __future__ import annotations

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..placement.errors import StagehandError
from ..placement.policy import DEFAULT_RESERVE_MB, Mode, Policy
from ..placement.units import size_text

if TYPE_CHECKING:
    from ..placement.devices.machine import Machine
    from ..placement.language.device_map import DeviceMap


def add_to(commands: Any) -> None:
    purpose = "the device_map, max_memory and visible cards for a Transformers model"
    parser = commands.add_parser(
        "device-map", help=purpose, description=f"Gives {purpose}. Reads no weights."
    )
    add = parser.add_argument
    add("folder", type=Path, help="a downloaded model, with its config.json")
    add("--machine", type=Path, metavar="FILE", help="plan for this machine file, not for this machine")
    add("--json", action="store_true", help="print JSON")
    add = parser.add_argument_group("policy", "as on the Policy node").add_argument
    add("--mode", default=Mode.AUTO.value, type=str.lower, choices=[mode.value for mode in Mode])
    add("--primary-device", default="main", metavar="DEVICE", help="main, cpu or the start of a UUID")
    add("--eligible-devices", default="", metavar="UUID,UUID", help="default: every visible card")
    add("--reserve-mb", type=int, default=DEFAULT_RESERVE_MB, metavar="MIB", help="left free on each card")
    add("--require-all", action="store_true", help="use every eligible card")
    add("--allow-cpu", action="store_true", help="let what the cards cannot hold stay in RAM")
    add("--cpu-memory-mb", type=int, default=0, metavar="MIB", help="the RAM that --allow-cpu may take")
    add("--override", action="append", default=[], metavar="MODULE=DEVICE", help="may be repeated")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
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
    found = plan_device_map(options.folder, policy, options.machine and _read_machine(options.machine))
    print(json.dumps(found.to_json(), indent=2) if options.json else _readable(found))
    return 0 if found.valid else 1


def _read_machine(path: Path) -> Machine:
    from ..placement.devices import machine_json

    try:
        # As bytes, so that the UTF-16 and byte order marks of Windows shells are understood.
        return machine_json.from_json(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise StagehandError(
            f"{path} cannot be read as JSON ({error}). Give a file saved from GET /stagehand/devices."
        ) from None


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
