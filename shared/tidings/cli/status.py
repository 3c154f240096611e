"""`tidings status`."""

import typer

from tidings.cli.options import DEFAULT_DATA_DIR, DataDir, Json, Token, Urls
from tidings.cli.printing import print_json, print_table, say, text
from tidings.cli.target import Target
from tidings.ops.alerts import duration
from tidings.ops.client import OPS
from tidings.ops.views import Overview

_HEADINGS = [
    *("service", "state", "waiting", "oldest", "unconfirmed", "lag", "dead"),
    *("jobs waiting", "running", "discarded"),
]


def status(
    data_dir: DataDir = DEFAULT_DATA_DIR, url: Urls = None, token: Token = None, json: Json = False
) -> None:
    """Show each service's backlog and alerts. The exit status is 1 if there is an alert."""
    overviews, failures = Target(data_dir, url, token).run(
        lambda client: client.ask_all(f"{OPS}/overview", Overview)
    )
    alerts = [
        (f.service, "not_allowed" if f.status in (401, 403) else "service_down", f.detail)
        for f in failures
    ]
    rows = [[name, text(code, "red")] for name, code, _ in alerts]
    alerts += [(name, a.code, a.summary) for name, o in overviews.items() for a in o.alerts]
    if json:
        keys = ("service", "code", "summary")
        listed = [dict(zip(keys, alert, strict=True)) for alert in alerts]
        print_json({"ok": not alerts, "alerts": listed, "services": overviews})
    else:
        print_table(_HEADINGS, [*map(_row, overviews.values()), *rows])
        say("")
        for name, overview in overviews.items():
            for pattern in overview.unmatched_subscriptions:
                say(f"{name} subscribes to {pattern}, which matches no known event.", "yellow")
        alert_rows = [(name, text(code, "red"), summary) for name, code, summary in alerts]
        print_table(["service", "alert", "why"], alert_rows, "No alerts.")
    raise typer.Exit(bool(alerts))


def _row(overview: Overview) -> list[object]:
    def count(number: int) -> str:
        return f"{'~' * (number > overview.exact_up_to)}{number:,}"

    outbox, jobs = overview.outbox, overview.jobs.states
    ages = [outbox.oldest_waiting_seconds, outbox.oldest_unconfirmed_seconds]
    oldest = max((age for age in ages if age is not None), default=None)
    return [
        overview.service,
        text("alert", "red") if overview.alerts else text("ok", "green"),
        count(outbox.waiting),
        None if oldest is None else duration(oldest),
        count(outbox.unconfirmed),
        overview.consumers[0].pending if overview.consumers else None,
        count(outbox.states["dead_letter"]),
        count(jobs["pending"] + jobs["retryable"]),
        count(jobs["running"]),
        count(jobs["discarded"]),
    ]
