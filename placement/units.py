"""Sizes are bytes everywhere inside; these are for the edges."""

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
    return f"{max(size_bytes, 0) / KIB:.0f} KiB"
