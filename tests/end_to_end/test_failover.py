"""Two controllers on a real PostgreSQL, which share a pager and a real Kubernetes API server."""

import signal
import subprocess
import sys

import pytest

from tests.clusters.postgres import PASSWORD
from tests.clusters.processes import wait_for
from tests.end_to_end.agent import Agent, xid_text
from tests.end_to_end.running import ROOT, Healthguard, on_kubernetes, xid

pytestmark = pytest.mark.servers

STORE_PAGE = "train-store"


@pytest.fixture
def pair(guard, postgres, tmp_path):
    """Neither is started."""
    with Healthguard(tmp_path / "second") as second:
        guard.config |= {"state": postgres.database(), "lease": "4s"}
        (second.folder / "pd.key").write_text(guard.pager.routing_key)
        second.config = guard.config | {"listen": second.config["listen"]}
        yield guard, second
    logs = "".join(path.read_text() for one in (guard, second) for path in one.folder.glob("run-*.log"))
    assert not any(word in logs for word in ("Traceback", "internal error", PASSWORD)), logs


@pytest.fixture
def cluster(kubernetes, pair):
    for number in range(1, 5):
        kubernetes.add_node(f"gpu{number}")
    for one in pair:
        one.config["schedulers"] = [on_kubernetes(kubernetes)]
    return kubernetes


def stand_by(one):
    one.launch()
    one.wait(lambda: "standing by" in one.log(), "it to stand by")


def leads(one):
    return one.request("GET", "/readyz")[0] == 200


def command(*words):
    argv = [sys.executable, "-m", "healthguard", *words]
    return subprocess.run(argv, capture_output=True, text=True, cwd=ROOT, timeout=60)


def paged_for(guard):
    return sorted(
        name for page in guard.pager.pages for name in ("gpu1", "gpu2", "gpu3") if name in page["payload"]["summary"]
    )


def test_a_standby_takes_over_after_kill_9_and_after_a_stop(pair, cluster, tmp_path):
    first, second = pair
    first.start()
    stand_by(second)
    paths = ("/healthz", "/readyz", "/readyz?standby=true", "/v1/nodes", "/")
    assert [second.request("GET", path)[0] for path in paths] == [200, 503, 200, 503, 503]
    for one, value in ((first, 1), (second, 0)):
        assert f'healthguard_leader{{cluster="train"}} {value}' in one.request("GET", "/metrics")[1].decode()
    held = command("hold", "gpu3", "--reason", "cabling", "--controller", second.url, "--controller", first.url)
    assert held.returncode == 0, held.stderr

    with Agent(tmp_path / "agent", [first.url, second.url], "gpu2") as agent:
        agent.start()
        first.post(xid("gpu1"))
        first.settle()
        first.wait(lambda: first.node("gpu2")["state"] == "healthy", "the agent's report")
        first.kill()
        with agent.kernel_log.open("a") as log:
            print(xid_text(), file=log)
        second.wait(lambda: cluster.is_cordoned("gpu2"), "the standby to act")
    second.settle()
    assert cluster.is_cordoned("gpu1") and cluster.is_cordoned("gpu3")
    # The second fault joins the incident that the first controller opened.
    (page,) = first.pager.pages
    assert "gpu2" in str(first.pager.open_alerts[page["dedup_key"]])

    # With a lease this long, only its release can let the other in.
    assert second.stop() == 0
    second.start(lease="10m")
    stand_by(first)
    assert second.stop() == 0
    first.wait(lambda: leads(first), "the take-over")
    assert first.rules("gpu1") == ["fatal-xid"]


def test_a_frozen_leader_starts_no_write_and_can_lead_again(pair, cluster):
    first, second = pair
    # Each has its own pager here, which shows who sent what.
    (second.folder / "pd.key").write_text(second.pager.routing_key)
    first.config["notify"][0]["name"] = "pager"
    second.config["notify"] = [first.config["notify"][0] | {"url": second.pager.url}]
    first.start()
    stand_by(second)
    first.pager.fail()
    cluster.stop_api_server()
    first.post(xid("gpu1"))
    first.wait(lambda: "scheduler write failed" in first.log() and "delivery failed" in first.log(), "retries")
    first.process.signal(signal.SIGSTOP)
    cluster.start_api_server()
    first.pager.recover()
    tries = len(first.pager.requests)
    second.wait(lambda: cluster.is_cordoned("gpu1") and second.pager.pages, "the successor to finish the work")
    released = command("release", "gpu1", "--reason", "reseated", "--controller", f"{first.url},{second.url}")
    assert released.returncode == 0, released.stderr
    second.settle()
    before = cluster.node("gpu1")

    first.process.signal(signal.SIGCONT)
    assert first.request("POST", "/v1/reports", xid("gpu2"))[0] == 503
    first.wait(lambda: "standing by" in first.log(), "it to step down")
    assert cluster.node("gpu1") == before and not cluster.is_cordoned("gpu1") and not cluster.is_cordoned("gpu2")
    assert len(first.pager.requests) == tries

    assert second.stop() == 0
    first.wait(lambda: leads(first), "its second term")
    first.post(xid("gpu3"))
    first.wait(lambda: cluster.is_cordoned("gpu3"), "the cordon")
    assert first.rules("gpu1") == []


def test_without_the_database_on_call_is_paged_and_the_leader_keeps_its_memory(pair, postgres):
    first, second = pair
    first.start()
    stand_by(second)
    first.post({"node": "gpu1", "signals": {"check.scratch": 0}})
    postgres.stop(crash=True)
    first.wait(lambda: STORE_PAGE in first.pager.open_alerts and not leads(first), "the page")
    assert [one.request("POST", "/v1/reports", xid("gpu2"))[0] for one in pair] == [503, 503]
    assert [one.request("GET", "/healthz")[0] for one in pair] == [200, 200]
    assert paged_for(first) == []

    postgres.start()
    wait_for(lambda: paged_for(first) and STORE_PAGE not in first.pager.open_alerts, "the resolve and the fault's page")
    assert leads(first) and not leads(second) and first.log().count("leading") == 1
    assert first.node("gpu1")["signals"] == {"check.scratch": 0}


def test_a_wrong_password_ends_it_with_the_cause(guard, postgres):
    guard.launch(state=postgres.database().replace(PASSWORD, "hunter2"), notify=[])
    assert guard.exit_code() == 1
    assert "password authentication failed" in guard.log() and "hunter2" not in guard.log()
