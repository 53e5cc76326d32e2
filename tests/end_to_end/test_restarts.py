"""The real controller under kill -9, and with a clock that jumps. Only that process's own `time.time` is changed."""

import itertools
import sqlite3
import time
from contextlib import closing

import pytest

from tests.end_to_end.running import xid

YEAR = 365 * 86_400
WARM = {"name": "warm", "when": "avg(temperature[1s]) > 80", "for": "8s", "severity": "ticket"}
ERRORS = {"name": "errors", "when": "increase(ecc_correctable[4s]) > 50", "clear": "250ms", "severity": "ticket"}
FLAKY = {"name": "flaky", "xid": [31], "clear": "1h", "severity": "ticket"}
JUMPING = """
import pathlib, time
real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: real() + float(offset.read_text())
"""


@pytest.fixture
def set_clock(tmp_path, monkeypatch):
    """Sets how far ahead the clock of the controllers that are started from now on is."""

    def set_ahead(seconds):
        (tmp_path / "offset.new").write_text(str(seconds))
        (tmp_path / "offset.new").replace(tmp_path / "offset")

    set_ahead(0)
    (tmp_path / "sitecustomize.py").write_text(JUMPING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return set_ahead


def send(guard, node, **signals):
    """Returns the node's rules."""
    guard.post({"node": node, "gpus": [{"uuid": f"GPU-{node}", "index": 0, "signals": signals}]})
    return guard.rules(node)


def stored_timers(guard):
    with closing(sqlite3.connect(guard.state / "healthguard.db")) as database:
        return database.execute("SELECT count(*) FROM records WHERE kind = 'timer' AND key LIKE 'for %'").fetchone()[0]


def test_kill_9_loses_no_timer_and_releases_nothing_early(guard):
    guard.write_rules(WARM, ERRORS)
    guard.start()
    errors = itertools.count(0, 100)

    def failing():
        return "errors" in send(guard, "gpu2", ecc_correctable=next(errors))

    def warm_and_failing():
        return failing() and send(guard, "gpu1", temperature=85)

    guard.wait(failing, "errors to be found")
    guard.wait(lambda: warm_and_failing() or stored_timers(guard), "the timer to be stored")
    guard.kill()
    guard.start()
    assert guard.rules("gpu1") == []

    resumed = time.time()
    guard.wait(lambda: "errors" not in send(guard, "gpu2", ecc_correctable=0), "the errors to clear")
    assert time.time() >= resumed + 4
    known_again = time.time()
    guard.wait(lambda: send(guard, "gpu1", temperature=85), "the timer to end")
    # A timer that started over would have taken the whole `for` since then.
    assert guard.node("gpu1")["findings"][0]["opened"] < known_again + 8


def test_a_clock_that_jumps_releases_nothing_and_silences_no_node(guard, set_clock):
    guard.write_rules(FLAKY)
    guard.start(stale_after="1m")
    send(guard, "gpu2", temperature=50)
    guard.post(xid("gpu1", 31))

    def unmoved():
        guard.settle()
        time.sleep(0.6)
        assert "flaky" in guard.rules("gpu1") and guard.rules("gpu2") == []

    for jumps, ahead in enumerate((YEAR, -YEAR), 1):
        set_clock(ahead)
        guard.wait(lambda jumps=jumps: guard.log().count("the machine's clock was set") == jumps, "the jump to be seen")
        unmoved()
    set_clock(YEAR)
    guard.restart()
    unmoved()

    set_clock(-YEAR)
    guard.restart()
    assert "stored times were moved back" in guard.log()
    unmoved()
    guard.write_rules(FLAKY | {"clear": "1s"})
    guard.wait(lambda: "flaky" not in guard.rules("gpu1"), "a finding from the future to clear")
