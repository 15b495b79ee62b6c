"""ComfyUI's real editor in Chromium, driven as a user would where that is practical."""

import contextlib
import json
import os
import re
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
    "Comfy.Minimap.Visible": False,
    # Tests move the view and click the same pixel again, sooner than a hand could.
    "Comfy.Pointer.DoubleClickTime": 0,
}
# Without these it keeps calling home.
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
NODE = (
    "(path) => String(path).split(':').reduce((at, id) => at.subgraph.getNodeById(id), {subgraph: app.graph})"
)
TRACKER = "window.app?.extensionManager?.workflow?.activeWorkflow?.changeTracker"

WAIT_MS = int(os.environ.get("TESTBED_EDITOR_SECONDS", "90")) * 1000

expect.set_options(timeout=WAIT_MS)


@contextlib.contextmanager
def browsing(server):
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (program := os.environ.get("CHROMIUM") or next(found, None)):
        pytest.skip("The editor's tests need Chromium on PATH, or its path in CHROMIUM.")
    server.post("/settings", SETTINGS)
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=program, args=[*FLAGS, only_loopback])
        try:
            yield Editor(browser.new_page(viewport={"width": 1600, "height": 1000}), server.url)
        finally:
            browser.close()


class Editor:
    def __init__(self, page, url):
        self.page, self.errors = page, []
        page.set_default_timeout(WAIT_MS)
        page.on(
            "pageerror", lambda error: "stagehand" in str(error.stack) and self.errors.append(error.stack)
        )
        self.panel, self.banner = page.locator(".stagehand-panel"), page.locator(".stagehand-banner")
        self.status = self.panel.get_by_role("status")
        page.goto(url)
        self._wait_until_loaded()

    def reload(self):
        self.page.reload()
        self._wait_until_loaded()

    def _wait_until_loaded(self):
        self.page.wait_for_function(TRACKER, timeout=90_000)
        self.tab("stagehand").wait_for(timeout=90_000)

    def tab(self, name):
        return self.page.locator(f".{name}-tab-button, [data-testid={name}-tab-button]")

    def js(self, function, argument=None):
        return self.page.evaluate(function, argument)

    def workflow(self):
        return json.loads(self.js("() => JSON.stringify(app.graph.serialize())"))

    def command(self, name):
        self.js("(name) => app.extensionManager.command.execute(name)", name)

    def open(self, workflow):
        self.js("async (workflow) => { await app.loadGraphData(workflow) }", workflow)

    def show_panel(self, shown=True):
        if self.panel.is_visible() != shown:
            self.tab("stagehand").click()
        expect(self.panel).to_be_visible(visible=shown)

    def prompt(self):
        """What Run would send, without titles."""
        output = self.js("async () => (await app.graphToPrompt()).output")
        return {
            key: {"class_type": node.get("class_type") or "absent", "inputs": node["inputs"]}
            for key, node in output.items()
        }

    def wait_for_prompt(self, expected):
        self.eventually(self.prompt, expected)

    def eventually(self, read, expected):
        deadline = time.monotonic() + WAIT_MS / 1000
        while (found := read()) != expected and time.monotonic() < deadline:
            self.page.wait_for_timeout(100)
        assert found == expected, f"{found} is not {expected}"

    def id_of(self, class_type):
        return next(key for key, node in self.prompt().items() if node["class_type"] == class_type)

    def on_node(self, path, function, argument=None):
        return self.js(f"([path, argument]) => ({function})(({NODE})(path), argument)", [path, argument])

    def value(self, path, name):
        return self.on_node(
            path, "(node, name) => node.widgets.find((each) => each.name === name).value", name
        )

    def set(self, path, **values):
        """As the editor does when a widget is edited."""
        change = """(node, values) => {
            app.canvas.emitBeforeChange()
            for (const widget of node.widgets.filter((each) => each.name in values)) {
                widget.value = values[widget.name]
                widget.callback?.(widget.value)
            }
            app.canvas.emitAfterChange()
        }"""
        self.on_node(path, change, values)

    def centre(self, path):
        centre = """(node) => {
            app.canvas.ds.scale = 1
            app.canvas.centerOnNode(node)
            app.canvas.draw(true, true)
        }"""
        self.on_node(path, centre)
        self._wait_for_a_frame()

    def _wait_for_a_frame(self):
        """Nodes 2.0 follow the view only then, and a click before it would land on what was there."""
        self.js("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def press(self, chord):
        """With frames between the keys, as a hand does. The editor reads a key a frame late, so it takes a
        quicker release for the modifier's. It then looks for edits, which can drop the step to redo."""
        keys = chord.split("+")
        for key in keys:
            self.page.keyboard.down(key)
            self._wait_for_a_frame()
        for key in reversed(keys):
            self.page.keyboard.up(key)
        self.page.wait_for_function(f"!{TRACKER}._restoringState")

    def click_widget(self, path, name):
        self.centre(path)
        place = """(node, name) => {
            const widget = node.widgets.find((each) => each.name === name)
            return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + widget.y + 10])
        }"""
        self.page.mouse.click(*self.on_node(path, place, name), delay=30)

    def menu_of(self, path, name):
        """Clicks a list widget on the canvas, and returns the entries of the menu that opens."""
        self.click_widget(path, name)
        return self.page.locator(".litecontextmenu .litemenu-entry")

    def click_title(self, path, button="left"):
        self.centre(path)
        title = "(node) => app.canvasPosToClientPos([node.pos[0] + 60, node.pos[1] - 15])"
        self.page.mouse.click(*self.on_node(path, title), button=button, delay=30)

    def click_canvas(self):
        """Where there is no node."""
        self._click_after("app.canvas.ds.offset = [-9000, -9000]")

    def click_farther_down(self):
        """Where nothing has been pasted yet."""
        self._click_after("app.canvas.ds.offset[1] -= 1500 + 500 * app.graph.nodes.length")

    def _click_after(self, move):
        self.js(f"() => {{ {move}; app.canvas.draw(true, true) }}")
        self._wait_for_a_frame()
        self.page.mouse.click(900, 500, delay=30)

    def pick_from_menu(self, path, entry):
        self.click_title(path, "right")
        self.page.get_by_text(entry, exact=True).last.click()

    def open_edit_menu(self):
        edit = self.page.get_by_role("menuitem", name="Edit", exact=True)
        edit.wait_for(state="hidden")  # the menu may still be closing from the last pick
        self.page.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").first.click()

        def is_open_after_pointing():
            """The editor ignores a pointer that came before the menu had faded in."""
            self.page.mouse.move(900, 500)
            edit.hover()
            return edit.get_attribute("aria-expanded") == "true"

        self.eventually(is_open_after_pointing, True)
        return self.page.get_by_role("menuitem")

    def pick_from_edit_menu(self, entry):
        self.open_edit_menu().filter(has_text=entry).last.click()

    def set_setting(self, name, value):
        self.js("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    @property
    def has_vue_nodes(self):
        return self.js("() => !!LiteGraph.vueNodesMode")

    def use_vue_nodes(self, is_on):
        """The editor calls them Nodes 2.0."""
        self.set_setting("Comfy.VueNodes.Enabled", is_on)
        self.page.wait_for_function("(isOn) => !!document.querySelector('.lg-node') == isOn", arg=is_on)

    def vue_node(self, path):
        self.centre(path)
        return self.page.locator(f'.lg-node[data-node-id="{path.rpartition(":")[2]}"]')

    def type_number(self, path, name, value):
        """On the node itself."""
        if self.has_vue_nodes:
            self._type(self.vue_node(path).get_by_label(name, exact=True), value)
        else:
            self.click_widget(path, name)
            self._type(self.page.locator(".graphdialog"), value)

    def type_in_properties(self, path, name, value):
        """Or on the node, in an editor whose properties panel has no widgets."""
        toggle = self.page.get_by_role("button", name="Toggle properties panel")
        if not toggle.count():
            self.type_number(path, name, value)
            return
        self.click_title(path)
        toggle.first.click()
        self._type(self.page.get_by_test_id("properties-panel").get_by_label(name, exact=True), value)
        toggle.last.click()

    def _type(self, around, value):
        around.locator("xpath=descendant-or-self::input").first.click(force=True)  # under a slider
        self.page.keyboard.press("Control+a")
        self.page.keyboard.type(str(value))
        self.page.keyboard.press("Enter")

    def open_file(self, path):
        self.page.locator("#comfy-file-input").set_input_files(path)
        self.wait_for_tab(path.stem)
        self.dismiss()

    def switch_to(self, name):
        self.page.locator(".workflow-tabs .workflow-label").get_by_text(name, exact=True).click()
        self.wait_for_tab(name)

    def wait_for_tab(self, name):
        is_open = "(name) => app.extensionManager.workflow.activeWorkflow.filename == name"
        self.page.wait_for_function(is_open, arg=name)

    def choose(self, path, name, label):
        self.menu_of(path, name).get_by_text(label, exact=True).click()

    def selected(self):
        return self.js("() => [...app.canvas.selectedItems].map((each) => each.type)")

    def dismiss(self):
        """Closes dialogs and messages."""
        self.js("() => app.extensionManager.toast.removeAll?.()")
        for _ in range(self.page.locator(".p-dialog-mask").count()):
            self.page.keyboard.press("Escape")
            self.page.wait_for_timeout(200)

    def open_template(self, pack, name):
        self.command("Comfy.BrowseTemplates")
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_text(pack, exact=True).first.click()
        dialog.get_by_text(name, exact=True).first.click()
        self.wait_for_tab(name)
        self.dismiss()

    def run(self):
        """Presses Run, and returns the server's response."""
        with self.page.expect_response(
            lambda each: each.url.endswith("/prompt") and each.request.method == "POST"
        ) as sent:
            self.page.get_by_role("button", name="Run", exact=True).first.click()
        return sent.value

    def save(self, name):
        """One that has never been saved."""
        self.js("() => { app.extensionManager.command.execute('Comfy.SaveWorkflow') }")
        with self.page.expect_response(re.compile(f"userdata/.*{name}")):
            self.page.get_by_role("dialog").get_by_role("textbox").fill(name)
            self.page.keyboard.press("Enter")
        self.page.wait_for_function("!app.extensionManager.workflow.activeWorkflow.isTemporary")
        self.page.wait_for_timeout(1000)  # the editor notes its open tabs a moment later

    def save_and_reopen(self, name):
        """From the server's copy, in a page that remembers nothing."""
        self.save(name)
        self.page.add_init_script("localStorage.clear(); sessionStorage.clear()")
        self.reload()
        self.tab("workflows").click()
        self.page.get_by_role("treeitem").filter(has_text=name).last.click()
        self.wait_for_tab(name)
