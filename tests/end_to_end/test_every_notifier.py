"""One real controller with every type of notifier, through an outage, a crash, a recovery, a refusal and a drill."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.clusters.alertmanager import Alertmanager
from tests.end_to_end.running import PATIENCE, ROOT, xid
from tests.standins.github import GitHub
from tests.standins.jira import Jira
from tests.standins.recorder import Recorder
from tests.standins.servicenow import ServiceNow
from tests.standins.slack import Slack
from tests.standins.tracker import SECRET

pytestmark = pytest.mark.servers

NAMES = ("<script>", "<!channel>", "@all")
MARKUP = re.compile("|".join(NAMES))


@pytest.fixture
def site(guard, tmp_path):
    """Every secret but PagerDuty's has "hunter2" in it."""
    with ExitStack() as stack:
        manager = stack.enter_context(Alertmanager(tmp_path / "alertmanager"))
        slack, switch = stack.enter_context(Slack()), stack.enter_context(Recorder())
        trackers = {
            "cloud": stack.enter_context(Jira(time.time, cloud=True)),
            "datacenter": stack.enter_context(Jira(time.time, cloud=False)),
            "github": stack.enter_context(GitHub(time.time)),
            "servicenow": stack.enter_context(ServiceNow(time.time)),
        }
        for name, text in {"secret": SECRET, "slack.url": slack.url, "beat.url": f"{switch.url}hunter2"}.items():
            (guard.folder / name).write_text(text)
        guard.desk.token = SECRET
        notify = {
            "pager": guard.config["notify"][0],
            "manager": {"type": "alertmanager", "url": manager.url.replace("//", f"//ops:{SECRET}@")},
            "chat": {"type": "slack", "url_file": "slack.url"},
            "desk": {"type": "webhook", "url": guard.desk.url, "token_file": "secret", "secret_file": "secret"},
        } | {name: one.settings() | {"on_resolve": "close"} for name, one in trackers.items()}
        guard.config |= {
            "notify": [entry | {"name": name} for name, entry in notify.items()],
            "heartbeat": {"url_file": "beat.url", "interval": "500ms"},
            "external_url": guard.url,
        }
        yield SimpleNamespace(manager=manager, slack=slack, switch=switch, trackers=trackers, channels=list(notify))
        assert [problem for one in (slack, *trackers.values()) for problem in one.violations] == []


def run(guard, *words):
    argv = [sys.executable, "-m", "healthguard", *words, "--controller", guard.url]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE, check=False)
    print(done.stdout, done.stderr)
    assert "hunter2" not in done.stdout + done.stderr
    return done.returncode, done.stdout


def report(boot, events):
    signals = {"temperature": 71, "sm_clock": 1410, "sm_clock_max": 1980, "memory_used": 2**35, "util": 0.9}
    one = xid("gpu1", boot_id=boot)
    one["gpus"][0] |= {
        "model": "H100",
        "serial": "1650123",
        "signals": signals,
        "jobs": [{"id": name, "team": name, "user": name} for name in NAMES],
        "processes": [{"pid": pid, "name": name} for pid, name in enumerate(NAMES, 7)],
    }
    one["events"][0]["text"] = f"pid=7, name={' '.join(NAMES)}, GPU has fallen off the bus."
    return one if events else one | {"events": []}


def waiting(guard):
    return {one["name"] for one in guard.status()["notifiers"] if one["pending"]}


def test_every_notifier_at_once(guard, site):
    slack, trackers, down = site.slack, site.trackers, site.trackers["cloud"]

    # Jira Cloud and the heartbeat's service are down, and echo a secret. That delays nobody else.
    down.fail(503, body=SECRET.encode())
    site.switch.fail(500, body=b"POST /hunter2")
    guard.start()
    guard.post(report("first", events=True))
    guard.wait(lambda: waiting(guard) == {"cloud"}, "all but Jira Cloud to have the page")
    [alert], [page] = site.manager.alerts(), guard.pager.pages
    print(slack.shown(), json.dumps([page, alert], indent=1), trackers["github"].tickets[0].body, sep="\n\n")
    status = run(guard, "status")[1]
    assert "cloud has 1 message waiting: " in status and "heartbeat is failing: HTTP 500" in status
    explained = run(guard, "explain", "gpu1")[1]
    assert all(words in explained for words in (*NAMES, *site.channels, "1650123", "Xid 79", page["dedup_key"]))
    assert "cloud may not have it: 1 waiting: HTTP 503" in explained

    # It comes back after a crash, and gets what it missed without a wait for its search to catch up.
    guard.kill()
    down.recover()
    site.switch.recover()
    guard.start()
    guard.wait(lambda: site.switch.received and not waiting(guard), "Jira Cloud to catch up")
    tickets = {name: one.tickets[0] for name, one in trackers.items()}
    arrived = [(slack.shown(), slack.links), page, alert, *guard.desk.received, *(one.body for one in tickets.values())]
    for text in (str(one).replace("\\u200b", "").replace("\u200b", "") for one in arrived):
        assert all(words in text for words in (*NAMES, "gpu1", "1650123", "Xid 79", "1410", guard.url)), text
    assert not MARKUP.search(" ".join(trackers[name].live(one.body) for name, one in tickets.items()))
    assert not re.search("<!channel>|@all", str(alert["annotations"]))

    # A reboot mends the node. The webhook refuses the resolve, and takes a smaller one.
    guard.desk.fail(422, times=1)
    guard.wait(lambda: guard.post(report("second", events=False)) or not guard.pager.open_alerts, "the resolve")
    guard.settle()
    print(slack.shown(), trackers["servicenow"].tickets[0].comments, sep="\n\n")
    assert all([ticket.open for ticket in one.tickets] == [False] for one in trackers.values())
    assert (len(guard.pager.pages), site.manager.alerts()) == (1, [])
    assert slack.shown().startswith("*Resolved:*") and "it was repaired" in slack.shown()
    assert not any("what to do" in str(ticket.comments[-1]) for ticket in tickets.values())
    status = run(guard, "status")[1]
    assert "WARNING" not in status and "taken once it was smaller" in guard.log()
    assert guard.desk.received[-1]["status"] == "resolved" and guard.desk.received[-1]["omitted"]
    metrics = guard.request("GET", "/metrics")[1].decode()
    refused = re.findall(r'^healthguard_notifications_refused\{.*notifier="(\w+)".* 1\.0$', metrics, re.MULTILINE)
    assert refused == []
    assert run(guard, "explain", "gpu1")[1].startswith("gpu1 is not kept out")

    code, record = run(guard, "drill", "--rule", "fatal-xid", "--gap", "0")
    print(slack.shown(-2), slack.shown(), trackers["servicenow"].tickets[-1].body, sep="\n\n")
    assert code == 0 and all(f"{channel}: delivered\n" in record for channel in site.channels)
    for one in trackers.values():
        assert [("TEST" in ticket.title, ticket.open) for ticket in one.tickets] == [(False, False), (True, False)]
    assert (len(guard.pager.pages), guard.pager.open_alerts, site.manager.alerts()) == (2, {}, [])
    assert "TEST" in slack.shown() and slack.mentions == []

    assert guard.stop() == 0
    written = metrics + "".join(path.read_text() for path in guard.folder.glob("run-*.log"))
    assert "hunter2" not in written and guard.pager.routing_key not in written
