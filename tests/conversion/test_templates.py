"""ComfyUI's official workflows and Stagehand's examples, on a real server."""

import json
import random
import re
import shutil
from collections import Counter
from urllib.parse import quote

import comfyui_version
import pytest
from comfy_cli.workflow_to_api import convert_ui_to_api

from comfyui_stagehand.placement.conversion.layout import Box, box_of
from converted import unnumbered
from example_files import EXAMPLES, write_stand_ins
from plans import codes
from servers import held_queue
from testbed.comfyui import ROOT
from testbed.full_size import machine_with
from testbed.templates import STOCK_LOADER, graphs_of, local_templates, nodes_of

pytestmark = pytest.mark.cpu_only

# By ComfyUI's version, as docs/conversion.md gives them.
FREE_OF_STOCK = {"0.3.75": 219, "0.33.0": 240}


@pytest.fixture(scope="module")
def to_api(studio):
    described = studio.get("/object_info")

    def convert(workflow):
        random.seed(0)  # for {this|that} in prompts
        return convert_ui_to_api(workflow, described)

    return convert


@pytest.fixture(scope="module")
def conversions(studio):
    templates = local_templates().items()
    return {name: studio.post("/stagehand/convert", {"workflow": each}) for name, each in templates}


def test_every_template_converts_alike_in_both_formats_and_is_analyzed(studio, to_api, conversions):
    free_of_stock, found, logged = 0, Counter(), len(studio.log)
    for name, workflow in local_templates().items():
        stock = to_api(workflow)
        answer = studio.post("/stagehand/convert", {"prompt": stock})
        prompt, skipped = answer["prompt"], answer["skipped"]
        left = {key for key, node in prompt.items() if STOCK_LOADER.fullmatch(node["class_type"])}
        assert left <= {each["node_id"] for each in skipped}, name
        drawn = conversions[name]["workflow"]
        # The editor's format also shows which settings a subgraph offers, and so may leave more.
        if {each["node_id"] for each in conversions[name]["skipped"]} & stock.keys() <= {
            e["node_id"] for e in skipped
        }:
            assert unnumbered(to_api(drawn), stock.keys()) == unnumbered(prompt, stock.keys()), name
            found["compared"] += 1
        stays = {node["type"] for node in nodes_of(drawn) if STOCK_LOADER.fullmatch(node["type"])}
        free_of_stock += not (left or stays)
        if (left or stays) and comfyui_version.__version__ == "0.33.0":
            assert f"`{name}`" in (ROOT / "docs" / "conversion.md").read_text("utf-8")
        plan = studio.post("/stagehand/analyze", {"prompt": prompt})["placement_plan"]
        dropped = [each for each in plan["warnings"] if "ComfyUI leaves out" in each["message"]]
        found.update(set(codes([*plan["blockers"], *dropped])))
    print(f"{free_of_stock} of {len(conversions)} have no stock loader left.", found)
    if documented := FREE_OF_STOCK.get(comfyui_version.__version__):
        assert free_of_stock == documented
    assert free_of_stock >= min(FREE_OF_STOCK.values())
    assert len(conversions) == 248 and found["compared"] >= 240
    assert found["missing_file"] >= 211 and "Traceback" not in studio.log[logged:]


def test_every_template_that_is_converted_back_gives_its_original_prompt(studio, to_api, conversions):
    def back(key, graph):
        answer = studio.post("/stagehand/convert", {key: graph, "to": "stock"})
        assert (answer["skipped"], answer["notes"]) == ([], []), name
        return answer[key]

    for name, workflow in local_templates().items():
        stock = to_api(workflow)
        assert back("prompt", studio.post("/stagehand/convert", {"prompt": stock})["prompt"]) == stock, name
        drawn = back("workflow", conversions[name]["workflow"])
        assert untitled(to_api(drawn)) == untitled(stock), name
        assert downloads(drawn) == downloads(workflow), name
        for old, new in zip(graphs_of(workflow), graphs_of(drawn), strict=True):
            assert link_ids(new) == link_ids(old), name
            places = [
                {node["id"]: (node["type"], node["pos"]) for node in each["nodes"]} for each in (old, new)
            ]
            assert places[0] == places[1], name


def untitled(prompt):
    """An untitled node that a file name refers to keeps the title that conversion gave it."""
    return {key: (node["class_type"], node["inputs"]) for key, node in prompt.items()}


def test_conversion_keeps_each_templates_layout_links_and_downloads(conversions):
    for name, workflow in local_templates().items():
        result = conversions[name]["workflow"]
        assert downloads(result) == downloads(workflow), name
        for old, new in zip(graphs_of(workflow), graphs_of(result), strict=True):
            titles = [each._replace(bottom=each.top + 30) for each in frames_of(new)]
            for node in new["nodes"][: len(old["nodes"])]:
                assert groups_of(node, new) == groups_of(node, old), name
            assert link_ids(old) <= link_ids(new), name
            looks = [
                [[node.get(key) for key in ("pos", "title", "mode")] for node in each["nodes"]]
                for each in (old, new)
            ]
            assert looks[1][: len(looks[0])] == looks[0], name
            for added in new["nodes"][len(old["nodes"]) :]:
                others = (box_of(each) for each in new["nodes"] if each is not added)
                assert not any(box_of(added).touches(each, gap=0) for each in (*others, *titles)), name


def frames_of(graph):
    return [
        Box(x, y, x + w, y + h) for x, y, w, h in (each["bounding"] for each in graph.get("groups") or ())
    ]


def groups_of(node, graph):
    return [index for index, frame in enumerate(frames_of(graph)) if frame.holds_centre_of(box_of(node))]


def test_added_nodes_go_into_their_loaders_group(conversions):
    result = conversions["flux_schnell_full_text_to_image"]["workflow"]
    loading = [node for node in result["nodes"] if re.search("Stagehand.*(Loader|Config)", node["type"])]
    assert [groups_of(node, result) for node in loading] == [[0]] * 8


def link_ids(graph):
    return {link["id"] if isinstance(link, dict) else link[0] for link in graph["links"]}


def downloads(workflow):
    return {model["url"] for node in nodes_of(workflow) for model in node["properties"].get("models") or ()}


def test_the_examples_are_in_the_template_browser(studio):
    listed = studio.get("/workflow_templates")["comfyui-stagehand"]
    assert sorted(listed) == sorted(EXAMPLES) and len(listed) == 8
    for name, workflow in EXAMPLES.items():
        address = f"/api/workflow_templates/comfyui-stagehand/{quote(name)}"
        assert studio.get(f"{address}.json") == workflow and studio.get(f"{address}.jpg")[:2] == b"\xff\xd8"


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_converts_back_alike_in_both_formats(studio, to_api, name):
    workflow = EXAMPLES[name]
    drawn = studio.post("/stagehand/convert", {"workflow": workflow, "to": "stock"})
    prompt = studio.post("/stagehand/convert", {"prompt": to_api(workflow), "to": "stock"})["prompt"]
    assert drawn["skipped"] == [] and "Stagehand" not in str([each["class_type"] for each in prompt.values()])
    if "GGUF" not in name:  # whose loader is another pack's
        kept = prompt.keys() & to_api(workflow).keys()
        assert unnumbered(to_api(drawn["workflow"]), kept) == unnumbered(prompt, kept)
        with held_queue(studio):
            assert studio.post("/prompt", {"prompt": prompt})["node_errors"] == {}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_validates_and_says_where_its_models_are(studio, to_api, name):
    workflow = EXAMPLES[name]
    assert not re.search("GPU-|[0-9a-f]{8}-[0-9a-f]{4}", json.dumps(workflow))
    for node in (each for each in workflow["nodes"] if each["type"] == "StagehandModelConfig"):
        (model,) = node["properties"]["models"]
        assert model["name"] == node["widgets_values"][0] and model["url"].endswith(f"/{model['name']}")
        assert (studio.base_dir / "models" / model["directory"] / model["name"]).is_file()
    prompt = to_api(workflow)
    plan = studio.post("/stagehand/analyze", {"prompt": prompt})["placement_plan"]
    assert plan["blockers"] == [] and plan["summary"]["staged"]
    assert {stage["estimate"] for stage in plan["stages"]} == {"traced"}
    with held_queue(studio):
        assert studio.post("/prompt", {"prompt": prompt})["node_errors"] == {}


@pytest.fixture(scope="module")
def full_size_files(studio, tmp_path_factory):
    """Beside the small ones, in a subfolder of that name."""
    write_stand_ins(written := tmp_path_factory.mktemp("full"), None, is_full_size=True)
    homes = [each.rename(studio.base_dir / "models" / each.name / "full") for each in written.iterdir()]
    yield
    for each in homes:
        shutil.rmtree(each)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_fits_the_machine_that_its_note_names(studio, to_api, full_size_files, name):
    (note,) = (
        each["widgets_values"][0] for each in EXAMPLES[name]["nodes"] if each["type"] == "MarkdownNote"
    )
    cards_gb, ram_gb = re.findall(r"(\d+) GB card", note), re.search(r"card with (\d+) GiB of RAM", note)[1]
    assert cards_gb and set(re.findall(r"(\d+) GB", name)) <= set(cards_gb)
    prompt = to_api(EXAMPLES[name])
    for node in (each for each in prompt.values() if each["class_type"] == "StagehandModelConfig"):
        node["inputs"]["file"] = f"full/{node['inputs']['file']}"
    request = {
        "prompt": prompt,
        "machine": machine_with(list(map(int, cards_gb)), int(ram_gb)),
        "advice": False,
    }
    plan = studio.post("/stagehand/analyze", request)["placement_plan"]
    assert plan["verdict"] == "fits", [*plan["blockers"], *plan["warnings"]]
    assert max(each["weights_mb"] for each in plan["components"]) > 1500
