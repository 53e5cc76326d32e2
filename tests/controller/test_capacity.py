"""The accountant is outside the core, so its records and tickets reach the store apart from any decision."""

from types import SimpleNamespace

import pytest

from healthguard.adapters.store.store import StoreError
from healthguard.config.settings import load_config
from healthguard.features.base import FeatureSetup
from healthguard.features.usage.route import UsageFeature
from healthguard.model.allocations import PendingJob
from healthguard.model.records import RecordKind
from healthguard.model.report import Gpu, Job, Report
from tests.controller.rig import running, until

CONFIG = """
teams: {vision: {gpus: 1}}
usage: {quota_for: 0s}
notify: [{type: webhook, name: first, url: "http://desk.example", capacity: true}]
"""


@pytest.fixture
async def rig(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    setup = FeatureSetup(load_config(tmp_path / "config.yaml"))

    def prepare(controller):
        controller.features["usage"] = UsageFeature(controller, setup)

    async with running(tmp_path / "state", prepare=prepare) as rig:
        rig.controller.job_reconcilers["fake"] = SimpleNamespace(pending=[PendingJob("vision", 8, 1)], error=None)
        yield rig


def a_minute_at_the_quota(rig):
    rig.clock.now += 60
    rig.controller.take(Report("gpu1", gpus=[Gpu("GPU-a", 0, signals={"util": 1}, jobs=[Job("1", "vision")])]))


def tickets(rig):
    return [message.status for message in rig.pagers[0].messages if "-quota-" in message.key]


async def stored_kinds(rig):
    return sorted({key.partition("-")[0] for key in (await rig.store.load()).records[RecordKind.USAGE]})


async def test_a_sample_that_is_due_at_the_stop_is_stored_and_sent(rig):
    a_minute_at_the_quota(rig)
    await rig.controller.finish()
    assert (tickets(rig), await stored_kinds(rig)) == (["firing"], ["quota"])


async def test_a_ticket_waits_for_a_failing_store_and_is_sent_once(rig, monkeypatch):
    async def full(changes):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "commit", full)
        for _ in range(6):
            a_minute_at_the_quota(rig)
            rig.controller.decide()
            with pytest.raises(StoreError):
                await rig.controller.stored()
        assert tickets(rig) == []
    await until(lambda: not rig.controller.committer.error)
    await rig.controller.finish()
    assert (tickets(rig), await stored_kinds(rig)) == (["firing"], ["bucket", "quota", "sampled"])
