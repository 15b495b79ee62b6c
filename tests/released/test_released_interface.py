"""A program written against a release keeps working, and what users saved with it opens whole.

Each vN folder is one release, frozen by record.py. Later versions may add to it. When a test here fails,
mend the pack and leave the folder alone.
"""

import json

import nodes
import pytest

from plans import plan, stage
from released import observing
from released.comparing import answer_breaks, callable_breaks, each_kept, lost
from released.observing import RELEASES
from servers import held_queue
from testbed import models
from testbed.graphs import Graph

pytestmark = pytest.mark.cpu_only

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def each_saved(folder):
    found = [(release, path) for release in RELEASES for path in sorted((release / folder).glob("*.json"))]
    return pytest.mark.parametrize("release, path", found, ids=lambda path: path.stem)


def frozen(release, part):
    return json.loads((release / f"{part}.json").read_bytes())


def assert_unbroken(release, breakages):
    if lines := list(breakages):
        pytest.fail("\n  ".join([f"This breaks release {release.name}:", *lines]), pytrace=False)


@pytest.fixture(scope="module")
def object_info(studio):
    return studio.get("/object_info")


def test_no_release_or_saved_file_is_missing():
    assert {each.name for each in RELEASES} == {f"v{n + 1}" for n in range(len(RELEASES) or 1)}
    for release in RELEASES:
        for part, folder in (("examples", "workflows"), ("machines", "machines")):
            assert frozen(release, part).keys() == {path.name for path in (release / folder).glob("*.json")}


@each_release
def test_nodes_keep_their_inputs_and_outputs(release, object_info):
    today = observing.nodes(object_info)
    # A new node's bfloat16 changed the picture. Every request and saved workflow has values of its own.
    for each in today["StagehandVRAMConfig"]["inputs"] if release.name == "v1" else ():
        if each["name"].endswith("_dtype"):
            assert each["required"] and each["default"] == "auto"
            each["default"] = "bfloat16"
    assert_unbroken(release, each_kept("nodes", frozen(release, "nodes"), today, callable_breaks))


@each_release
def test_routes_and_commands_answer_with_the_same_keys_types_and_words(release, studio, tmp_path):
    # The release's example of a loader that conversion leaves alone has a rule now, so another stands in.
    requests, answers = (
        json.loads(json.dumps(frozen(release, name)).replace('"UnetLoaderGGUF"', '"SomePacksUnetLoader"'))
        for name in ("requests", "answers")
    )
    today = observing.answers(studio, requests, release, tmp_path)
    assert_unbroken(release, each_kept("answers", answers, today, answer_breaks))


@each_release
def test_commands_keep_their_arguments(release):
    today = observing.command_line()
    assert_unbroken(release, each_kept("commands", frozen(release, "commands"), today, callable_breaks))


@each_release
def test_the_entry_point_stays(release):
    released = frozen(release, "programs")["entry_points"]
    assert_unbroken(release, lost("project.scripts", released, observing.entry_points()))


@each_release
def test_the_demo_keeps_its_flags(release):
    gone = set(frozen(release, "programs")["demo_flags"]) - set(observing.demo_flags())
    assert_unbroken(release, (f"scripts/demo.py > {flag} is gone" for flag in sorted(gone)))


@each_saved("workflows")
def test_a_saved_workflow_keeps_each_value_validates_and_plans_whole(release, path, studio, object_info):
    prompt = observing.opened(path, object_info)
    today = observing.example(studio, prompt)
    assert_unbroken(release, lost(path.name, frozen(release, "examples")[path.name], today))
    with held_queue(studio):
        assert studio.post("/prompt", {"prompt": prompt})["node_errors"] == {}


@each_saved("machines")
def test_a_saved_machine_loads_whole_and_gives_a_plan(release, path, studio):
    today = observing.machine(studio, path, frozen(release, "requests")["run"])
    assert_unbroken(release, lost(path.name, frozen(release, "machines")[path.name], today))


@each_release
def test_the_library_keeps_its_signatures(release):
    released = frozen(release, "library")["signatures"]
    assert_unbroken(release, each_kept("library", released, observing.signatures(), callable_breaks))


@each_release
def test_a_policy_is_parsed_into_the_same_fields(release):
    today = observing.policy_fields(frozen(release, "requests")["policy"])
    assert_unbroken(release, lost("Policy.parse()", frozen(release, "library")["policy"], today))


@each_release
def test_a_device_map_keeps_its_attributes(release, tmp_path):
    released = frozen(release, "library")["device_map"]
    folder = observing.language_model(tmp_path, frozen(release, "requests")["language_model"])
    today = observing.device_map_attributes(folder, released)
    assert_unbroken(release, lost("plan_device_map()", released, today))


class Widen:
    """A node of another pack."""

    FUNCTION = "widen"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT", {})}}

    def widen(self, latent):
        return ({"samples": latent["samples"].repeat(1, 1, 1, 4)},)


class WeightlessWiden(Widen):
    STAGEHAND_WEIGHTLESS = True


def test_sizes_are_followed_through_another_packs_node_that_says_it_is_weightless(comfy, monkeypatch):
    def decode(width, through=None):
        graph = Graph()
        config = graph.add("StagehandModelConfig", file=models.SD15, part="vae")
        vae = graph.add("StagehandLoader", model_configs=config, clip_type="auto")[2]
        latent = graph.add("EmptyLatentImage", width=width, height=64, batch_size=1)
        if through:
            monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, through.__name__, through)
            latent = graph.add(through.__name__, latent=latent)
        found = stage(plan(graph, graph.add("StagehandVAEDecode", samples=latent, vae=vae)), "decode")
        return found["estimate"], found["parts_mb"]["cpu"]["working"]

    assert decode(64, WeightlessWiden) == decode(256) != decode(64), "STAGEHAND_WEIGHTLESS is not followed."
    assert decode(64, Widen)[0] == "unknown"
