"""Sizes are bytes everywhere inside; these are for the edges."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def size_text(size_bytes: float) -> str:
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    if size_bytes >= MIB:
        return f"{size_bytes / MIB:.0f} MiB"
    return f"{size_bytes / KIB:.0f} KiB"
