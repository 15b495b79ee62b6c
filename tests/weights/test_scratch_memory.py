"""Reading threads come and go, and must not leave their heaps filled."""

import os
import subprocess
import sys

import pytest

from testbed.comfyui import ROOT

CASTS = """
from concurrent.futures import ThreadPoolExecutor
import torch
from testbed.comfyui import import_from_pack

source, host = map(import_from_pack, ("placement.weights.source", "placement.devices.host"))
torch.set_num_threads(1)
torch.empty(30 << 20, dtype=torch.uint8)  # as after any run: glibc now takes such sizes from its heaps
cast = source.Cast(source.Held(torch.ones(1 << 20, dtype=torch.bfloat16)), torch.float16)
outs = [torch.zeros(count, dtype=torch.float16) for count in (1 << 20, 1 << 19, 1 << 20, 1 << 16)]
cast.read_into(outs[0], 0)
host.trim()
before = host.PROCESS.resident_bytes()
for _ in range(20):
    with ThreadPoolExecutor(4) as readers:
        list(readers.map(lambda out: cast.read_into(out, 0), outs * 25))
host.trim()
assert all(out.eq(1).all() for out in outs)
print((host.PROCESS.resident_bytes() - before) >> 20)
"""


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="the heaps are glibc's")
def test_casts_on_four_threads_leave_little_memory_behind():
    plain = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    command = [sys.executable, "-c", CASTS]
    done = subprocess.run(command, cwd=ROOT / "scripts", env=plain, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 40  # MiB. With torch's allocator it is about 90.
