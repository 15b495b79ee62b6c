"""What import-linter cannot hold: one name for each module and class, and few loose modules."""

import ast
import re
from collections import Counter

import pytest

from testbed.comfyui import ROOT

pytestmark = pytest.mark.cpu_only

MODULES = [path for folder in ("cli", "nodes", "placement") for path in (ROOT / folder).rglob("*.py")]


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_modules_have_one_name():
    assert repeated(path.parent.name if path.stem == "__init__" else path.stem for path in MODULES) == []


def test_no_two_classes_have_one_name():
    nodes = (node for path in MODULES for node in ast.walk(ast.parse(path.read_bytes())))
    assert repeated(node.name for node in nodes if isinstance(node, ast.ClassDef)) == []


def test_at_most_six_modules_lie_directly_in_the_comfyui_package():
    assert 0 < sum(path.parent.name == "comfyui" for path in MODULES) <= 6


def test_the_architecture_page_names_each_module_once_and_no_other():
    named = re.findall(
        r"`(\w+\.py)`", (ROOT / "docs" / "contributing" / "architecture.md").read_text("utf-8")
    )
    assert sorted(named) == sorted(path.name for path in MODULES if path.stem != "__init__")
