"""ComfyUI's real editor in Chromium, driven as a user would where that is practical."""

import contextlib
import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
    "Comfy.Minimap.Visible": False,
}
# Without these it keeps calling home.
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
NODE = (
    "(path) => String(path).split(':').reduce((at, id) => at.subgraph.getNodeById(id), {subgraph: app.graph})"
)

expect.set_options(timeout=90_000)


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
        page.set_default_timeout(90_000)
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
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow?.changeTracker")
        self.tab("stagehand").wait_for()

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

    def menu_of(self, path, name):
        """Clicks a list widget on the canvas, and returns the entries of the menu that opens."""
        self.centre(path)
        place = """(node, name) => {
            const widget = node.widgets.find((each) => each.name === name)
            return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + widget.y + 10])
        }"""
        self.page.mouse.click(*self.on_node(path, place, name), delay=30)
        return self.page.locator(".litecontextmenu .litemenu-entry")

    def pick_from_menu(self, path, entry):
        self.centre(path)
        title = "(node) => app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] - 15])"
        self.page.mouse.click(*self.on_node(path, title), button="right", delay=30)
        self.page.get_by_text(entry, exact=True).click()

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
        self.page.wait_for_function(
            "(name) => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name
        )
        self.dismiss()

    def run(self):
        """Presses Run, and returns the server's response."""
        with self.page.expect_response(
            lambda each: each.url.endswith("/prompt") and each.request.method == "POST"
        ) as sent:
            self.page.get_by_role("button", name="Run", exact=True).first.click()
        return sent.value

    def save_and_reopen(self, name):
        """From the server's copy, in a page that remembers nothing."""
        self.js("() => { app.extensionManager.command.execute('Comfy.SaveWorkflowAs') }")
        with self.page.expect_response(re.compile(f"userdata/.*{name}")):
            self.page.get_by_role("dialog").get_by_role("textbox").fill(name)
            self.page.keyboard.press("Enter")
        self.page.add_init_script("localStorage.clear(); sessionStorage.clear()")
        self.reload()
        self.tab("workflows").click()
        self.page.get_by_role("treeitem").filter(has_text=name).last.click()
        self.page.wait_for_function(
            "(name) => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name
        )
