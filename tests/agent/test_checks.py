import sys
import threading
from pathlib import Path

import pytest

from healthguard.agent.checks import UNKNOWN, SiteCheck
from healthguard.agent.sampler import Sampler
from healthguard.agent.settings import SiteCheckOptions
from tests.clusters.processes import wait_for


def result_of(command, **more):
    check = SiteCheck(SiteCheckOptions("x", command, **more), lambda: None)
    check.run()
    return check.result()


def sh(script, *words):
    return ["sh", "-c", script, "sh", *map(str, words)]


@pytest.mark.parametrize(
    ("command", "codes", "expected"),
    [
        (sh("echo; echo fine; echo more"), {}, (0, "fine")),
        (sh("echo bad >&2; exit 1"), {}, (1, "bad")),
        (sh("exit 1"), {"1": 2}, (2, "exit code 1")),
        (sh("echo noise >&2; printf 'a\\033b'; exit 2"), {}, (2, "a b")),
        (sh("exit 3"), {}, (UNKNOWN, "exit code 3")),
        (sh("exit 127"), {}, (UNKNOWN, "exit code 127")),
        (sh("kill -9 $$"), {}, (UNKNOWN, "killed by signal 9")),
        (["/absent"], {}, (UNKNOWN, "cannot start /absent: No such file or directory")),
        (["/absent"], {"error": 1}, (1, "cannot start /absent: No such file or directory")),
        (["echo", "$(false); x"], {}, (0, "$(false); x")),
        ([sys.executable, "-c", "print('x' * 10**7)"], {}, (0, "x" * 497 + "...")),
        (sh("sleep 2 & echo left one running"), {}, (0, "left one running")),
    ],
)
def test_outcomes(command, codes, expected):
    assert result_of(command, exit_codes=codes) == expected


def running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_a_time_out_is_unknown_unless_mapped_and_kills_the_group(tmp_path):
    command = sh('sleep 100 & echo $! > "$1"; wait', tmp_path / "pid")
    assert result_of(command, timeout=1) == (UNKNOWN, "timed out after 1s")
    wait_for(lambda: not running(int((tmp_path / "pid").read_text())), "its child to end")
    assert result_of(["sleep", "100"], timeout=0.05, exit_codes={"timeout": 2}).status == 2


def test_only_a_change_is_news_and_a_result_stands_until_it_is_overdue(tmp_path):
    now, news = [0], []
    check = SiteCheck(
        SiteCheckOptions("x", ["test", "-e", str(tmp_path / "up")]), lambda: news.append(1), lambda: now[0]
    )
    assert check.result() is None
    check.run()
    check.run()
    (tmp_path / "up").touch()
    check.run()
    now[0] = 90
    assert (len(news), check.result().status) == (2, 0)
    now[0] = 100
    assert check.result().status == UNKNOWN


def test_a_reading_is_handed_out_once_and_a_late_one_asks_for_its_own_report():
    answer, late = threading.Event(), threading.Event()
    sampler = Sampler(lambda: answer.wait() and "reading", 60, late.set)
    threading.Thread(target=sampler.run_once, daemon=True).start()
    sampler.ask()
    sampler.wait(0)
    assert sampler.take() is None
    answer.set()
    assert late.wait(30)
    assert [sampler.take(), sampler.take()] == ["reading", None]


def test_a_stale_reading_is_dropped():
    sampler = Sampler(lambda: "reading", -1, lambda: None)
    sampler.ask()
    sampler.run_once()
    assert sampler.take() is None
