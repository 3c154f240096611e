"""`tidings dead-letters`, `tidings replay` and `tidings dismiss`."""

import sys
from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

import typer
from msgspec import Struct

from tidings.broker.subjects import STORE
from tidings.cli import options
from tidings.cli.batches import Batch, act_on_all
from tidings.cli.options import DEFAULT_DATA_DIR, DataDir, Json, OnlyService, Token, Urls, Yes
from tidings.cli.printing import print_json, print_table, report, say
from tidings.cli.target import Target
from tidings.ops.client import OPS, CallFailed, Client
from tidings.ops.views import Items, JobRow, OutboxRow, RefusalRow

EventIds = Annotated[list[UUID] | None, typer.Argument(metavar="[EVENT_ID]...", show_default=False)]
All = Annotated[bool, typer.Option("--all", help="Every dead letter that the filters leave.")]
Receiver = Annotated[str | None, typer.Option(help="Only what was sent to this service.")]


class _Entry(Struct):
    service: str
    where: str
    event_id: UUID | None
    name: str | None
    at: datetime | None
    reason: str | None
    explanation: str | None


def dead_letters(
    service: OnlyService = None,
    limit: options.Limit = 50,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    url: Urls = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """List the newest dead letters, and what the store refused from elsewhere."""

    async def run(client: Client) -> None:
        rows, failures = await client.ask_all(
            f"{OPS}/outbox", Items[OutboxRow], state="dead_letter", limit=limit
        )
        client = client.only(rows)
        jobs, more = await client.ask_all(
            f"{OPS}/jobs", Items[JobRow], dead_letter=True, limit=limit
        )
        entries = [
            _Entry(name, "outbox", r.id, r.name, r.created_at, r.reason, r.explanation)
            for name, page in rows.items()
            for r in page.items
        ] + [
            _Entry(name, f"job {j.id}", j.event_id, j.kind, j.finished_at, j.state, j.error)
            for name, page in jobs.items()
            for j in page.items
        ]
        if STORE in rows:
            listed = {entry.event_id for entry in entries}
            page = await client.call(
                STORE, "GET", f"{OPS}/refusals", Items[RefusalRow], limit=limit
            )
            entries += [
                _Entry(
                    STORE, r.verdict, r.event_id, r.name, r.last_seen_at, r.reason, r.explanation
                )
                for r in page.items
                if r.event_id not in listed
            ]
        if json:
            print_json({"items": entries, "unreachable": [f.service for f in failures + more]})
        else:
            print_table(
                ["service", "where", "event", "name", "why"],
                [(e.service, e.where, e.event_id, e.name, _why(e)) for e in entries],
                "No dead letters.",
            )
        report(failures + more)

    Target(data_dir, url, token, service).run(run)


def replay(
    event_ids: EventIds = None,
    everything: All = False,
    since: options.Since = None,
    name: options.Name = None,
    reason: options.Reason = None,
    receiver: Receiver = None,
    service: OnlyService = None,
    yes: Yes = False,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    url: Urls = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Send again: some events, --all dead letters, or all that was confirmed --since a time."""
    if bool(event_ids) == bool(everything or since):
        raise typer.BadParameter("give event ids, or --all, or --since")
    chosen = {"name": name, "reason": reason, "receiver": receiver, "since": since}
    batches = _dead("replay", chosen)
    if not everything:
        batches = [Batch("outbox", "replay", chosen | {"state": "confirmed"})]
    Target(data_dir, url, token, service).run(
        lambda client: (
            _act_on_events(client, "replay", event_ids, receiver, json)
            if event_ids
            else act_on_all(client, batches, yes=yes, json=json)
        )
    )


def dismiss(
    event_ids: EventIds = None,
    everything: All = False,
    name: options.Name = None,
    reason: options.Reason = None,
    service: OnlyService = None,
    yes: Yes = False,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    url: Urls = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Give up on dead letters. They can still be replayed until retention removes them."""
    if bool(event_ids) == everything:
        raise typer.BadParameter("give event ids, or --all")
    batches = _dead("dismiss", {"name": name, "reason": reason})
    if not name:
        batches.append(Batch("refusals", "dismiss", {"reason": reason}))
    Target(data_dir, url, token, service).run(
        lambda client: (
            _act_on_events(client, "dismiss", event_ids, None, json)
            if event_ids
            else act_on_all(client, batches, yes=yes, json=json)
        )
    )


def _dead(action: str, chosen: dict[str, Any]) -> list[Batch]:
    batches = [Batch("outbox", action, chosen | {"state": "dead_letter"})]
    if not any(chosen.get(key) for key in ("name", "reason", "receiver")):  # Jobs have none.
        subscribers = {"dead_letter": True, "since": chosen.get("since")}
        batches.append(Batch("jobs", _for_jobs(action), subscribers))
    return batches


async def _act_on_events(
    client: Client, action: str, ids: list[UUID], receiver: str | None, json: bool
) -> None:
    """On an event's dead letters, wherever they are. One with none is replayed at its source."""
    done, missed = [], []
    silent: dict[str, CallFailed] = {}
    for event_id in ids:
        rows, failures = await client.ask_all(
            f"{OPS}/outbox", Items[OutboxRow], event_id=event_id, receiver=receiver
        )
        jobs, more = await client.only(rows).ask_all(
            f"{OPS}/jobs", Items[JobRow], event_id=event_id, dead_letter=True
        )
        silent |= {failure.service: failure for failure in failures + more}
        client = client.only(jobs)
        found = [(name, row) for name, page in rows.items() for row in page.items]
        dead_jobs = [(name, job) for name, page in jobs.items() for job in page.items]
        chosen = [(name, row) for name, row in found if row.state == "dead_letter"]
        if action == "replay" and not chosen and not dead_jobs:
            chosen = [(name, row) for name, row in found if row.receiver == (receiver or STORE)]
        for name, row in chosen:
            path = f"{OPS}/outbox/{event_id}/{action}"
            await client.call(name, "POST", path, OutboxRow, receiver=row.receiver)
        for name, job in dead_jobs:
            await client.call(name, "POST", f"{OPS}/jobs/{job.id}/{_for_jobs(action)}", JobRow)
        done += [{"event_id": event_id, "service": name} for name, _ in [*chosen, *dead_jobs]]
        missed += [] if chosen or dead_jobs else [event_id]
    if json:
        print_json({"items": done, "not_found": missed, "unreachable": [*silent]})
    for each in [] if json else done:
        say(f"{each['event_id']}: {action}ed in {each['service']}.")
    report([*silent.values()])
    if missed:
        sys.exit(f"Nothing to {action} for {', '.join(map(str, missed))}. Try `tidings trace`.")


def _for_jobs(action: str) -> str:
    return "retry" if action == "replay" else action


def _why(entry: _Entry) -> str:
    return f"{entry.reason}: {entry.explanation}" if entry.explanation else str(entry.reason)
