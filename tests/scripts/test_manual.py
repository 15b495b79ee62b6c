"""The manual's links lead somewhere, and it has a way out for each message."""

import re

import pytest

from testbed.comfyui import ROOT

pytestmark = pytest.mark.cpu_only

PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md"))}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / name).resolve() if name else path
            if not target.is_file() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {name}#{anchor}")
    assert broken == []


def test_every_code_of_a_finding_is_explained():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "placement").rglob("*.py"))
    codes = set(re.findall(r'(?:Finding\(|\.warn\(node,)\s*"(\w+)"', source))
    manual = PAGES[ROOT / "docs" / "messages.md"] + PAGES[ROOT / "docs" / "language-models.md"]
    assert len(codes) > 15 and {code for code in codes if f"`{code}`" not in manual} == set()
