"""A plan's figures as sentences: what does not fit and the way out, and why weights are where they are."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from ..config import Keyword
from ..devices.machine import CPU, Card, Machine
from ..errors import Finding
from ..units import compared_sizes, size_text
from .budget import Bound, caution_bytes, foreign_bytes
from .footprints import CardUse, TierDevices, Way, WorkingMemory
from .stage_plan import Cause, Shortfall, StagePlan

OVERRIDE = "To try all the same, choose Run anyway in the Stagehand panel, or give stagehand run --force."
MORE_COMMIT = "close other programs or enlarge the page file"


def where(device: torch.device, machine: Machine) -> str:
    return "in RAM" if device == CPU else f"on {machine.name_of(device)}"


def shortfall_finding(
    shortfall: Shortfall, title: str, advice: str, machine: Machine, node_id: str | None
) -> Finding:
    """Words a shortfall. `title` names the stage, and `advice` says how it gets by with less."""
    in_ram = shortfall.device == machine.ram
    needed, available = compared_sizes(shortfall.needed_bytes, shortfall.available_bytes)
    figures = (
        f"needs {'at least' if shortfall.certain else 'about'} {needed} "
        f"{where(shortfall.device, machine)}, where {available} can be had"
    )
    at_commit_limit = in_ram and machine.host.is_at_commit_limit
    more = {
        Bound.DEVICE: MORE_COMMIT if at_commit_limit else "free memory there",
        Bound.SIZE: f"use {'more RAM' if in_ram else 'a larger card'}",
        Bound.LIMIT: f"raise {'ram_gb' if shortfall.device == CPU else 'vram_gb'} in the VRAM Limit",
        Bound.POLICY: "raise cpu_memory_mb in the Policy",
    }[shortfall.bound]
    onload = f"onload_device to {'disk or auto' if in_ram else 'cpu, disk or auto'}"
    if shortfall.cause is Cause.ONLOAD:
        message = f"{shortfall.title or title} {figures}. Set {onload} in its VRAM Config, or {more}."
    elif shortfall.cause is Cause.LAYER:
        message = (
            f"{shortfall.title or title} {figures}, even one layer at a time. Choose another "
            f"computation_device in its VRAM Config, or {more}."
        )
    elif shortfall.cause is Cause.RESULT:
        message = f"{title} {figures}, to hold its result. Make fewer or smaller frames, or {more}."
    else:
        weights = f", set {onload} for {shortfall.title}" if shortfall.title else ""
        message = f"{title} {figures}. {advice or 'Choose a smaller size or batch'}{weights}, or {more}."
    code = ("host_ram" if in_ram else "vram") if shortfall.certain else "tight"
    return Finding(code, message, node_id)


def busy_finding(refusal: Finding) -> Finding:
    """For a stage that only what other programs hold would refuse."""
    cause = "Other programs hold the rest just now, so this is checked again when the stage starts."
    return Finding("busy", f"{refusal.message} {cause}", refusal.node_id)


def reserve_finding(
    title: str, left_bytes: int, reserve_bytes: int, card: Card, machine: Machine, node_id: str
) -> Finding:
    assert card.device is not None
    left, reserve = compared_sizes(left_bytes, reserve_bytes)
    message = f"{title} leaves {left} free {where(card.device, machine)}, where {reserve} should stay free."
    advice = " Close the other programs that use it." if foreign_bytes(card) else ""
    return Finding("reserve", message + advice, node_id)


def overfilled_finding(
    title: str, peak_bytes: int, budget_bytes: int, device: torch.device, machine: Machine, node_id: str
) -> Finding:
    peak, budget = compared_sizes(peak_bytes, budget_bytes)
    message = (
        f"{title} comes to about {peak} {where(device, machine)} with stock loaders' models and earlier "
        f"results, where {budget} can be had. Load the models with a Stagehand Loader, or free memory there."
    )
    return Finding("tight", message, node_id)


def foreign_findings(cards: Iterable[Card]) -> Iterator[Finding]:
    for card in filter(foreign_bytes, cards):
        message = (
            f"Other programs hold {size_text(foreign_bytes(card))} of {card.name}, so "
            f"{size_text(caution_bytes(card))} more than the reserve is left free. "
            "The run can crawl or fail if they take much more."
        )
        yield Finding("foreign_process", message)


def crawl_text(title: str, slowness: float, device: torch.device, machine: Machine) -> str:
    return (
        f"{title} is about {slowness:.0f} times slower than it should be, and {machine.name_of(device)} is "
        "full, so its driver is probably swapping to RAM. Close other programs that use the card, or raise "
        "reserve_mb in a Policy, and run again."
    )


def host_refusal_text(title: str) -> str:
    return (
        f"The system refused memory for {title}, even with weights left in their files. "
        f"Choose a smaller size, or {MORE_COMMIT}."
    )


def picture_text(frames: int, height: int, width: int) -> str:
    sizes = (width, height, frames) if frames > 1 else (width, height)
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes))


def way_finding(
    working: WorkingMemory, title: str, device: torch.device, machine: Machine, node_id: str | None
) -> Finding:
    size = picture_text(*working.piece_size) if working.piece_size else ""
    sliced = f"works in slices of {working.slice_tokens or 0:,} tokens"
    effect = {
        Way.SLICED: f"{sliced}, which can move the result's last bits",
        Way.SPILLED: f"{sliced} that wait in RAM, which can move the result's last bits",
        Way.SPLIT: "takes one item of the batch at a time, which can move the result's last bits",
        Way.BANDED: f"works in bands of {size}, which leave no seams but can move the result's last bits",
        Way.TILED: f"uses blended tiles of {size}, which change the picture",
    }[working.way]
    message = f"{title} does not fit {where(device, machine)} whole, so it {effect}."
    return Finding(working.way.value, message, node_id)


def obstacle_finding(obstacle: str, title: str, node_id: str | None) -> Finding:
    return Finding("unsliced", f"{title} cannot be sliced throughout, because {obstacle}.", node_id)


def card_use_finding(use: CardUse, obstacle: str, title: str, node_id: str | None) -> Finding:
    wanted = "be split over cards" if use is CardUse.SPLIT else "have its conditions on two cards"
    message = f"{title} cannot {wanted}, because {obstacle}. One card computes, and the others lend memory."
    return Finding("one_card", message, node_id)


def cards_reason(use: CardUse, cards: Sequence[torch.device], plan: StagePlan, machine: Machine) -> str:
    names = " and ".join(map(machine.name_of, cards))
    work = (
        f"Its blocks are shared between {names}" if use is CardUse.SPLIT else f"{names} take a condition each"
    )
    return f"{work}, with {holdings(plan, machine)}."


def holdings(plan: StagePlan, machine: Machine) -> str:
    held = [f"{size_text(size)} {where(device, machine)}" for device, size in plan.weight_bytes.items()]
    return ", ".join(
        [*held, f"{size_text(plan.disk_bytes)} read from disk as needed"] if plan.disk_bytes else held
    )


def reason(
    plan: StagePlan, tiers: TierDevices, compute: torch.device, machine: Machine, is_lead: bool
) -> str:
    """Says why a managed component is where it is during its stage, and where it goes afterwards."""
    on_compute = where(compute, machine)
    working = size_text(plan.working_bytes.get(compute, 0) + plan.allowance_bytes.get(compute, 0))
    is_named = Keyword.AUTO not in (tiers.onload, tiers.preparing)
    if tiers.is_on_another_card(compute):
        why = "as far as the card that its VRAM Config names has room"
    elif is_named and tiers.preparing in (Keyword.DISK, tiers.onload):
        why = "as its VRAM Config says"
    elif not is_lead:
        why = "which is its share of the room beside the diffusion model"
    elif not plan.streamed_bytes:
        why = f"because all that the stage needs of it fits {on_compute} beside {working} of working memory"
    elif tiers.preparing not in (Keyword.AUTO, compute):
        why = "as far as the devices that it may use have room"
    else:
        why = f"because no more fits {on_compute} beside {working} of working memory"
        if plan.disk_bytes and tiers.onload is Keyword.AUTO and compute != machine.ram:
            why += ", and RAM is full too"
    if isinstance(tiers.offload, torch.device):
        rest = f"It rests {where(tiers.offload, machine)}, as its VRAM Config says."
    elif tiers.offload is Keyword.DISK:
        rest = "Its memory is returned afterwards, as its VRAM Config says."
    else:
        rest = "It stays until a stage needs the room, so that the next run need not read it."
    return f"It computes on {machine.name_of(compute)} with {holdings(plan, machine)}, {why}. {rest}"
