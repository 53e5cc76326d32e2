import json
import urllib.request
from urllib.error import HTTPError

import pytest

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.pagerduty import PagerDutySettings, event
from healthguard.model.findings import Evidence, GpuIdentity, Severity, Tally
from healthguard.model.report import Job
from healthguard.model.signals import Scope
from tests.standins.pagerduty import PagerDuty
from tests.store.samples import NOW, finding, message


@pytest.fixture
def service():
    with PagerDuty() as running:
        yield running


@pytest.fixture
def key_file(tmp_path, service):
    path = tmp_path / "pd.key"
    path.write_text(service.routing_key + "\n")
    return path


@pytest.fixture
def pager(service, key_file):
    return PagerDutySettings(type="pagerduty", routing_key_file=key_file, url=service.url).build()


async def test_a_trigger_opens_one_alert_and_a_resolve_closes_it(service, pager):
    await pager.send(message("train/gpu017"))
    await pager.send(message("train/gpu017", summary="worse"))
    assert list(service.open_alerts) == ["train/gpu017"]
    assert len(service.pages) == 1
    await pager.send(message("train/gpu017", "resolved"))
    assert service.open_alerts == {}


async def test_a_page_holds_what_is_needed_to_act(service, pager):
    await pager.send(message())
    [sent] = service.events
    assert sent["links"] == [{"href": "https://wiki.example/xid79", "text": "Runbook"}]
    assert sent["payload"] == {
        "summary": "gpu017: Xid 79 on GPU 3",
        "source": "gpu017",
        "severity": "critical",
        "timestamp": "2026-12-25T12:00:00.500+00:00",
        "group": "train",
        "class": "fatal-xid",
        "component": "GPU 3",
        "custom_details": {
            "what happened": "Xid 79 on GPU 3",
            "node": "gpu017",
            "gpu": "GPU 3, NVIDIA H100, serial 165, PCI 0000:3b:00, GPU-a1",
            "rule": "fatal-xid",
            "condition": "temperature > 90",
            "values": "temperature = 93.5 °C, util = unknown",
            "events": "Xid 79, 2 times (GPU has fallen off the bus.)",
            "jobs": "4711 (team vision)",
            "what healthguard did": "cordoned",
            "what to do": "Reboot the node (see https://wiki.example/xid79).",
            "what clears it": "a reboot, reset or replacement",
            "since": "2026-12-25 12:00:00 UTC",
            "cluster": "train",
        },
    }


async def test_a_jobs_ticket_is_a_warning_about_all_its_nodes(service, pager):
    nodes = ["gpu1", "gpu2"]
    job = finding(scope=Scope.JOB, subject="4711", node=None, nodes=nodes, evidence=Evidence())
    await pager.send(message(severity=Severity.TICKET, nodes=nodes, findings=[job], actions={"gpu2": "avoided"}))
    payload = service.events[0]["payload"]
    assert (payload["severity"], payload["source"]) == ("warning", "gpu[1-2]")
    assert payload["custom_details"]["jobs"] == "4711"
    assert payload["custom_details"]["what healthguard did"] == "gpu2: avoided"


async def test_a_message_about_no_node_is_still_a_valid_event(service, pager):
    await pager.send(message(nodes=[], findings=[], summary="\n"))
    assert service.events[0]["payload"]["source"] == "train"


@pytest.mark.parametrize("letter", ["x", "\U0001f525", '"'])
async def test_the_largest_message_fits_pagerdutys_limits(service, pager, letter):
    long = letter * 5000
    evidence = Evidence(
        condition=long,
        values={long: 1.0},
        events=[Tally(kind=long, count=1, first=NOW, last=NOW, text=long)] * 20,
        gpu=GpuIdentity(uuid=long),
        jobs=[Job(id=long)] * 20,
    )
    texts = dict.fromkeys(["rule", "subject", "node", "summary", "runbook", "clears", "cleared_because"], long)
    huge = finding(scope=Scope.PORT, evidence=evidence, cleared=NOW, **texts)
    nodes = [f"gpu{n * 2}" for n in range(5000)]
    for key in (long + "a", long + "b"):
        await pager.send(
            message(key, summary=long, cluster=long, nodes=nodes, findings=[huge] * 50, actions={long: long})
        )
    assert len(service.open_alerts) == 2
    await pager.send(message(long + "a", "resolved"))
    assert len(service.open_alerts) == 1


async def test_a_lost_reply_is_retried_and_pages_once(service, pager):
    service.lose_reply()
    with pytest.raises(Retry, match="connection was lost"):
        await pager.send(message())
    await pager.send(message())
    assert (len(service.events), len(service.pages)) == (2, 1)


@pytest.mark.parametrize(("wrong", "expected"), [("0" * 32, "routing key$"), ("short", "5 characters instead of 32")])
async def test_a_wrong_key_keeps_the_page_until_the_file_is_mended(service, pager, key_file, wrong, expected):
    key_file.write_text(wrong)
    with pytest.raises(Retry, match=expected):
        await pager.send(message())
    key_file.unlink()
    with pytest.raises(Retry, match="cannot read routing_key_file"):
        await pager.send(message())
    key_file.write_bytes(f"\ufeff{service.routing_key}\r\n".encode())
    await pager.send(message())
    assert list(service.open_alerts) == ["a"]


async def test_the_key_can_come_from_the_environment(service, monkeypatch):
    monkeypatch.setenv("PAGER_KEY", service.routing_key + "\n")
    await PagerDutySettings(type="pagerduty", routing_key_env="PAGER_KEY", url=service.url).build().send(message())
    assert list(service.open_alerts) == ["a"]


async def test_an_invalid_event_is_refused_in_pagerdutys_words_less_the_key(service, pager):
    service.fail(400, body=json.dumps({"errors": [f"bad summary from {service.routing_key}"]}).encode())
    with pytest.raises(Refused, match=r"^HTTP 400 Bad Request: bad summary from \*\*\*$"):
        await pager.send(message())


@pytest.mark.parametrize(
    "changes",
    [
        {"routing_key": "short"},
        {"event_action": "open"},
        {"dedup_key": "k" * 256},
        {"event_action": "resolve", "dedup_key": None},
        {"payload": {"summary": "s" * 1025, "source": "n", "severity": "critical"}},
        {"payload": {"summary": "s", "severity": "critical"}},
        {"payload": {"summary": "s", "source": "n", "severity": "page"}},
        {"client": "c" * 600_000},
    ],
)
def test_the_stand_in_enforces_the_contract(service, changes):
    body = {"routing_key": service.routing_key} | event(message()) | changes
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(HTTPError, match="400") as caught:
        direct.open(service.url, json.dumps(body).encode())
    caught.value.close()
    assert (len(service.violations), service.events) == (1, [])


async def test_a_drill_is_recognisable_and_the_alert_links_to_its_page(service, pager):
    await pager.send(message("real"))
    await pager.send(message("drill", test=True, link="https://guard.example/"))
    real, drill = service.pages
    assert drill["payload"]["summary"] == f"[TEST] {real['payload']['summary']}"
    assert "test" in drill["payload"]["custom_details"] and "test" not in real["payload"]["custom_details"]
    assert drill["client_url"] == drill["links"][0]["href"] == "https://guard.example/"
