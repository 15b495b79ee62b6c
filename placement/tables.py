"""Text in columns, for the log and the terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], aligns: str) -> str:
    """`aligns` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)
