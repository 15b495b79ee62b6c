"""What needs a CUDA card: the tests marked gpu, then the streaming benchmark with these arguments."""

import subprocess
import sys

from testbed import environment
from testbed.comfyui import ROOT


def main(arguments: list[str]) -> int:
    environment.enter()
    import torch

    if not torch.cuda.is_available():
        print("Skipped: torch finds no CUDA card.")
        return 0
    commands = (
        ["scripts/test.py", "--machine=cpu", "-m", "gpu", "-s"],
        ["benchmarks/streaming.py", *arguments],
    )
    statuses = [subprocess.run([sys.executable, *each], cwd=ROOT).returncode for each in commands]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
