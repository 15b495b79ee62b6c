"""The bundle that lets a machine with no network run ComfyUI, and how to use it. Standard library only."""

import compileall
import hashlib
import importlib.metadata
import json
import lzma
import os
import platform
import shutil
import sys
import tarfile
import tempfile
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

from .comfyui import CACHE, ROOT, SetupError, locate

FOLDER = ROOT / ".gpu-bundle"
MANIFEST = "bundle.json"
COMFYUI_ARCHIVE = "comfyui.tar.xz"
# Set for programs that run from a bundle, so that they build no environment.
IN_USE = "STAGEHAND_BUNDLE"
_REMAKE = "Run scripts/gpu_bundle.py again on a machine with a network"


@dataclass(frozen=True)
class Manifest:
    python: str  # such as 3.12
    platform: str  # as `this_platform` gives it
    expects: list[str]  # the packages that the machine must have
    sha256: dict[str, str]  # by file name

    def save(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")


def this_platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def sha256_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def variables(folder: Path, cache: Path = CACHE) -> dict[str, str]:
    """Unpacks the bundle into `cache`, and returns the environment variables with which Python uses it."""
    manifest = _read(folder)
    _check_python(folder, manifest)
    unpacked = cache / f"bundle-{sha256_of(folder / MANIFEST)[:12]}"
    if not unpacked.is_dir():
        _unpack(folder, manifest, unpacked)
    paths = [str(unpacked / "packages"), os.environ.get("PYTHONPATH", "")]
    return {
        IN_USE: str(folder),
        "COMFYUI_PATH": str(locate() if os.environ.get("COMFYUI_PATH") else unpacked / "comfyui"),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "HF_HUB_OFFLINE": "1",
    }


def _read(folder: Path) -> Manifest:
    try:
        manifest = Manifest(**json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"{folder} has no readable {MANIFEST} ({error}). {_REMAKE}.") from None
    for name, expected in manifest.sha256.items():
        if not (folder / name).is_file() or sha256_of(folder / name) != expected:
            raise SetupError(f"{folder / name} is missing or damaged. Copy the whole bundle again.")
    return manifest


def _check_python(folder: Path, manifest: Manifest) -> None:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    otherwise = "pass --no-bundle to build an environment from a package index"
    if manifest.platform != this_platform():
        raise SetupError(f"{folder} is for {manifest.platform}, and this is {this_platform()}: {otherwise}.")
    if manifest.python != version:
        raise SetupError(
            f"{folder} is for Python {manifest.python}, and this is {version}. "
            f"{_REMAKE} with --python {version}, or {otherwise}."
        )
    missing = [name for name in manifest.expects if not _is_installed(name)]
    if missing:
        raise SetupError(
            f"{sys.executable} lacks {', '.join(missing)}, which the bundle leaves out. Use the Python that "
            f"has torch, bundle small packages with scripts/gpu_bundle.py --add NAME, or {otherwise}."
        )


def _is_installed(name: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=name))


def _unpack(folder: Path, manifest: Manifest, unpacked: Path) -> None:
    """It appears whole or not at all."""
    try:
        unpacked.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=unpacked.parent) as scratch:
            partial = Path(scratch, "bundle")
            # Pythons from before the filter was added do not take the argument.
            safely = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}
            shutil.unpack_archive(folder / COMFYUI_ARCHIVE, partial / "comfyui", **safely)  # type: ignore[arg-type]
            for name in manifest.sha256.keys() - {COMFYUI_ARCHIVE}:
                shutil.unpack_archive(folder / name, partial / "packages", "zip")
            partial.rename(unpacked)
    except (OSError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError) as error:
        raise SetupError(f"{folder} could not be unpacked into {unpacked.parent}: {error}") from None
    if sys.dont_write_bytecode:  # every server would compile it anew
        compileall.compile_dir(unpacked, quiet=2)
