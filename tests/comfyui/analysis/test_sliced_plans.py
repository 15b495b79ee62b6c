"""Plans for Wan 14B in bfloat16 with 81 frames, on cards that cannot hold a whole step."""

from dataclasses import replace

import pytest

from comfyui_stagehand.placement.comfyui.analysis.analyzer import analyze
from comfyui_stagehand.placement.devices import machine_json
from comfyui_stagehand.placement.planning.cost import pass_time
from comfyui_stagehand.placement.planning.footprints import Way
from comfyui_stagehand.placement.planning.streaming import TYPICAL_RATES
from plans import codes, described, plan, stage
from testbed import full_size

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def wan(comfy):
    files = full_size.write_wan(comfy.base_dir / "models")

    def graph(width, height, slicing=None):
        built = full_size.graph(files, width, height, 81, holding=None)
        for node in built.prompt.values():
            if slicing and node["class_type"] == "StagehandSampler":
                node["inputs"]["slicing"] = slicing
        return built

    return graph


def card_of(size_gb):
    """With 600 MiB taken, in a machine with 32 GiB of RAM."""
    machine = described("laptop-6gb")
    machine["gpus"][0] |= {"total_mb": size_gb * 1024, "free_mb": size_gb * 1024 - 600}
    return machine


def sampling(graph, size_gb):
    found = analyze(graph.prompt, machine_json.from_json(card_of(size_gb))).plan
    return next(each for each in found.stages if each.footprint.kind == "sample")


@pytest.mark.parametrize(("width", "height", "size_gb"), [(832, 480, 4), (1280, 720, 6), (1920, 1080, 8)])
def test_it_fits_with_its_decode(wan, width, height, size_gb):
    found = plan(wan(width, height), machine=card_of(size_gb))
    sample = stage(found, "sample")
    assert found["valid"] and set(codes(found["warnings"])) <= {"sliced", "spilled", "banded"}
    assert sample["way"] in ("sliced", "spilled") and stage(found, "decode")["way"] != "tiled"
    assert f"slices of {sample['slice_tokens']:,} tokens" in found["warnings"][0]["message"]


def test_sliced_takes_at_most_40_percent_and_spilled_25(wan):
    ways = list(sampling(wan(1280, 720), 6).footprint.ways)
    least = {way.way: way.peak.tensor_bytes for way in ways}
    assert least[Way.SLICED] <= 0.4 * least[Way.SPLIT] and least[Way.SPILLED] <= 0.25 * least[Way.SPLIT]


def test_slices_never_shrink_as_the_card_grows_and_cost_little_time(wan):
    graph, tokens, ways = wan(1280, 720), [], []
    rates = [TYPICAL_RATES, replace(TYPICAL_RATES, bus=12e9)]
    whole_s = [pass_time(sampling(graph, 12).traffic, each).seconds for each in rates]
    for size_gb in (3.25, 4, 4.5, 5, 5.5, 6, 7, 8, 9, 12):
        found = sampling(graph, size_gb)
        (usage,) = (each for device, each in found.usage.items() if device.type == "cuda")
        assert usage.peak_bytes <= usage.budget_bytes
        tokens.append(found.working.slice_tokens or 75_600)
        ways.append(found.working.way)
        ratios = [pass_time(found.traffic, each).seconds / s for each, s in zip(rates, whole_s, strict=True)]
        assert max(ratios) <= (1.2 if found.working.way is Way.SPILLED else 1.1)
    assert tokens == sorted(tokens) and list(dict.fromkeys(ways)) == [Way.SPILLED, Way.SLICED, Way.SPLIT]


def test_never_is_refused_before_sampling_with_the_way_out(wan):
    found = plan(wan(1920, 1080, "never"), machine=card_of(8))
    (blocker,) = found["blockers"]
    assert blocker["code"] == "vram" and "Set slicing to auto on its sampler" in blocker["message"]


def test_always_slices_what_would_fit_and_does_not_warn_of_it(wan):
    found = plan(wan(832, 480, "always"), machine=described("one-24gb"))
    assert stage(found, "sample")["way"] == "sliced" and "sliced" not in codes(found["warnings"])
