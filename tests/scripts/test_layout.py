"""The layout of the tests hides no module, and keeps the pure ones free of ComfyUI."""

import subprocess
import sys
from pathlib import Path

import nodes
import pytest

from testbed.comfyui import ROOT, locate

pytestmark = pytest.mark.cpu_only


def test_no_folder_of_tests_hides_a_module():
    # Without an __init__.py, a folder loses to any real module of its name.
    assert [path.parent.name for path in (ROOT / "tests").rglob("__init__.py")] == ["virtual_gpu"]
    assert Path(nodes.__file__).parent.samefile(locate())
    assert ROOT not in [Path(each).resolve() for each in sys.path]


def test_the_pure_tests_are_collected_without_comfyui():
    command = [sys.executable, ROOT / "scripts" / "test.py", "--pure", "--collect-only"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
