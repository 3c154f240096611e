"""Tables and JSON. Whatever came from a service is printed as text, never as markup or controls."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from tidings.ops.client import CallFailed

_UNBOUNDED = 1000
_WHOLE = {"id", "event", "time", "service"}

out = Console(width=None if sys.stdout.isatty() else _UNBOUNDED, highlight=False)
err = Console(stderr=True, highlight=False, soft_wrap=True)


def text(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, datetime):
        value = f"{value:%F %T}.{value.microsecond // 1000:03}Z"
    shown = "-" if value is None else str(value)
    return Text("".join(c if c.isprintable() else " " for c in shown), style)


def say(value: object, style: str = "") -> None:
    out.print(text(value, style), soft_wrap=True)


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    columns = [Column(h.upper(), overflow="fold", no_wrap=h in _WHOLE) for h in headings]
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*map(text, row))
    if not table.row_count:
        say(empty)
    elif out.is_terminal:
        out.print(table)
    else:
        print("\n".join("".join(s.text for s in line).rstrip() for line in out.render_lines(table)))


def report(failures: Sequence["CallFailed"]) -> None:
    """Ends the command with status 1 if a service could not be asked."""
    for failure in failures:
        err.print(text(f"Left out, {failure}", "red"))
    if failures:
        sys.exit(1)
