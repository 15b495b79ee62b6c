"""Whether a stage or a run fits, in one word."""

from collections.abc import Iterable
from enum import Enum


class Verdict(Enum):
    """From the mildest. What is known to be too large says more than what is not known."""

    FITS = "fits"
    TIGHT = "tight"  # it takes memory that should stay free
    UNKNOWN = "unknown"
    UNLIKELY = "unlikely"  # the estimate exceeds what there is
    BLOCKED = "blocked"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda each: each.rank, default=Verdict.FITS)
