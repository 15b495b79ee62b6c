"""This machine's measured rates, kept between starts."""

import json
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import Finding
from ...planning.rates import RateBook, Sample

log = logging.getLogger(__name__)

_VERSION = 1


class RateFile:
    def __init__(self, folder: Callable[[], str]) -> None:
        self._folder = folder
        self._book: RateBook | None = None
        self._is_saved, self._is_deaf = True, False
        self._lock = threading.RLock()
        self._used: set[str] = set()
        self.warnings: tuple[Finding, ...] = ()

    @property
    def path(self) -> Path:
        # ComfyUI serves each user's folder, but none whose name begins so.
        return Path(self._folder(), "__stagehand", "rates.json")

    @property
    def book(self) -> RateBook:
        with self._lock:
            if self._book is None:
                self._book = self._read()
            return self._book

    def add(self, samples: Mapping[str, Sample]) -> None:
        with self._lock:
            if samples and not self._is_deaf:
                self._book, self._is_saved, self.warnings = self.book.with_samples(samples), False, ()

    def is_first_use(self, key: str) -> bool:
        """In this process."""
        is_first = key not in self._used
        self._used.add(key)
        return is_first

    @contextmanager
    def deaf(self) -> Iterator[None]:
        """Takes no samples meanwhile."""
        self._is_deaf = True
        try:
            yield
        finally:
            self._is_deaf = False

    def save(self) -> None:
        with self._lock:
            if self._is_saved:
                return
            self._is_saved, draft = True, self.path.with_suffix(f".{os.getpid()}.tmp")
            try:
                draft.parent.mkdir(parents=True, exist_ok=True)
                draft.write_text(json.dumps({"version": _VERSION, "samples": self.book.samples}))
                draft.replace(self.path)
            except OSError as error:
                log.warning("Stagehand: this machine's rates last only until ComfyUI ends: %s", error)

    def _read(self) -> RateBook:
        try:
            saved = json.loads(self.path.read_bytes())
            samples = {key: Sample(*map(float, each)) for key, each in saved["samples"].items()}
            if saved["version"] == _VERSION and all(
                0 < x < math.inf for each in samples.values() for x in each
            ):
                return RateBook(samples)
        except (FileNotFoundError, NotADirectoryError):
            return RateBook()
        except (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
            pass
        aside = self.path.with_suffix(".damaged")
        with suppress(OSError):
            self.path.replace(aside)
        message = (
            f"The file of this machine's rates cannot be read, and is set aside as {aside.name}. "
            "The next run measures them again."
        )
        log.warning("Stagehand: %s", message)
        self.warnings = (Finding("bad_rates", message),)
        return RateBook()
