"""A part's result file. It is saved with every addition, so a part that is cut short loses nothing."""

import json
import os
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

VIRTUAL = "VIRTUAL CARDS: a rehearsal on the CPU. No figure here says anything about a GPU."


class Status(str, Enum):
    NOT_STARTED = "not started"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    OUT_OF_TIME = "out of time"
    INTERRUPTED = "interrupted"


@dataclass
class Result:
    path: Path
    virtual_cards: bool
    machine: dict[str, Any]
    status: Status = Status.NOT_STARTED
    seconds: float = 0.0
    rows: list[dict[str, Any]] = field(default_factory=list)
    verdicts: dict[str, bool | None] = field(default_factory=dict)  # None is not judged

    @classmethod
    def load(cls, path: Path) -> "Result":
        saved = json.loads(path.read_bytes())
        del saved["source"]
        return cls(path, **saved | {"status": Status(saved["status"])})

    @property
    def source(self) -> str:
        return VIRTUAL if self.virtual_cards else f"Measured on {self.machine['card']}."

    @property
    def ok(self) -> bool:
        return self.status is Status.FINISHED and False not in self.verdicts.values()

    def save(self) -> None:
        saved = {"source": self.source, **asdict(self)}
        del saved["path"]
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(saved, indent=1), encoding="utf-8")
        os.replace(partial, self.path)

    def add(self, line: str, /, **row: Any) -> None:
        """Prints `line` and saves `row`."""
        print(f"{'[virtual] ' * self.virtual_cards}{line}", flush=True)
        self.rows.append(row)
        self.save()

    def judge(self, target: str, met: bool, timed: bool = False) -> None:
        """Virtual cards have no speed, so a timed target is not judged on them."""
        self.verdicts[target] = None if timed and self.virtual_cards else met
        self.save()

    def summary(self) -> str:
        words = {True: "met", False: "MISSED", None: "not judged"}
        lines = [f"{self.path.stem}: {self.status.value}, {self.seconds:.0f} s. {self.source}"]
        lines += [f"  {words[met]:12}{target}" for target, met in self.verdicts.items()]
        return "\n".join(lines)
