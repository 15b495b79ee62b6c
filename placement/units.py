"""Sizes are bytes everywhere inside; these are for the edges."""

import math

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40


def mb(size_bytes: float) -> float:
    return round(size_bytes / MIB, 1)


def size_text(size_bytes: float) -> str:
    if size_bytes >= TIB:
        return f"{size_bytes / TIB:,.1f} TiB"
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    if size_bytes >= MIB:
        return f"{size_bytes / MIB:.0f} MiB"
    return f"{math.ceil(size_bytes / KIB)} KiB" if size_bytes > 0 else "nothing"


def compared_sizes(first_bytes: float, second_bytes: float) -> tuple[str, str]:
    """Two sizes as text, in a smaller unit if they would otherwise look the same."""
    first, second = size_text(first_bytes), size_text(second_bytes)
    if first == second and min(first_bytes, second_bytes) >= MIB:
        return f"{first_bytes / MIB:,.1f} MiB", f"{second_bytes / MIB:,.1f} MiB"
    return first, second


def time_text(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
