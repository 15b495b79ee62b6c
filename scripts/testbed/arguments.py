"""Command-line value types for the demo and the benchmarks."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path


def whole_number(least: int = 1, multiple_of: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least or int(text) % multiple_of:
            kind = "a whole number" if multiple_of == 1 else f"a multiple of {multiple_of}"
            raise ArgumentTypeError(f"needs {kind} from {least} up, not {text!r}")
        return int(text)

    return parse


def safetensors_file(text: str) -> Path:
    # Links stay unresolved: a download cache points them at files that have no suffix.
    path = Path(text).expanduser().absolute()
    if not path.is_file():
        raise ArgumentTypeError(f"there is no file {path}")
    if path.suffix.lower() not in (".safetensors", ".sft"):
        raise ArgumentTypeError(f"{path.name} is not a .safetensors file")
    return path


def readable_file(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    if path.is_dir():
        raise ArgumentTypeError(f"{path} is a folder; name one file in it")
    try:
        path.open("rb").close()
    except FileNotFoundError:
        raise ArgumentTypeError(f"there is no file {path}; check the name") from None
    except OSError as error:
        raise ArgumentTypeError(
            f"{path} cannot be opened ({error.strerror}); name a file you can read"
        ) from None
    return path
