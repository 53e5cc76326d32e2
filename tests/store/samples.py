"""Findings and messages for the tests of the store, the notifiers and the dispatcher."""

from msgspec.structs import replace

from healthguard.model.findings import Action, Evidence, Finding, GpuIdentity, Severity, Tally
from healthguard.model.messages import Delivery, Message
from healthguard.model.records import Changes
from healthguard.model.report import Job
from healthguard.model.signals import Scope

NOW = 1798200000.5


def finding(id="f1", **changes):
    evidence = Evidence(
        condition="temperature > 90",
        values={"temperature": 93.5, "util": None},
        events=[Tally(kind="xid", code=79, count=2, first=NOW, last=NOW, text="GPU has fallen off the bus.")],
        gpu=GpuIdentity(uuid="GPU-a1", index=3, pci="0000:3b:00", model="NVIDIA H100", serial="165"),
        jobs=[Job(id="4711", team="vision")],
    )
    usual = Finding(
        id=id,
        rule="fatal-xid",
        scope=Scope.GPU,
        subject="GPU-a1",
        node="gpu017",
        severity=Severity.PAGE,
        action=Action.CORDON,
        opened=NOW,
        summary="Xid 79 on GPU 3",
        evidence=evidence,
        runbook="Reboot the node (see https://wiki.example/xid79).",
        clears="a reboot, reset or replacement",
    )
    return replace(usual, **changes)


def message(key="a", status="firing", summary="gpu017: Xid 79 on GPU 3", **changes):
    usual = Message(
        key=key,
        cluster="train",
        status=status,
        severity=Severity.PAGE,
        summary=summary,
        nodes=["gpu017"],
        findings=[finding()],
        actions={"gpu017": "cordoned"},
        time=NOW,
    )
    return replace(usual, **changes)


def sending(*messages, channel="pager"):
    return Changes(deliveries=[Delivery(channel, each) for each in messages])


async def queued(store, channel="pager"):
    return [(await store.entry(row_id)).message() for row_id, _ in await store.waiting(channel)]
