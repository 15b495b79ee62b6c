"""Builds .cache/venv for the chosen ComfyUI and moves a script into it. Standard library only."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from . import bundle
from .comfyui import CACHE, ROOT, SetupError, locate

VENV = CACHE / "venv"
# What was last installed in full. It is absent during an install, so an interrupted one is taken up again.
STAMP = VENV / "installed-requirements.txt"
# Hundreds of MiB of example workflows that the server starts without.
SKIPPED = re.compile(r"comfyui[-_]workflow[-_]templates(?![-_]json)", re.IGNORECASE)
# Set where the running Python has all that is needed, and no environment may be built.
IS_READY = "TESTBED_PYTHON_IS_READY"


def program(name: str) -> Path:
    return VENV / "Scripts" / f"{name}.exe" if os.name == "nt" else VENV / "bin" / name


def python() -> Path:
    """The interpreter that has the requirements."""
    return Path(sys.executable) if _is_provided() else program("python")


def prepare(*more_requirements: Path) -> None:
    """Makes the environment ready, at once if nothing changed. Exits with a message if it cannot."""
    if _is_provided():
        return
    try:
        if os.environ.get("COMFYUI_PATH"):
            # Checked before anything slow, and made absolute for programs that run in other folders.
            os.environ["COMFYUI_PATH"] = str(locate())
        _create()
        _install(requirements_for(locate(program("python")), more_requirements))
    except SetupError as error:
        sys.exit(f"error: {error}")


def enter(*more_requirements: Path) -> None:
    """Returns only inside the environment: elsewhere the running script starts again in it."""
    prepare(*more_requirements)
    if _is_provided() or Path(sys.prefix).resolve() == VENV.resolve():
        # Unwinding ends the script's server and deletes its big files; the default action would leave both.
        signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
        return
    command = [str(program("python")), *sys.argv]
    if os.name == "nt":  # its exec returns to the shell at once and loses the exit status
        sys.exit(subprocess.run(command).returncode)
    os.execv(command[0], command)


def _is_provided() -> bool:
    return bundle.IN_USE in os.environ or IS_READY in os.environ


def _create() -> None:
    # The interpreter is a link, which dangles once the Python that made it has gone.
    if program("python").exists() and program("pip").exists():
        return
    print(f"Creating {VENV}", flush=True)
    if subprocess.run([sys.executable, "-m", "venv", "--clear", str(VENV)]).returncode:
        raise SetupError(
            f"{sys.executable} could not create {VENV}. On Debian or Ubuntu, install python3-venv."
        )


def requirements_for(comfyui: Path, more: Sequence[Path] = ()) -> str:
    files = (comfyui / "requirements.txt", ROOT / "requirements.txt", ROOT / "requirements-dev.txt", *more)
    lines = (line.strip() for file in files for line in file.read_text(encoding="utf-8").splitlines())
    return "".join(f"{line}\n" for line in lines if line and line[0] != "#" and not SKIPPED.match(line))


def _install(requirements: str) -> None:
    if STAMP.is_file() and set(requirements.splitlines()) <= set(
        STAMP.read_text(encoding="utf-8").splitlines()
    ):
        return
    print(f"Installing requirements into {VENV}. The first time takes minutes and several GiB.", flush=True)
    STAMP.unlink(missing_ok=True)
    wanted = VENV / "wanted-requirements.txt"
    wanted.write_text(requirements, encoding="utf-8")
    pip = [str(program("python")), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.run([*pip, "--requirement", str(wanted)]).returncode:
        raise SetupError(
            f"pip could not install {wanted}. Fix the cause that it gives above, then run again."
        )
    wanted.replace(STAMP)
