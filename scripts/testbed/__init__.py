"""What the tests, the demo and the benchmarks share: a real ComfyUI, small models and graphs to run."""

import sys

# Every script imports this first, under whatever Python the user has.
if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(f"error: Stagehand needs Python 3.10 or later, and this is {sys.version.split()[0]}.")
