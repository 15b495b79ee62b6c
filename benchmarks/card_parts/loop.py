"""The everyday loop beside stock, for a small SD 1.5 and for the whole UNet at the size that users make."""

from pathlib import Path

from testbed import comfyui, everyday
from testbed.results import Result

# Whether the UNet is whole, the picture's side, the sampler's steps, and the rounds.
CASES = {"a small SD 1.5": (False, 64, 2, 5), "SD 1.5": (True, 512, 20, 3)}
REHEARSED = {"a small SD 1.5": (False, 64, 2, 1), "the same, larger": (False, 96, 2, 1)}


def run(result: Result, scratch: Path) -> None:
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    device, cases = ("virtual", REHEARSED) if result.virtual_cards else ("cuda", CASES)
    loops = {title: everyday.prepare(scratch, *sizes) for title, sizes in cases.items()}
    with everyday.serving(scratch, device) as servers:
        for title, loop in loops.items():
            record(result, title, everyday.race(servers, loop))


def record(result: Result, title: str, found: dict[str, everyday.Times]) -> None:
    for step, times in found.items():
        result.add(f"{title}, {step}: {times}", case=title, step=step, **vars(times))
        if step != everyday.FIRST:
            result.judge(f"{title}, {step}: {everyday.TARGET}", times.is_on_target, timed=True)
    result.judge(f"{title}: every picture is stock's", all(each.same_pictures for each in found.values()))
