"""The command as pip installs it, with no ComfyUI around."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download

from testbed.comfyui import ROOT


@pytest.mark.cpu_only
def test_the_installed_command_needs_no_comfyui(tmp_path):
    gpt2 = snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"])
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", *install, ROOT], check=True)
    options = ["--primary-device", "cpu", "--allow-cpu", "--cpu-memory-mb", "500", "--json"]
    done = subprocess.run(
        [next(tmp_path.glob("bin/stagehand*")), "device-map", gpt2, *options],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["device_map"] == {"": "cpu"}
