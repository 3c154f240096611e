import json
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.faults.checker import Committed, History, Seen, check
from tests.faults.nemesis import KINDS
from tests.harness.system import ROOT

A1, A2, B1 = Seen("a1", "t/a", "1"), Seen("a2", "t/a", "2"), Seen("b1", "u/a", "3")
CLEAN = History(
    committed=[
        *(Committed("a1", "t/a", "r", 1), Committed("bad", "t/a", "r", 2, poisoned=True)),
        *(Committed("a2", "t/a", "r", 3), Committed("b1", "u/a", "r", 1)),
    ],
    streams=[A1, A2, B1],
    hooked_owners=["t/a"],
    webhooks=[A2, A1, A1],
    subscriber=[B1, A2, A1],
    dead_letters=["bad"],
)


@pytest.mark.parametrize(
    ("doctored", "kinds"),
    [
        ({}, []),
        ({"streams": [A1, B1]}, ["lost"]),
        ({"webhooks": [A1]}, ["lost"]),
        ({"subscriber": [A1, A2]}, ["lost"]),
        ({"streams": [A1, A2, B1, Seen("rolled back", "t/a", "4")]}, ["never committed"]),
        ({"webhooks": [A1, A2, Seen("bad", "t/a", "4")]}, ["never committed"]),
        ({"streams": [A1, A2, A2, B1]}, ["twice"]),
        ({"subscriber": [A1, A2, B1, B1]}, ["twice"]),
        ({"streams": [A1, A2, B1._replace(owner="t/a")]}, ["wrong owner"]),
        ({"webhooks": [A1, A2, B1._replace(owner="t/a")]}, ["wrong owner"]),
        ({"webhooks": [A1, A2, A1._replace(id="9")]}, ["two ids"]),
        ({"streams": [A2, A1, B1]}, ["out of order"]),
        ({"dead_letters": ["bad", "a1"]}, ["healthy dead letter"]),
        ({"dead_letters": []}, ["poison not dead"]),
        (
            {"resets": ["t/a"], "undrained": ["x"], "crashes": ["x"]},
            ["reset", "undrained", "crash"],
        ),
    ],
)
def test_the_checker_finds_what_was_doctored_and_nothing_else(doctored, kinds):
    assert [*check(replace(CLEAN, **doctored))] == kinds


@pytest.mark.timeout(400)
def test_every_promise_holds_through_one_fault_of_each_kind(tmp_path):
    report = tmp_path / "faults.json"
    command = [sys.executable, "-m", "tests.faults", "--quick", "1", "--json", report]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    [found] = json.loads(report.read_text())
    assert (found["violations"], set(found["faults_by_kind"])) == ({}, set(KINDS))
    assert found["events"] >= 2000
    assert set(found["events_by_source"]) == {"shop", "market", "ai", "knowledge"}
