"""Prepares .gpu-bundle, with which scripts/on_gpu.py runs on an x86-64 Linux machine that has no network.

It holds the pinned ComfyUI, or the one in COMFYUI_PATH, and the wheels that a plain torch image lacks.
"""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

# This runs before any environment is built. It needs pip anyway, and pip carries `packaging`.
from pip._vendor.packaging.requirements import InvalidRequirement, Requirement
from pip._vendor.packaging.utils import canonicalize_name

from testbed import bundle
from testbed.comfyui import CACHE, ROOT, SetupError, locate

MIB = 1 << 20
MOST_BYTES = 60 * MIB
MOST_WITH_REPOSITORY_BYTES = 64 * MIB
IN_THE_IMAGE = {
    *("torch", "torchvision", "torchaudio", "numpy", "scipy", "einops", "pillow", "nvidia-ml-py"),
    *("transformers", "tokenizers", "safetensors", "sentencepiece", "aiohttp", "yarl", "requests"),
    *("pyyaml", "tqdm", "psutil", "filelock", "packaging", "markupsafe", "typing-extensions", "pytest"),
}
# The editor, and nodes that nothing here uses. ComfyUI starts without them.
UNUSED = {
    *("comfyui-frontend-package", "comfyui-workflow-templates", "comfyui-embedded-docs"),
    *("kornia", "spandrel", "pyopengl", "comfy-angle"),
}
# With its CUDA kernels it takes 56 MiB. Its pure Python wheel computes with torch's, for stock and Stagehand.
PURE_PYTHON = {"comfy-kitchen"}
FOR_THE_TESTS = ("pytest", "filelock", "requests")
# In ComfyUI's folder: the user's own files, and what a server does not import.
NOT_CODE = {"models", "input", "output", "temp", "user", "custom_nodes", "tests", "tests-unit", "blueprints"}
TOP_LEVEL_FILES = ("*.py", "requirements.txt", "alembic.ini", "pyproject.toml", "LICENSE")
# pip takes each tag literally. glibc 2.28 is the oldest that torch's own wheels run on.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def python_version(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9]\d", text):
        raise argparse.ArgumentTypeError(f"needs a version from 3.10 up, such as 3.12, not {text!r}")
    return text


def requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise argparse.ArgumentTypeError(f"needs a package, such as einops==0.8.1, not {text!r}") from None


def requirements_in(path: Path) -> list[Requirement]:
    lines = (line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8").splitlines())
    try:
        return [Requirement(line) for line in lines if line]
    except InvalidRequirement as error:
        raise SetupError(f"{path} has a line that is not a plain requirement. Remove it: {error}") from None


def archive_comfyui(comfyui: Path, archive: Path) -> None:
    files = [path for pattern in TOP_LEVEL_FILES for path in comfyui.glob(pattern)]
    for folder in comfyui.iterdir():
        is_environment = (folder / "pyvenv.cfg").exists()
        if folder.is_dir() and not (folder.name in NOT_CODE or folder.name[0] == "." or is_environment):
            files += [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    size_bytes = total_bytes(files)
    if size_bytes > 10 * MOST_BYTES:  # it would take minutes to compress, and still not fit
        raise SetupError(
            f"{comfyui} holds {size_bytes / MIB:,.0f} MiB beside its models, too much for a bundle. "
            "Set COMFYUI_PATH to a clean checkout, or unset it to use the pinned ComfyUI."
        )
    with tarfile.open(archive, "w:xz", dereference=True) as tar:
        for path in sorted(files):
            tar.add(path, path.relative_to(comfyui).as_posix())


def download_wheels(wanted: Sequence[Requirement], present: set[str], python: str, folder: Path) -> set[str]:
    """Downloads `wanted` and what those need, and returns the names that were left to the image.

    pip's own resolver would fetch torch, and would read markers for this machine in place of that one.
    """
    markers = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "extra": "",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": "x86_64",
        "os_name": "posix",
    }
    seen = set(UNUSED)
    while wanted:
        batch = []
        applying = [each for each in wanted if each.marker is None or each.marker.evaluate(markers)]
        for each in applying:
            if canonicalize_name(each.name) not in seen | present:
                batch.append(each)
        seen.update(canonicalize_name(each.name) for each in applying)
        before = set(folder.glob("*.whl"))
        pure = [each for each in batch if canonicalize_name(each.name) in PURE_PYTHON]
        pip_download(pure, python, ["any"], folder)
        pip_download([each for each in batch if each not in pure], python, PLATFORMS, folder)
        wanted = [each for wheel in set(folder.glob("*.whl")) - before for each in needs_of(wheel)]
    return seen & present


def pip_download(wanted: Sequence[Requirement], python: str, platforms: Sequence[str], folder: Path) -> None:
    if not wanted:
        return
    requirements = [f"{each.name}{each.specifier}" for each in wanted]  # pip would read the markers again
    options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
    target = [f"--python-version={python}", *(f"--platform={each}" for each in platforms)]
    command = [sys.executable, "-m", "pip", "download", *options, *target, "--dest", str(folder)]
    if subprocess.run([*command, *requirements]).returncode:
        raise SetupError(
            f"pip could not download {', '.join(requirements)} for Python {python}. "
            "Fix the cause that it gives above, then run again."
        )


def needs_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        info = next(each for each in zipfile.Path(archive).iterdir() if each.name.endswith(".dist-info"))
        return [Requirement(each) for each in importlib.metadata.PathDistribution(info).requires or ()]


def total_bytes(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.is_file())


def repository_bytes() -> int:
    """Of the files that git does not ignore. Without git, of those outside hidden folders."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        names = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, encoding="utf-8").stdout
    except (OSError, subprocess.CalledProcessError):
        return total_bytes([*ROOT.glob("*"), *ROOT.glob("[!.]*/**/*")])
    return total_bytes(ROOT / name for name in names.split("\0"))


def check_size(folder: Path, beside_bytes: int) -> None:
    files = sorted(folder.iterdir(), key=lambda path: -path.stat().st_size)
    size_bytes, room_bytes = total_bytes(files), min(MOST_BYTES, MOST_WITH_REPOSITORY_BYTES - beside_bytes)
    if size_bytes > room_bytes:
        largest = ", ".join(f"{path.name} ({path.stat().st_size / MIB:.1f})" for path in files[:3])
        raise SetupError(
            f"the bundle would take {size_bytes / MIB:.1f} MiB. It may take {MOST_BYTES // MIB}, and "
            f"{MOST_WITH_REPOSITORY_BYTES // MIB} together with the repository's {beside_bytes / MIB:.1f}. "
            f"Its largest files are {largest}. Name a package that the machine has with --has, unset "
            "COMFYUI_PATH to use the pinned ComfyUI, or move large files out of the repository."
        )


def build(python: str, added: Sequence[Requirement], has: Sequence[Requirement]) -> None:
    """An earlier bundle stays until the new one is whole and fits."""
    comfyui = locate()
    wanted = [*requirements_in(comfyui / "requirements.txt"), *requirements_in(ROOT / "requirements.txt")]
    wanted += [*map(Requirement, FOR_THE_TESTS), *added]
    present = IN_THE_IMAGE | {canonicalize_name(each.name) for each in has}
    present -= {canonicalize_name(each.name) for each in added}
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        folder = Path(scratch, "bundle")
        folder.mkdir()
        print(f"Packing {comfyui}, and downloading wheels for Python {python}", flush=True)
        archive_comfyui(comfyui, folder / bundle.COMFYUI_ARCHIVE)
        expects = download_wheels(wanted, present, python, folder)
        hashes = {path.name: bundle.sha256_of(path) for path in sorted(folder.iterdir())}
        bundle.Manifest(python, "Linux x86_64", sorted(expects), hashes).save(folder)
        check_size(folder, repository_bytes())
        shutil.rmtree(bundle.FOLDER, ignore_errors=True)
        shutil.move(folder, bundle.FOLDER)
    for name in hashes:
        print(f"{total_bytes([bundle.FOLDER / name]) / MIB:6.1f}  {name}")
    print(f"{total_bytes(bundle.FOLDER.iterdir()) / MIB:6.1f}  MiB in {bundle.FOLDER}")
    print(f"The machine must have {', '.join(sorted(expects))}.")
    print("Copy the repository there with that folder, and run python scripts/on_gpu.py")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--python", type=python_version, default="3.12", help="that machine's (default %(default)s)")
    add("--add", type=requirement, action="append", default=[], metavar="NAME", help="a package it lacks")
    add("--has", type=requirement, action="append", default=[], metavar="NAME", help="a package to leave out")
    options = parser.parse_args(arguments)
    try:
        build(options.python, options.add, options.has)
    except SetupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
