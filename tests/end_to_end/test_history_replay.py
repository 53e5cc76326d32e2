"""A week in a real, back-filled Prometheus, through `policy replay`."""

import json
import subprocess
import sys

import pytest

from healthguard.adapters.sources.history.fetch import FEWEST_STEPS
from tests.clusters.prometheus import Prometheus, backfill
from tests.standins.exporter_history import (
    DAY,
    ECC,
    HOUR,
    POWER,
    REASONS,
    START,
    TEMPERATURE,
    UTIL,
    XID,
    History,
)

pytestmark = pytest.mark.servers

WEEK = 7 * DAY
MINUTE = 60
STEP = 2 * MINUTE
"""It halves the test's time, and puts two scrapes in each step."""
CLEAR = 10 * MINUTE
HOT = 0x20
SECOND_SEAM = (1 + 4) * FEWEST_STEPS * STEP
THIRD_SEAM = (1 + 4 + 16) * FEWEST_STEPS * STEP
"""Chunks start short, and each is four times as long as the one before."""


def week():
    """With each finding that it should give: rule, node, GPU, and about when it opens and closes."""
    history = History(5, 2, WEEK, (UTIL, TEMPERATURE, POWER, ECC, REASONS, XID))
    a, b, c, d, healthy = history.nodes
    planted = []

    at = SECOND_SEAM - 150
    history.plant(a, 1, XID, at, at + 5 * HOUR, 79)
    history.reboot(a, at + 5 * HOUR)
    planted.append(("fatal-xid", a, 1, at, at + 5 * HOUR + 4 * MINUTE))

    at = THIRD_SEAM - 7 * MINUTE
    history.plant(b, 0, REASONS, at, at + 2 * HOUR, HOT)
    history.reboot(b, at + 3 * HOUR)
    planted.append(("sustained-thermal-throttle", b, 0, at + 13 * MINUTE, at + 3 * HOUR + 4 * MINUTE))

    at = 2 * DAY
    history.plant(c, 1, ECC, at, WEEK, lambda seconds: seconds.clip(max=2 * HOUR) // 2)
    planted.append(("correctable-ecc-rate", c, 1, at + 2000, at + 3 * HOUR - 2000 + CLEAR))

    at = 3 * DAY
    history.hold(d, at, at + 5 * HOUR, "forgotten-notebook")
    history.plant(d, 0, UTIL, at, at + 5 * HOUR, 0)
    planted.append(("stranded-allocation", d, 0, at + 2 * HOUR, at + 5 * HOUR + CLEAR))

    at = 4 * DAY
    history.silence(c, at, at + HOUR)
    planted.append(("silent-telemetry", c, None, at + 15 * MINUTE, at + HOUR + MINUTE))

    at = 5 * DAY
    history.plant(a, 1, XID, at, WEEK, 79)
    planted.append(("fatal-xid", a, 1, at, at + DAY))

    # Near misses.
    history.plant(healthy, 0, XID, 0, WEEK, 79)
    history.plant(healthy, 0, REASONS, DAY, DAY + 7 * MINUTE, HOT)
    history.plant(healthy, 1, ECC, DAY, WEEK, lambda seconds: seconds // 4)
    history.plant(healthy, 1, TEMPERATURE, 2 * DAY, 2 * DAY + 3 * MINUTE, 99)
    history.plant(healthy, 0, TEMPERATURE, 2 * DAY, 3 * DAY, 2**31 - 16)
    history.plant(healthy, 0, ECC, 2 * DAY, 2 * DAY + HOUR, 9223372036854775794)
    history.hold(healthy, 3 * DAY, 3 * DAY + 4 * HOUR, "slow-to-load")
    history.plant(healthy, 0, UTIL, 3 * DAY + HOUR, 3 * DAY + HOUR + 110 * MINUTE, 0)
    history.silence(healthy, 4 * DAY, 4 * DAY + 12 * MINUTE)
    history.hold(healthy, 5 * DAY, 5 * DAY + 6 * HOUR, "")
    return history, planted


def test_a_week_replays_to_exactly_the_planted_findings(tmp_path):
    history, planted = week()
    backfill(tmp_path, history.series())
    with Prometheus(tmp_path) as prometheus:
        command = ["policy", "replay", "--prometheus", prometheus.url, "--from", "2026-01-05", "--to", "2026-01-12"]
        command += ["--step", f"{STEP}s"]
        done = subprocess.run([sys.executable, "-m", "healthguard", *command, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    findings = json.loads(done.stdout)["findings"]
    expected = [(rule, node, node if gpu is None else history.uuid(node, gpu)) for rule, node, gpu, _, _ in planted]
    assert [(one["rule"], one["node"], one["subject"]) for one in findings] == expected
    for finding, (*_, opens, closes) in zip(findings, planted, strict=True):
        assert finding["opened"] - START == pytest.approx(opens, abs=2 * STEP), finding
        assert finding["cleared"] - START == pytest.approx(closes, abs=4 * STEP), finding
