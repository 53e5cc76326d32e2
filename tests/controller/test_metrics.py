import msgspec
from prometheus_client.parser import text_string_to_metric_families

from healthguard.adapters.notifiers.base import Refused
from healthguard.controller.job_reconciler import JobReconciler
from healthguard.controller.overview import overview
from healthguard.features.status.text import warnings
from healthguard.model.report import Report
from tests.controller.rig import until
from tests.end_to_end.running import xid


async def scrape(rig):
    """By name and label values, less the prefix and the cluster."""
    return {
        (one.name.removeprefix("healthguard_"), *(v for k, v in one.labels.items() if k != "cluster")): one.value
        for family in text_string_to_metric_families(await rig.get("/metrics"))
        for one in family.samples
    }


def eight_gpus(node):
    gpus = [{"uuid": f"GPU-{node}-{i}", "index": i, "pci": f"0000:3{i}:00", "signals": {"util": 1}} for i in range(8)]
    gpus[0]["pci"] = "0000:3b:00"
    return {"node": node, "gpus": gpus}


async def test_the_series_do_not_grow_with_the_fleet(rig):
    before = await scrape(rig)
    for number in range(200):
        report = (xid(f"n{number}") if number < 20 else {}) | eight_gpus(f"n{number}")
        rig.controller.take(msgspec.convert(report, Report))
    await rig.controller.finish()
    after = await scrape(rig)
    assert after.keys() == before.keys()
    assert [after["nodes", state] for state in ("healthy", "degraded", "unhealthy", "unknown")] == [180, 0, 20, 3]
    assert [after["gpus", state] for state in ("healthy", "degraded", "unhealthy", "unknown")] == [1580, 0, 20, 0]
    assert after["incidents", "page"] == after["incidents_raised_total", "page"] == 1
    assert (after["mode", "enforce"], after["mode", "observe"]) == (1, 0)
    assert after[("last_decision_timestamp_seconds",)] == rig.clock.now


async def test_a_write_is_timed_from_its_event_and_only_once(rig):
    rig.scheduler.gate.clear()
    await rig.post(xid("gpu1"))
    await until(lambda: rig.scheduler.calls)
    rig.clock.now += 3
    rig.scheduler.gate.set()
    await rig.controller.finish()
    await rig.post(xid("gpu1", 48, id=2))
    await rig.controller.finish()
    await rig.controller.stored()
    samples = await scrape(rig)
    assert (samples[("event_to_write_seconds_count",)], samples[("event_to_write_seconds_sum",)]) == (1, 3)
    assert sum(value for key, value in samples.items() if key[0] == "lifecycle_nodes") == 1


async def test_failing_and_refusing_notifiers_are_told_apart(rig):
    async def refuse(message):
        raise Refused("HTTP 400")

    rig.pagers[0].down, rig.pagers[1].send = True, refuse
    await rig.post(xid("gpu1"))
    await until(lambda: all(one.last_error for one in rig.controller.dispatcher.status()))
    samples = await scrape(rig)
    kinds = ("pending", "failing", "refused", "delivered")
    assert [samples[f"notifications_{kind}", "first"] for kind in kinds] == [1, 1, 0, 0]
    assert [samples[f"notifications_{kind}", "second"] for kind in kinds] == [1, 1, 1, 0]


async def test_a_failing_job_poll_shows_in_status_and_metrics(rig):
    (name,) = rig.controller.reconcilers
    link = rig.controller.job_reconcilers[name] = JobReconciler(name, None, rig.controller)
    link.jobs_failed("no answer")
    samples = await scrape(rig)
    assert (samples["scheduler_jobs_ok", name], samples["scheduler_ok", name]) == (0, 1)
    assert list(warnings(overview(rig.controller))) == [f"the jobs of {name} cannot be read: no answer"]
    link.allocations({}, complete=True)
    assert (await scrape(rig))["scheduler_jobs_ok", name] == 1
