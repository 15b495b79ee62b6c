"""The panel, the banner and the measurements are always those of the workflow on screen."""

import json
import random
import re

import pytest

from editor import expect
from example_files import SD15, example
from jobs import STOCK, Job, vram
from testbed import models

pytestmark = pytest.mark.cpu_only

EDITS = 50
STATUS = {"fits": "Fits", "tight": "Just fits", "unlikely": "Unlikely to fit", "blocked": "Cannot run"}
ON_THE_PANEL = """(panel) => ({
    status: panel.querySelector('[role=status]').textContent.split(',')[0],
    blockers: [...panel.querySelectorAll('.stagehand-blocker')].map((each) => each.lastChild.data),
    peaks: Object.fromEntries([...panel.querySelectorAll('.stagehand-chart')].map((chart) => [
        chart.dataset.device,
        [...chart.querySelectorAll('.stagehand-stage')].map((row) => [row.title, row.children[1].textContent])
    ])),
    hasBanner: !!document.querySelector('.stagehand-banner')
})"""


def size_text(mb):
    """JavaScript rounds halves up."""
    return f"{int(mb / 102.4 + 0.5) / 10:.1f} GiB" if mb >= 1024 else f"{int(mb + 0.5)} MiB"


def freshly_analyzed(editor, studio):
    prompt = editor.js("async () => (await app.graphToPrompt()).output")
    plan = studio.post("/stagehand/analyze", {"prompt": prompt, "advice": False})["placement_plan"]
    stages = plan["stages"] if plan["components"] else []
    return {
        "status": STATUS[plan["verdict"]] if stages or plan["blockers"] else "Nothing to plan",
        "blockers": [each["message"] for each in plan["blockers"]],
        "peaks": {
            device: [[each["title"], size_text(each["peak_mb"].get(device, 0))] for each in stages]
            for device in {device for each in stages for device in each["parts_mb"]}
        },
        "hasBanner": bool(plan["blockers"]) and any("Stagehand" in n["class_type"] for n in prompt.values()),
    }


def saved(folder, name, content):
    (path := folder / f"{name}.json").write_text(json.dumps(content), "utf-8")
    return path


def small_example(**changes):
    return example("SD 1.5", EmptyLatentImage={0: 32, 1: 32}, StagehandSampler={1: "fixed", 2: 2}, **changes)


class User:
    """Makes one edit of each kind in turn, in a seeded order."""

    def __init__(self, editor, tabs):
        self.editor, self.tabs, self.chance = editor, tabs, random.Random(0)
        self.keys = editor.press

    def edits(self):
        often = (self.size_on_the_node, self.size_in_properties, self.other_tab, self.undo_a_size)
        sometimes = (self.paste, self.mute, self.dtype, self.other_nodes, self.convert, self.rename)
        edits = [*often * 7, *sometimes * 3, self.subgraph, self.subgraph, self.reload, self.delete]
        self.chance.shuffle(edits)
        return edits

    def root_node(self, pattern):
        prompt = self.editor.prompt()
        return next(
            key for key, node in prompt.items() if re.search(pattern, node["class_type"]) and ":" not in key
        )

    def new_size(self):
        latent, name = self.root_node("^Empty"), self.chance.choice(("width", "height"))
        return (
            latent,
            name,
            self.chance.choice(sorted({128, 256, 384, 512} - {self.editor.value(latent, name)})),
        )

    def size_on_the_node(self, typing=None):
        latent, name, size = self.new_size()
        (typing or self.editor.type_number)(latent, name, size)
        self.editor.eventually(lambda: self.editor.value(latent, name), size)

    def size_in_properties(self):
        self.size_on_the_node(self.editor.type_in_properties)

    def undo_a_size(self):
        self.editor.click_canvas()
        before = self.editor.prompt()
        self.size_on_the_node()
        self.editor.click_canvas()
        self.keys("Control+z")
        self.editor.wait_for_prompt(before)

    def other_tab(self):
        self.tabs.reverse()
        self.editor.switch_to(self.tabs[0])

    def changing(self, *keys, node):
        before = self.editor.prompt()
        self.editor.click_canvas()
        self.editor.click_title(self.root_node(node))
        for each in keys:
            self.keys(each)
        self.editor.eventually(lambda: self.editor.prompt() != before, True)

    def paste(self):
        self.editor.click_canvas()
        self.editor.click_title(self.root_node("SaveImage"))
        self.keys("Control+c")
        count = len(self.editor.prompt())
        self.editor.click_farther_down()
        self.keys("Control+Shift+v")
        self.editor.eventually(lambda: len(self.editor.prompt()), count + 1)

    def mute(self):
        self.paste()
        self.changing("Control+m", node="SaveImage")

    def delete(self):
        self.paste()
        self.changing("Delete", node="SaveImage")

    def subgraph(self):
        self.changing("Control+Shift+e", node="Sampler|Decode")

    def dtype(self):
        """Blocks the run, or mends it."""
        configs = [key for key, node in self.editor.prompt().items() if "VRAMConfig" in node["class_type"]]
        if not configs:
            self.size_on_the_node()
            return
        is_blocked = self.editor.value(configs[0], "computation_dtype") != "auto"
        self.editor.set(configs[0], computation_dtype="auto" if is_blocked else "float8_e5m2")

    def rename(self):
        self.editor.on_node(
            self.root_node("TextEncode"),
            "(node, title) => { node.title = title }",
            f"Text {self.chance.random()}",
        )

    def other_nodes(self):
        self.editor.use_vue_nodes(not self.editor.has_vue_nodes)

    def convert(self):
        before = self.editor.prompt()
        is_staged = any(node["class_type"] == "StagehandLoader" for node in before.values())
        self.editor.pick_from_edit_menu("Convert back to stock" if is_staged else "Convert to Stagehand")
        self.editor.eventually(lambda: self.editor.prompt() != before, True)
        self.editor.dismiss()

    def reload(self):
        """Unsaved, only the open tab would outlast it in an older editor."""
        self.editor.save(self.tabs[0])
        self.other_tab()
        self.editor.save(self.tabs[0])
        self.editor.reload()
        self.editor.wait_for_tab(self.tabs[0])
        self.editor.show_panel()


def test_after_each_of_50_mixed_edits_in_two_tabs_the_panel_is_a_fresh_analysis(editor, studio, tmp_path):
    graph, _, picture = Job("sd15", STOCK).picture()
    graph.add("SaveImage", images=picture, filename_prefix="stock")
    editor.open_file(saved(tmp_path, "staged", small_example()))
    editor.show_panel()
    expect(editor.status).to_contain_text("Fits")
    editor.open_file(saved(tmp_path, "api", graph.prompt))
    user, seen = User(editor, ["api", "staged"]), set()
    edits = user.edits()
    assert len(edits) == EDITS
    for edit in (int, *edits):
        print(edit.__name__)
        edit()
        expected = freshly_analyzed(editor, studio)
        editor.eventually(lambda: editor.panel.evaluate(ON_THE_PANEL), expected)
        seen.add(json.dumps(expected, sort_keys=True))
    assert len(seen) >= 15


def test_a_run_shows_its_progress_and_its_measurements_stay_with_its_workflow(editor, studio, tmp_path):
    measured, running = (
        editor.panel.locator(".stagehand-measured"),
        editor.panel.locator(".stagehand-running"),
    )
    editor.open_file(saved(tmp_path, "other", small_example()))
    long = example("SD 1.5", EmptyLatentImage={0: 64, 1: 64}, StagehandSampler={2: 10000})
    editor.open_file(saved(tmp_path, "ran", long))
    editor.show_panel()
    expect(editor.status).to_contain_text("Fits")
    assert editor.run().status == 200
    try:
        expect(running).to_contain_text(re.compile(r"Running: Sample, step \d+ of 10000, about .* left"))
        expect(running).to_contain_text(re.compile(r"Virtual GPU 0: [1-9]\d* MiB of \d+ MiB planned"))
        editor.switch_to("other")
    finally:
        studio.post("/interrupt")
    editor.eventually(lambda: studio.get("/queue")["queue_running"], [])
    expect(editor.status).to_contain_text("Fits")
    expect(measured).to_have_count(0)
    expect(running).to_be_empty()
    editor.switch_to("ran")
    expect(measured.first).to_be_attached()
    editor.save("ran")

    def with_a_crawl(route):
        report = route.fetch().json()
        report["stages"][0]["crawl"] = "The driver is swapping."
        route.fulfill(json=report)

    editor.page.route("**/stagehand/runs/*", with_a_crawl)
    editor.reload()
    editor.show_panel()
    expect(measured.first).to_be_attached()
    expect(editor.panel.locator(".stagehand-stages .stagehand-warning")).to_contain_text("is swapping")


def limited(editor, name):
    job = Job("wan", vram("cpu cpu cpu cuda"), models.WAN_MEDIUM, {"vram_gb": 0.01})
    job.graph.add("TestbedDigest", value=job.sample())
    editor.js("async ([prompt, name]) => { await app.loadApiJson(prompt, name) }", [job.graph.prompt, name])
    editor.show_panel(False)
    expect(editor.banner).to_contain_text("This run will be refused")


def test_a_refusal_names_a_value_that_works_and_leads_to_its_node(editor):
    limited(editor, "too small")
    expect(editor.banner).to_contain_text(re.compile(r"Raise vram_gb to 0\.\d+ in VRAM Limit"))
    editor.banner.get_by_text("Go to node").click()
    assert editor.selected() == ["StagehandVRAMLimit"]

    editor.banner.get_by_label("Close").click()
    expect(editor.banner).to_have_count(0)
    assert list(editor.run().json()["node_errors"]) == [editor.id_of("StagehandSampler")]
    expect(editor.banner).to_contain_text("needs at least")


@pytest.mark.parametrize("vue_nodes", [False, True], ids=["canvas", "nodes 2.0"])
def test_the_banner_and_the_badge_come_and_go_with_their_cause(editor, vue_nodes):
    limited(editor, f"badge {vue_nodes}")
    editor.use_vue_nodes(vue_nodes)
    limit, sampler = map(editor.id_of, ("StagehandVRAMLimit", "StagehandSampler"))

    def has_badge():
        if vue_nodes:
            node = editor.vue_node(sampler)
            return "cannot run" in node.evaluate(
                "(node) => getComputedStyle(node, '::after').content + node.innerText"
            )
        return editor.on_node(sampler, "(node) => node.badges.some((each) => each().text == 'cannot run')")

    editor.eventually(has_badge, True)
    editor.banner.get_by_label("Close").click()
    editor.type_number(limit, "vram_gb", 2)
    editor.eventually(has_badge, False)
    editor.set(limit, vram_gb=0.01)
    expect(editor.banner).to_contain_text("This run will be refused")
    assert has_badge()


def test_an_unconnected_preview_refuses_nothing(editor):
    editor.open(small_example())
    editor.js("() => { app.graph.add(LiteGraph.createNode('PreviewImage')) }")
    editor.show_panel()
    expect(editor.panel).to_contain_text("ComfyUI leaves out the outputs that need it")
    expect(editor.status).to_contain_text("Fits")
    expect(editor.banner).to_have_count(0)


def test_an_absent_card_is_refused_by_its_saved_name_at_the_node_that_names_it(editor):
    uuid = "GPU-0123abcd-0000-4000-8000-00000000beef"
    workflow = example("Two GPUs", StagehandPolicy={2: uuid})
    next(n for n in workflow["nodes"] if n["type"] == "StagehandPolicy")["properties"]["card_names"] = {
        uuid: "RTX 3090"
    }
    editor.open(workflow)
    editor.show_panel()
    editor.panel.get_by_label("RTX 3090").select_option(label="The main device")
    editor.panel.get_by_role("button", name="Remap").click()
    editor.centre(editor.id_of("StagehandPolicy"))
    boxes = editor.page.locator(".stagehand-eligible label")
    expect(boxes).to_have_text(["Virtual GPU 0", "Virtual GPU 1"])
    expect(boxes.first.get_by_role("checkbox")).to_be_checked()

    workflow = small_example(StagehandVRAMConfig={6: uuid})
    workflow["nodes"][0]["properties"]["card_names"] = {uuid: "RTX 3090"}
    editor.open(workflow)
    expect(editor.banner).to_contain_text("computation_device is RTX 3090,")
    expect(editor.banner).not_to_contain_text("GPU-")
    ((node_id, refusal),) = editor.run().json()["node_errors"].items()
    assert node_id == editor.id_of("StagehandVRAMConfig")
    assert ["computation_device is RTX 3090 (" in each["details"] for each in refusal["errors"]] == [True]


def test_a_server_that_is_away_is_said_plainly_and_the_plan_comes_back(editor):
    editor.open(small_example())
    editor.show_panel()
    expect(editor.status).to_contain_text("Fits")
    editor.page.route("**/api/**", lambda route: route.abort("connectionrefused"))
    expect(editor.status).to_have_text("ComfyUI is not answering")
    expect(editor.panel).not_to_contain_text(re.compile("fetch|Memory timeline"))
    editor.page.unroute_all(behavior="ignoreErrors")
    expect(editor.status).to_contain_text("Fits")


def test_the_cards_are_listed_in_a_workflow_that_is_not_planned(editor, cards):
    editor.show_panel(False)
    editor.open(small_example())
    editor.js("() => { app.graph.add(LiteGraph.createNode('WebcamCapture')) }")
    editor.save("webcam")
    editor.reload()
    offered = "(node) => node.widgets[0].options.values.slice(-2)"
    editor.eventually(lambda: editor.on_node("1", offered), cards)
    editor.open(small_example())


def converted_stock(editor, name):
    graph, _, picture = Job("sd15", STOCK).picture()
    graph.add("SaveImage", images=picture, filename_prefix="stock")
    editor.js("async ([prompt, name]) => { await app.loadApiJson(prompt, name) }", [graph.prompt, name])
    editor.show_panel()


def test_a_prompt_that_is_typed_during_a_slow_conversion_is_kept(editor):
    converted_stock(editor, "slow")
    held = []
    editor.page.route("**/stagehand/convert", lambda route: held.append(route), times=1)
    editor.panel.get_by_text("Convert to Stagehand").click()
    editor.eventually(lambda: len(held), 1)
    text = editor.id_of("CLIPTextEncode")
    editor.centre(text)
    editor.on_node(text, "(node) => node.widgets[0].element.focus()")
    editor.page.keyboard.press("Control+a")
    editor.page.keyboard.type("a grey heron")
    held[0].continue_()
    editor.eventually(lambda: editor.prompt()[text]["inputs"].get("positive"), "a grey heron")


@pytest.mark.parametrize("vue_nodes", [False, True], ids=["canvas", "nodes 2.0"])
def test_a_converted_workflow_reads_and_is_edited_like_the_original(editor, vue_nodes):
    converted_stock(editor, f"edited {vue_nodes}")
    editor.command("Stagehand.Convert")
    editor.dismiss()
    editor.choose(editor.id_of("StagehandModelConfig"), "file", SD15)
    expect(editor.panel.locator(".stagehand-legend li", has_text=SD15.partition(".")[0])).to_have_count(3)

    editor.use_vue_nodes(vue_nodes)
    text, decode = map(editor.id_of, ("StagehandTextEncode", "StagehandVAEDecode"))
    names = "(node) => [node.widgets[0].label, node.widgets[0].element.placeholder, node.outputs[0].label]"
    assert editor.on_node(text, names) == ["text", "text", "CONDITIONING"]
    if vue_nodes:
        expect(editor.vue_node(text)).not_to_contain_text("positive")
        expect(editor.vue_node(decode)).not_to_contain_text("tile_size")
        editor.click_title(decode)
        editor.page.locator(".selection-toolbox .pi-sliders-h").click()
        expect(editor.vue_node(decode)).to_contain_text("tile_size")


def test_an_example_opens_at_its_note_and_names_its_two_models_in_full(editor):
    editor.open_template("comfyui-stagehand", "Wan 2.2 with two models")
    editor.show_panel(False)
    note = editor.page.get_by_text("Two 14B models take turns").locator("visible=true")
    expect(note).to_be_in_viewport()
    editor.eventually(lambda: editor.js("() => app.canvas.ds.scale") >= 0.8, True)
    editor.show_panel()
    rows = editor.panel.locator(".stagehand-chart").last.locator(".stagehand-stage > :first-child")
    expect(rows.filter(has_text=re.compile("^Sample"))).to_contain_text(["high_noise", "low_noise"])
    assert rows.evaluate_all("(all) => all.filter((each) => each.scrollWidth > each.clientWidth).length") == 0
    expect(rows.filter(has_text=re.compile("^data"))).to_have_count(0)


def test_under_nodes_2_no_nodes_of_an_example_overlap_and_custom_is_no_error(editor):
    overlaps = """(nodes) => nodes.flatMap((one, index) => nodes.slice(index + 1).filter((other) => {
        const [a, b] = [one, other].map((each) => each.getBoundingClientRect())
        return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom
    }).map((other) => [one.dataset.nodeId, other.dataset.nodeId]))"""
    editor.use_vue_nodes(True)
    for name in ("SDXL with a plan per model", "Two GPUs", "Wan 720p on 6 GB"):
        editor.open(workflow := example(name))
        editor.js("() => { Object.assign(app.canvas.ds, {scale: 0.4, offset: [1200, 700]}) }")
        expect(nodes := editor.page.locator(".lg-node")).to_have_count(len(workflow["nodes"]))
        editor.eventually(lambda nodes=nodes: nodes.evaluate_all(overlaps), [])
    config = editor.vue_node(editor.id_of("StagehandVRAMConfig"))
    expect(config).to_contain_text("Custom")
    expect(config.locator("[aria-invalid=true], .p-invalid")).to_have_count(0)
