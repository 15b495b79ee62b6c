"""The order in which a pass needs its layers' weights.

A model that works in chunks calls a few layers over and over. Those calls are one visit to each layer, which
needs its weights brought and prepared once. A sliced pass says itself how long it holds each layer.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from ..measures import Call

MAX_OPEN_VISITS = 3  # the layers of a gated feed-forward


@dataclass
class Visit:
    layer: str
    start: int  # the operations of the pass before its first call
    end: int  # and at the end of its last
    calls: int = 1
    beside: set[str] = field(default_factory=set)  # the layers that keep their weights meanwhile
    is_held: bool = False


def visits_of(
    calls: Iterable[Call], layers: Container[str], open_visits: int = MAX_OPEN_VISITS
) -> list[Visit]:
    """The visits to those layers, in the order in which they begin."""
    visits: list[Visit] = []
    recent: dict[str, Visit] = {}
    held: dict[str, Visit] = {}
    done = 0
    for call in calls:
        if call.layer in held:
            held[call.layer].end = done + call.operations
            if not call.holds:
                del held[call.layer]
        elif call.layer in layers and call.holds:
            held[call.layer] = Visit(call.layer, done, done + call.operations, 1, set(held), True)
            visits.append(held[call.layer])
        elif call.layer in layers:
            if visit := recent.get(call.layer):
                names = list(recent)
                visit.beside.update(names[names.index(call.layer) + 1 :])
                del recent[call.layer]
                visit.end = done + call.operations
                visit.calls += 1
            else:
                visit = Visit(call.layer, done, done + call.operations, 1, set(held))
                visits.append(visit)
            recent[call.layer] = visit
            if len(recent) > open_visits:
                del recent[next(iter(recent))]
        done += call.operations + call.operations_after
    return visits


def operations_of(calls: Iterable[Call]) -> int:
    return sum(call.operations + call.operations_after for call in calls)
