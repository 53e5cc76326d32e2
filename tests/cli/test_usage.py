import csv
import io
import json

import msgspec
import pytest

from healthguard.features.usage.query import team_usage
from healthguard.model.report import Job
from tests.accounting.test_accounting import BUSY, AccountedWorld, run
from tests.core.world import HOUR


@pytest.fixture
def counted(monkeypatch):
    world = AccountedWorld()
    run(world, 30, ([Job("1", "=cmd()\x1b[2J")], BUSY), ([Job("2")], {"util": 1}))
    answer = team_usage(world.usage.accountant, world.now - HOUR, world.now, world.now)
    monkeypatch.setattr("healthguard.terminal.client.ask", lambda *_, **__: msgspec.json.encode(answer))


def test_the_table_says_what_is_covered(cli, counted):
    out = cli("usage").out
    assert "30m (50%) is covered" in out
    assert "(no team)" in out
    assert "\x1b" not in out


def test_the_csv_holds_no_formula(cli, counted):
    first, second = csv.DictReader(io.StringIO(cli("usage", "--csv").out))
    assert first["team"].startswith("'=cmd()")
    assert (first["effective"], second["effective"], second["covered_seconds"]) == ("0.5", "", "1800.0")


def test_json_has_null_for_no_team(cli, counted):
    assert json.loads(cli("usage", "--json").out)["teams"][1]["team"] is None
