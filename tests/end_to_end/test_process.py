"""The controller's life as a process. None of this needs a scheduler."""

import json
import socket
import sqlite3
from contextlib import closing

from tests.end_to_end.running import Healthguard, xid

HOT = {"name": "hot", "when": "temperature > 80", "severity": "ticket"}


def test_sigterm_ends_it_cleanly_and_a_page_on_its_way_is_kept(guard):
    guard.pager.hang()
    guard.start()
    guard.post(xid("gpu1"))
    guard.wait(lambda: guard.pager.requests, "the page to set out")
    assert guard.stop() == 0
    assert "stopped" in guard.log().splitlines()[-1]
    guard.pager.recover()
    guard.start().settle()
    assert guard.rules("gpu1") == ["fatal-xid"] and len(guard.pager.pages) == 1


def test_without_a_secret_it_listens_on_loopback_only_and_says_so(guard):
    guard.start(listen=f"0.0.0.0:{guard.port}")
    assert "loopback only" in guard.log()
    assert "host='127.0.0.1'" in next(line for line in guard.log().splitlines() if "listening" in line)


def test_a_malformed_request_is_one_line_in_a_json_log(guard):
    guard.start("--json")
    with socket.create_connection(("127.0.0.1", guard.port), timeout=60) as client:
        client.sendall(b"GET / HTTP/1.1\r\nno colon\r\n\r\n")
        assert b" 400 " in client.recv(100)
    assert guard.stop() == 0
    assert "a request could not be served" in [json.loads(line)["event"] for line in guard.log().splitlines()]


def test_a_port_in_use_is_named_and_nothing_is_started(guard):
    with socket.create_server(("127.0.0.1", guard.port)):
        guard.launch()
        assert guard.exit_code() == 1
    assert guard.log().splitlines()[-1].startswith(f"cannot listen on 127.0.0.1:{guard.port}")


def test_a_second_controller_on_the_same_state_is_refused(guard, tmp_path):
    guard.start()
    with Healthguard(tmp_path / "second") as second:
        second.launch(state=str(guard.state))
        assert second.exit_code() == 1
        assert second.log().startswith("another controller is using the state folder")
    guard.post(xid("gpu1"))
    assert guard.rules("gpu1") == ["fatal-xid"]


def test_a_record_that_cannot_be_read_is_named_with_the_way_out(guard):
    guard.start().post(xid("gpu1"))
    guard.kill()
    with closing(sqlite3.connect(guard.state / "healthguard.db", isolation_level=None)) as database:
        database.execute("UPDATE records SET body = ?", [b"{torn"])
    guard.launch()
    assert guard.exit_code() == 1
    assert "cannot be read" in guard.log() and "move the folder aside" in guard.log()


def test_the_policy_is_followed_and_a_bad_file_leaves_the_last_good_one_running(guard):
    guard.start()
    builtin = guard.status()["rules"]
    guard.write_rules(HOT)
    guard.wait(lambda: guard.status()["rules"] == builtin + 1, "the new rule")

    guard.write_rules(HOT | {"when": "temprature > 80"})
    error = guard.wait(lambda: guard.status()["policy_error"], "the mistake")
    assert "rules.yaml:" in error and "temperature" in error
    guard.wait(lambda: "the last good policy keeps running" in guard.log(), "the complaint")
    assert b'healthguard_policy_ok{cluster="train"} 0.0' in guard.request("GET", "/metrics")[1]
    guard.post({"node": "gpu1", "gpus": [{"index": 0, "signals": {"temperature": 85}}]})
    guard.wait(lambda: guard.desk.received, "the ticket")

    guard.write_rules(HOT | {"enabled": False}, HOT | {"name": "hotter", "when": "temperature > 90"})
    guard.wait(lambda: guard.desk.received[-1]["status"] == "resolved", "the old rule's finding to be retired")
    assert guard.status()["policy_error"] is None


def test_a_locked_database_is_paged_about_and_nothing_is_lost(guard):
    guard.start().settle()
    with closing(sqlite3.connect(guard.state / "healthguard.db", timeout=60, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert guard.request("POST", "/v1/reports", xid("gpu1"))[0] == 503
        guard.wait(lambda: guard.pager.pages, "the page")
        assert list(guard.pager.open_alerts) == ["train-store"]
    guard.wait(lambda: len(guard.pager.pages) == 2 and "train-store" not in guard.pager.open_alerts, "the recovery")
    assert "Xid 79" in guard.pager.pages[1]["payload"]["summary"]
