"""Compares what the sources committed with what arrived. It imports nothing of Tidings.

What was committed is read from the sources' business tables, and not from their outboxes.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Committed(NamedTuple):
    key: str
    owner: str
    resource: str
    number: int
    """Rises in the order of commits about the resource."""
    poisoned: bool = False
    """Written so that it must become a dead letter."""


class Seen(NamedTuple):
    key: str
    owner: str
    """Whose stream or endpoint got it, or whose the subscriber was told that it is."""
    id: str


@dataclass
class History:
    committed: list[Committed] = field(default_factory=list)
    streams: list[Seen] = field(default_factory=list)
    """In the order of arrival."""
    resets: list[str] = field(default_factory=list)
    hooked_owners: list[str] = field(default_factory=list)
    webhooks: list[Seen] = field(default_factory=list)
    subscriber: list[Seen] = field(default_factory=list)
    dead_letters: list[str] = field(default_factory=list)
    undrained: list[str] = field(default_factory=list)
    crashes: list[str] = field(default_factory=list)


def check(history):
    """The violations, by kind. Empty if every promise held."""
    found = defaultdict(list)
    healthy = {event.key: event for event in history.committed if not event.poisoned}
    hooked = set(history.hooked_owners)
    for place, seen, owed in [
        ("stream", history.streams, healthy.keys()),
        ("webhook", history.webhooks, {k for k, e in healthy.items() if e.owner in hooked}),
        ("subscriber", history.subscriber, healthy.keys()),
    ]:
        counts = Counter(each.key for each in seen)
        found["lost"] += [f"{place}: {key}" for key in owed - counts.keys()]
        found["never committed"] += [f"{place}: {key}" for key in counts.keys() - healthy.keys()]
        if place != "webhook":
            found["twice"] += [f"{place}: {key}" for key, count in counts.items() if count > 1]
        found["wrong owner"] += [
            f"{place}: {each.key} to {each.owner}"
            for each in seen
            if each.key in healthy and healthy[each.key].owner != each.owner
        ]

    ids = defaultdict(set)
    for each in (*history.streams, *history.webhooks, *history.subscriber):
        ids[each.key].add(each.id)
    found["two ids"] = [key for key, its_ids in ids.items() if len(its_ids) > 1]

    highest = {}
    for event in (healthy[each.key] for each in history.streams if each.key in healthy):
        about = event.owner, event.resource
        if event.number < highest.get(about, 0):
            found["out of order"].append(f"{event.key} after number {highest[about]}")
        highest[about] = max(event.number, highest.get(about, 0))

    poisoned = {event.key for event in history.committed if event.poisoned}
    found["healthy dead letter"] = [key for key in history.dead_letters if key not in poisoned]
    found["poison not dead"] = [*poisoned - set(history.dead_letters)]
    found |= {"reset": history.resets, "undrained": history.undrained, "crash": history.crashes}
    return {kind: sorted(cases) for kind, cases in found.items() if cases}
