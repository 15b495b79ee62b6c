"""The everyday loop beside stock, for a small SD 1.5 and for the whole UNet at the size that users make."""

from pathlib import Path
from tempfile import TemporaryDirectory

from testbed import comfyui, everyday
from testbed.results import Result

# Whether the UNet is whole, the picture's side, the sampler's steps, and the rounds.
CASES = {"a small SD 1.5": (False, 64, 2, 7), "SD 1.5": (True, 512, 20, 3)}
REHEARSED = {"a small SD 1.5": (False, 64, 2, 1)}


def run(result: Result, scratch: Path) -> None:
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    device = "virtual" if result.virtual_cards else "cuda"
    for title, sizes in (REHEARSED if result.virtual_cards else CASES).items():
        with TemporaryDirectory(dir=scratch) as folder:
            found = everyday.race(Path(folder), everyday.prepare(Path(folder), *sizes), device)
        for step, times in found.items():
            result.add(f"{title}, {step}: {times}", case=title, step=step, **vars(times))
            if step != everyday.FIRST:
                result.judge(f"{title}, {step}: {everyday.TARGET}", times.is_on_target, timed=True)
        result.judge(f"{title}: every picture is stock's", all(each.same_pictures for each in found.values()))
