"""What a later version may do to a released interface. Each function yields one line for each breakage."""

from math import inf


def lost(where, released, today):
    """Objects may gain keys. All else stays as it was."""
    if isinstance(released, dict) and isinstance(today, dict):
        yield from each_kept(where, released, today, lost)
    elif released != today or isinstance(released, bool) != isinstance(today, bool):
        yield f"{where} was {released!r}, and is {today!r}"


def each_kept(where, released, today, compare):
    for name, old in released.items():
        if name in today:
            yield from compare(f"{where} > {name}", old, today[name])
        else:
            yield f"{where} > {name} is gone"


def callable_breaks(where, released, today):
    """For a node, command or function. Its lists are in order; its flags have none."""
    for group, old in released.items():
        new, here = today[group], f"{where} > {group}"
        if isinstance(old, list):
            old, new = ({each["name"]: each for each in entries} for entries in (old, new))
            if list(new)[: len(old)] != list(old):
                yield f"{here} must begin with {list(old)}, and are {list(new)}"
        yield from each_kept(here, old, new, argument_breaks)
        for name, added in new.items():
            if name not in old and added.get("required"):
                yield f"{here} > {name} is new and required"


def argument_breaks(where, released, today):
    for key in {**released, **today}:
        old, new = released.get(key), today.get(key)
        if key in ("required", "repeats"):
            holds = bool(new) <= bool(old) if key == "required" else bool(new) >= bool(old)
        elif key == "min":
            holds = today.get(key, -inf) <= released.get(key, -inf)
        elif key == "max":
            holds = today.get(key, inf) >= released.get(key, inf)
        elif key in ("choices", "accepts"):
            holds = new is None or (old is not None and [each for each in new if each in old] == old)
        elif key == "default" and key not in released:
            holds = True
        else:
            holds = not any(lost(where, old, new))
        if not holds:
            yield f"{where}: {key} was {old!r}, and is {new!r}"


def answer_breaks(where, released, today):
    yield from lost(f"{where} > status", released["statuses"], today["statuses"])
    yield from each_kept(where, released["types"], today["types"], type_breaks)
    for path, words in released["words"].items():
        now = today["words"].get(path, [])
        yield from (
            f"{where} > {path} no longer says {word!r}, only {now}" for word in words if word not in now
        )


def type_breaks(where, released, today):
    if not set(today) <= {*released, *["integer"] * ("number" in released)}:
        yield f"{where} was {' or '.join(released)}, and is {' or '.join(today)}"
