import pytest

from editor import browsing
from testbed.comfyui import CACHE


@pytest.fixture(scope="module")
def browser(studio):
    with browsing(studio) as editor:
        yield editor


@pytest.fixture
def editor(browser, request):
    yield browser
    browser.page.screenshot(path=CACHE / "screenshots" / f"{request.node.name}.png")
    browser.page.unroute_all(behavior="ignoreErrors")
    browser.dismiss()
    if browser.has_vue_nodes:
        browser.use_vue_nodes(False)
    errors, browser.errors[:] = list(browser.errors), []
    assert errors == []


@pytest.fixture
def cards(studio):
    return [card["uuid"] for card in studio.get("/stagehand/devices")["gpus"]]
