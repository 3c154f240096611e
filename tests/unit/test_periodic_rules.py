from datetime import UTC, datetime, timedelta

import pytest

from tests.harness.jobs import Scripted
from tidings import DeclarationError, Periodic

JOB = Scripted(script=[])


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def ticks(cron, start, count):
    periodic, found = Periodic(JOB, cron=cron, zone="America/New_York"), [utc(start)]
    for _ in range(count):
        found.append(periodic.next_run(found[-1], found[-1] + timedelta(seconds=1)))
    return [f"{tick:%d %H:%M}" for tick in found[1:]]


def test_a_daily_job_runs_once_on_the_night_that_the_clocks_go_back():
    assert ticks("30 1 * * *", "2026-10-31 00:00", 3) == ["31 05:30", "01 05:30", "02 06:30"]
    assert ticks("30 1 * * *", "2026-11-01 06:15", 1) == ["02 06:30"]


def test_a_daily_job_still_runs_on_the_night_that_skips_its_time():
    assert ticks("30 2 * * *", "2026-03-07 00:00", 3) == ["07 07:30", "08 07:00", "09 06:30"]


def test_an_hourly_job_runs_in_both_of_the_repeated_hours():
    assert ticks("0 * * * *", "2026-11-01 04:30", 3) == ["01 05:00", "01 06:00", "01 07:00"]


def test_an_interval_keeps_its_phase_however_late_a_tick_is_handled():
    hourly = Periodic(JOB, every=timedelta(hours=1))
    assert hourly.next_run(utc("2030-01-01 00:10"), utc("2030-01-01 05:30")) == utc(
        "2030-01-01 06:10"
    )


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"every": timedelta(0)},
        {"every": timedelta(1), "cron": "* * * * *"},
        {"cron": "61 * * * *"},
        {"cron": "0 0 30 2 *"},
        {"cron": "* * * * *", "zone": "Mars/Olympus"},
    ],
)
def test_a_rule_that_cannot_work_is_refused(rule):
    with pytest.raises(DeclarationError, match=r"shop\.scripted"):
        Periodic(JOB, **rule)
