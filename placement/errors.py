"""What users read when something is wrong."""

from collections.abc import Sequence
from dataclasses import dataclass


class StagehandError(RuntimeError):
    """A fault that the user can mend. The message names the cause and the way out; a plan lists the code."""

    def __init__(self, message: str, code: str = "bad_setting") -> None:
        super().__init__(message)
        self.code = code
        self.setting: object = None  # the VRAM Config or ModelConfig to mend, if it is one

    def prefixed(self, prefix: str) -> "StagehandError":
        return StagehandError(prefix + str(self), self.code).about(self.setting)

    def about(self, setting: object) -> "StagehandError":
        """The first to name a setting knows best."""
        self.setting = self.setting or setting
        return self


@dataclass(frozen=True)
class Finding:
    """A blocker or a warning."""

    code: str
    message: str
    node_id: str | None = None


# The blockers that a user may override.
MEMORY_CODES = ("vram", "host_ram")


def status_of(blockers: Sequence[Finding]) -> str:
    if not blockers:
        return "ready"
    return "restart-required" if all(each.code == "hidden_device" for each in blockers) else "blocked"
