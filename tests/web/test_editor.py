"""The editor extension, in Chromium against a real server. Screenshots go to .cache/screenshots."""

import re

import pytest

from converted import unnumbered
from editor import expect
from example_files import example
from jobs import RESIDENT, STOCK, Job, vram
from testbed import models
from testbed.comfyui import CACHE
from testbed.templates import local_templates

pytestmark = pytest.mark.cpu_only

FOREIGN = "GPU-0123abcd-0000-4000-8000-00000000beef"
MARKUP = "<img src=x onerror=window.ran=1>"


def test_an_example_is_planned_blocked_mended_and_run(editor, cards):
    page = editor.page
    editor.open_template("comfyui-stagehand", "SD 1.5")
    editor.set(editor.id_of("EmptyLatentImage"), width=32, height=32)
    editor.set(editor.id_of("StagehandSampler"), steps=1)
    editor.show_panel()
    expect(editor.status).to_contain_text("Fits")
    chart = editor.panel.locator(f'[data-device="{cards[0]}"]')
    expect(chart.get_by_role("button")).to_have_text(
        [re.compile(each) for each in ("Encode", "Sample", "Decode")]
    )
    expect(chart.locator("[title*='diffusion'], [title^='v1-5']")).to_have_count(3)
    expect(chart.locator("[title^='Working memory']")).to_have_count(3)

    editor.show_panel(False)
    config = editor.id_of("StagehandVRAMConfig")
    editor.choose(config, "computation_dtype", "float8_e5m2")
    expect(editor.banner).to_contain_text("cannot multiply in fp8")
    editor.banner.get_by_text("Show plan").click()
    blocker = editor.panel.locator(".stagehand-blocker")
    blocker.click()
    assert editor.selected() == ["StagehandVRAMConfig"]
    words = blocker.evaluate("(each) => each.lastChild.data")
    page.screenshot(path=CACHE / "screenshots" / "blocked.png")
    refusal = editor.run()
    assert refusal.status == 400 and words in refusal.text()

    editor.dismiss()
    editor.choose(config, "preset", "Balanced")
    expect(editor.banner).to_have_count(0)
    assert editor.run().status == 200
    expect(chart.locator(".stagehand-measured")).to_have_count(3)
    expect(editor.panel).not_to_contain_text("has changed since")
    editor.set(editor.id_of("EmptyLatentImage"), width=64)
    expect(editor.panel).to_contain_text("has changed since")


def test_what_if_plans_for_the_chosen_card_and_leaves_run_alone(editor):
    editor.open(example("SD 1.5"))
    editor.show_panel()
    expect(editor.status).to_contain_text("Fits")
    editor.panel.get_by_label("What if").select_option("RTX 3060")
    expect(editor.status).to_contain_text("Fits on RTX 3060")
    expect(editor.status).to_have_text(re.compile(r"^Fits on RTX 3060, about \d+ s$"))
    expect(editor.status).to_have_attribute("title", re.compile("by the card's published figures"))
    expect(editor.panel.locator("h4").first).to_have_text("RTX 306012.0 GiB to use")
    ram = editor.panel.get_by_label("RAM, GiB", exact=True)
    ram.fill("0.25")
    expect(editor.status).to_contain_text("Unlikely to fit on RTX 3060")
    editor.page.keyboard.press("Shift+Tab")
    editor.page.keyboard.type("6")
    expect(editor.panel.locator("h4").first).to_have_text("RTX 30606.0 GiB to use")
    expect(editor.panel.get_by_label("VRAM, GiB")).to_be_focused()
    expect(editor.banner).to_have_count(0)
    editor.panel.get_by_label("What if").select_option("")
    expect(editor.status).to_have_text(re.compile("^Fits(,|$)"))


def test_a_refusal_is_overridden_or_mended_by_advice_in_one_undo_step(editor, studio):
    job = Job("wan", RESIDENT, models.WAN_MEDIUM, {"vram_gb": 0.2})
    job.graph.add("TestbedDigest", value=job.sample())
    editor.js("async (prompt) => { await app.loadApiJson(prompt, 'limited') }", job.graph.prompt)
    editor.set(editor.id_of("StagehandSampler"), control_after_generate="fixed")
    editor.show_panel()
    expect(editor.status).to_contain_text("Cannot run")
    with editor.page.expect_response(
        lambda each: each.url.endswith("/prompt") and each.request.method == "POST"
    ) as sent:
        editor.banner.get_by_text("Run anyway").click()
    prompt_id = sent.value.json()["prompt_id"]
    expect(editor.panel.locator(".stagehand-measured").first).to_be_attached()
    assert studio.get(f"/stagehand/runs/{prompt_id}")["stages"][0]["finished"]
    expect(editor.panel).to_contain_text(re.compile(r"Sample went \d+ MiB over the limit for Virtual GPU 0"))

    before, config = editor.prompt(), editor.id_of("StagehandVRAMConfig")
    expect(editor.panel.locator(".stagehand-tip").first).to_contain_text("to auto")
    editor.page.screenshot(path=CACHE / "screenshots" / "advice.png")
    editor.panel.get_by_role("button", name="Apply").first.click()
    expect(editor.status).to_contain_text("Fits")
    assert [editor.value(config, f"{tier}_device") for tier in ("offload", "onload", "preparing")] == [
        "auto"
    ] * 3
    editor.command("Comfy.Undo")
    assert editor.prompt() == before


def test_advice_for_an_idle_card_adds_a_policy_and_each_card_shows_its_share(editor, cards):
    job = Job("wan", vram("cuda cuda cuda cuda"), models.WAN_MEDIUM, {"vram_gb": 0.25})
    job.graph.add("TestbedDigest", value=job.sample())
    editor.js("async (prompt) => { await app.loadApiJson(prompt, 'idle') }", job.graph.prompt)
    editor.set(editor.id_of("StagehandSampler"), control_after_generate="fixed")
    editor.show_panel()
    before = editor.prompt()
    editor.panel.locator(".stagehand-tip", has_text="Connect a Policy").first.get_by_role("button").click()
    expect(editor.status).to_have_text(re.compile("^Fits"))
    expect(editor.panel.locator("details", has_text="blocks are shared").last).to_contain_text(
        "MiB on Virtual GPU 1"
    )
    for card in cards:
        expect(editor.panel.locator(f'[data-device="{card}"] [title^="wan_medium"]').first).to_be_attached()
    editor.command("Comfy.Undo")
    assert editor.prompt() == before


def test_presets_and_card_names_are_shown_but_only_settings_and_uuids_are_saved(editor, cards):
    editor.open(example("SD 1.5"))
    config = editor.id_of("StagehandVRAMConfig")
    assert editor.value(config, "preset") == "Balanced"
    found = {}
    for preset in (
        "Automatic",
        "Keep on GPU",
        "Balanced",
        "Low VRAM",
        "Low VRAM fp8",
        "DiffSynth defaults",
        "Low RAM",
    ):
        editor.set(config, preset=preset)
        found[preset] = " ".join(editor.prompt()[config]["inputs"].values())
        assert editor.value(config, "preset") == preset
    assert found["Low VRAM fp8"] == "cpu float8_e4m3fn " * 3 + "cuda auto" and len(set(found.values())) == 7
    assert found["DiffSynth defaults"] == "cpu bfloat16 cpu bfloat16 cuda bfloat16 cuda bfloat16"

    editor.choose(config, "preset", "Keep on GPU")
    editor.choose(config, "computation_device", "Virtual GPU 1")
    assert list(editor.prompt()[config]["inputs"].values()) == [cards[1], "auto"] * 4
    editor.choose(config, "preset", "Low RAM")
    saved = next(node for node in editor.workflow()["nodes"] if str(node["id"]) == config)
    assert saved["widgets_values"] == ["disk", "auto"] * 2 + [cards[1], "auto"] * 2
    editor.choose(config, "offload_device", "cpu")
    assert editor.value(config, "preset") == "Custom"


def test_a_new_vram_config_changes_no_picture(editor):
    values = "() => LiteGraph.createNode('StagehandVRAMConfig').widgets.map((each) => each.value)"
    assert editor.js(values) == ["cpu", "auto"] * 2 + ["cuda", "auto"] * 2 + ["Balanced"]


def test_cards_from_another_machine_stay_until_they_are_remapped(editor, cards):
    overrides = f"# {FOREIGN}\nvae = {FOREIGN}\nface=main"
    workflow = example("Two GPUs", StagehandPolicy={1: FOREIGN, 2: FOREIGN, 7: overrides})
    node = next(each for each in workflow["nodes"] if each["type"] == "StagehandPolicy")
    node["properties"]["card_names"], policy = {FOREIGN: "RTX 3090"}, str(node["id"])
    editor.show_panel(False)
    editor.open(workflow)
    expect(editor.banner).to_contain_text("is RTX 3090, which is not a GPU that ComfyUI sees")
    assert list(editor.prompt()[policy]["inputs"].values()) == node["widgets_values"]
    editor.banner.get_by_text("Remap cards").click()
    editor.panel.get_by_label("RTX 3090").select_option(label="Virtual GPU 1")
    editor.panel.get_by_role("button", name="Remap").click()
    inputs = editor.prompt()[policy]["inputs"]
    assert inputs["primary_device"] == inputs["eligible_devices"] == cards[1]
    assert inputs["overrides"] == f"# {FOREIGN}\nvae = {cards[1]}\nface=main"

    editor.centre(policy)
    first, second = (editor.page.get_by_role("checkbox", name=f"Virtual GPU {each}") for each in (0, 1))
    expect(second).to_be_disabled()
    first.click()
    assert editor.value(policy, "eligible_devices") == ""
    second.click()
    assert editor.value(policy, "eligible_devices") == cards[0]


def test_a_stock_workflow_is_converted_undone_saved_and_reloaded(editor, studio, cards):
    graph, _, picture = Job("sd15", STOCK).with_lora().picture()
    graph.add("SaveImage", images=picture, filename_prefix="stock")
    editor.js("async (prompt) => { await app.loadApiJson(prompt, 'stock') }", graph.prompt)
    editor.set(editor.id_of("KSampler"), control_after_generate="fixed")
    stock = editor.prompt()
    editor.show_panel()
    editor.panel.get_by_text("Convert to Stagehand").click()
    expect(editor.page.get_by_text("Converted to Stagehand", exact=True)).to_be_visible()
    staged = editor.prompt()
    by_route = studio.post("/stagehand/convert", {"prompt": stock})["prompt"]
    assert (
        unnumbered(staged, stock.keys())
        == unnumbered(by_route, stock.keys())
        != unnumbered(stock, stock.keys())
    )
    editor.dismiss()
    editor.click_canvas()
    editor.press("Control+z")
    editor.wait_for_prompt(stock)
    editor.press("Control+y")
    editor.wait_for_prompt(staged)
    editor.pick_from_edit_menu("Convert back to stock")
    editor.wait_for_prompt(stock)
    editor.pick_from_edit_menu("Undo")
    editor.wait_for_prompt(staged)
    editor.dismiss()

    decode = editor.id_of("StagehandVAEDecode")
    assert editor.on_node(decode, "(node) => node.size[1]") < 80
    editor.pick_from_menu(decode, "Show all settings")
    editor.choose(decode, "device", "Virtual GPU 1")
    assert editor.value(decode, "device") == cards[1]
    staged = editor.prompt()
    editor.save_and_reopen("converted")
    assert editor.prompt() == staged
    editor.show_panel()
    expect(editor.status).to_contain_text("Fits")


def test_with_all_workflows_managed_a_stock_one_is_planned_and_measured_and_stays_as_it_is(editor):
    graph, _, picture = Job("sd15", STOCK).picture(seed=31)
    graph.add("SaveImage", images=picture, filename_prefix="stock")
    graph.add("GLIGENLoader", gligen_name="none.safetensors")
    editor.js("async (prompt) => { await app.loadApiJson(prompt, 'managed') }", graph.prompt)
    editor.set(editor.id_of("KSampler"), control_after_generate="fixed")
    stock, convert = editor.prompt(), editor.panel.get_by_text("Convert to Stagehand")
    editor.dismiss()
    editor.show_panel()
    expect(convert).to_be_visible()
    editor.set_setting("Stagehand.ManageAllWorkflows", True)
    try:
        expect(editor.panel).to_contain_text("Stagehand has no loader for this kind of model")
        expect(editor.status).to_contain_text("Fits")
        expect(convert).to_have_count(0)
        assert editor.run().status == 200
        expect(editor.panel.locator(".stagehand-measured").first).to_be_attached()
        expect(editor.panel).not_to_contain_text("has changed since")
        assert editor.prompt() == stock
    finally:
        editor.set_setting("Stagehand.ManageAllWorkflows", False)
    expect(convert).to_be_visible()


@pytest.mark.parametrize("name", ["image_z_image_turbo", "3d_hunyuan3d-v2.1", "video_wan2_2_14B_t2v"])
def test_subgraphs_keep_their_values_and_a_blocker_leads_into_them(editor, studio, name):
    editor.open(local_templates()[name])
    editor.open(editor.workflow())  # an editor that is older than the template cannot save all of it
    editor.dismiss()
    stock = editor.prompt()
    editor.command("Stagehand.Convert")
    by_route = studio.post("/stagehand/convert", {"prompt": stock})["prompt"]
    assert unnumbered(editor.prompt(), stock.keys()) == unnumbered(by_route, stock.keys())
    editor.command("Stagehand.ConvertBack")
    assert editor.prompt() == stock
    if name == "image_z_image_turbo":
        editor.command("Comfy.Undo")
        expect(editor.banner).to_contain_text("there is no")
        editor.dismiss()
        editor.banner.get_by_text("Go to node").click()
        editor.page.wait_for_function("!app.canvas.graph.isRootGraph && app.canvas.selectedItems.size")
        assert editor.selected() == ["StagehandModelConfig"]


def test_a_node_that_comfyui_lacks_is_named(editor):
    workflow = example("SD 1.5")
    next(each for each in workflow["nodes"] if each["type"] == "EmptyLatentImage")["type"] = "AbsentLatent"
    editor.open(workflow)
    expect(editor.banner).to_contain_text("has no node 'AbsentLatent'")


def test_names_are_text_in_a_light_theme(editor):
    editor.js("() => app.extensionManager.setting.set('Comfy.ColorPalette', 'light')")
    workflow = example(
        "SDXL with a plan per model", StagehandModelConfig={3: MARKUP}, StagehandVRAMConfig={0: FOREIGN}
    )
    for node in workflow["nodes"]:
        node["title"], node["properties"]["card_names"] = MARKUP, {FOREIGN: MARKUP}
    editor.open(workflow)
    editor.show_panel()
    expect(editor.banner).to_contain_text(MARKUP)
    expect(editor.panel.get_by_label(MARKUP)).to_be_visible()
    editor.panel.get_by_role("button", name="Remap").click()
    expect(editor.panel.locator(".stagehand-legend")).to_contain_text(MARKUP)
    assert editor.page.locator("img[src=x]").count() == 0 and not editor.js("() => window.ran")
    colour = editor.panel.evaluate("(panel) => getComputedStyle(panel).color")
    assert max(map(int, re.findall(r"\d+", colour)[:3])) < 100


def test_each_node_has_a_help_page_that_explains_its_inputs(studio):
    described = {key: node for key, node in studio.get("/object_info").items() if key.startswith("Stagehand")}
    for name, node in described.items():
        page = studio.get(f"/extensions/comfyui-stagehand/docs/{name}.md").decode()
        explained = " ".join(re.findall(r"^\| (`.*?) \| \S", page, re.MULTILINE))
        inputs = [each for group in ("required", "optional") for each in node["input"].get(group, ())]
        assert [each for each in inputs if f"`{each}`" not in explained and not each[-1].isdigit()] == [], (
            name
        )


def test_the_self_check_gives_a_report_to_copy(editor):
    """It gives the server rates."""
    page, requests = editor.page, []
    page.context.grant_permissions(["clipboard-read"])
    editor.show_panel()
    editor.panel.locator("summary", has_text="This machine").click()
    editor.panel.get_by_role("button", name="Run self-check").click()
    expect(editor.panel).to_contain_text(re.compile(r"All \d+ checks passed"))
    page.on("request", lambda request: requests.append(request.method))
    editor.panel.get_by_role("button", name="Copy report").click()
    report = editor.js("() => navigator.clipboard.readText()")
    assert "NVIDIA Virtual GPU 0, 8.0 GiB): in bands" in report and "\ncomfyui " in report
    assert set(requests) <= {"GET"}
