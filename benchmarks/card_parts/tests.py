"""The tests marked gpu, each saved as it ends."""

import logging
import os
import sys
from pathlib import Path

import pytest

from testbed.comfyui import ROOT
from testbed.results import Result


class Recorder:
    """A pytest plugin."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call" and report.passed:
            return
        name = report.nodeid.rpartition("::")[2]
        self._result.add(
            f"{report.outcome:8}{name} ({report.duration:.1f} s)",
            test=name,
            outcome=report.outcome,
            seconds=report.duration,
            output=report.capstdout,
            reason=report.longreprtext[-4000:],
        )
        if not report.skipped:
            self._result.judge(name, report.passed)


def run(result: Result, scratch: Path) -> None:
    # The machine's own plugins may be slow to import, or take the card.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    logging.disable(logging.WARNING)  # ComfyUI's, about nodes whose packages a bundle leaves out
    # By name, since collecting the other files would import packages that only they need.
    path = ROOT / "tests" / "comfyui" / "session" / "test_real_card.py"
    arguments = [str(path), "--machine=cpu", "-m", "gpu", "--tb=short"]
    arguments += [f"--basetemp={scratch / 'pytest'}", "-p", "no:cacheprovider"]
    status = pytest.main([*arguments, *["--rehearse"] * result.virtual_cards], [Recorder(result)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(status)
    if not result.verdicts:
        sys.exit("error: every test was skipped. The reasons are above.")
