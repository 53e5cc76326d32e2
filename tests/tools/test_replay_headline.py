"""What a replay's first lines and its table of findings say, and what they set apart."""

import pytest
from msgspec.structs import replace

from healthguard.model.report import Gpu, Job, Report
from healthguard.tools.replay import tables
from healthguard.tools.replay.comparison import compare
from healthguard.tools.replay.markdown import markdown
from tests.tools.test_replay_report import FATAL, HOT, MIDNIGHT, heat, policy, report, run, score

SILENT = "{name: quiet, scope: node, when: silent, for: 10m, clear: 1m, severity: ticket}"
ECC = "{name: ecc, when: ecc_uncorrectable > 0, severity: page}"
IDLE = "{name: idle, when: allocated and util < 0.01, for: 5m, clear: 1m, severity: ticket}"


def graded(result, rule):
    return score(result, rule).data, score(result, rule).missing_signals


def test_the_headline_counts_the_rules_that_had_no_data():
    partly = "{name: warm, when: temperature > 80 or memory_temperature > 80, severity: ticket}"
    lines = list(tables.summary(run(heat("a", 5), HOT, ECC, FATAL, partly)))
    assert lines[1] == "2 of 4 rules had no data, so this says nothing about them; 1 more had only part of their data."
    assert len(list(tables.summary(run(heat("a", 5), HOT)))) == 1


@pytest.mark.parametrize(
    ("moments", "expected"),
    [
        ([report("a", 0)], ("none", ["xid"])),
        ([report("a", 0, gauge=0)], ("full", [])),
        ([replace(report("a", 0), source="agent")], ("full", [])),
        ([report("a", 0, xid=13)], ("full", [])),
        ([report("a", 0, gauge=0), report("b", 0), report("c", 0)], ("partial", ["xid on 2 nodes"])),
        ([report("a.example", 0), replace(report("a", 0), source="agent")], ("full", [])),
    ],
)
def test_a_rule_on_xids_is_fully_fed_only_if_each_node_had_a_source_of_them(moments, expected):
    assert graded(run(moments, FATAL), "fatal") == expected


def held(node, minute, job, **signals):
    gpus = [Gpu(f"{node}-{n}", n, signals=signals, jobs=[Job(job)]) for n in range(4)]
    return Report(node, "a", MIDNIGHT + 60 * minute, gpus=gpus)


def test_an_idle_job_is_one_row_however_many_gpus_it_holds():
    result = run([held(node, n, "notebook", util=0) for node in ("n1", "n2") for n in range(20)], IDLE)
    assert [row[1:7] for row in tables.group_rows(result)] == [
        ("still open", "n[1-2]", "notebook", "idle", "ticket", "8")
    ]
    assert len(result.findings) == 8


def test_a_fault_that_returns_under_other_jobs_is_one_row_of_its_node():
    moments = [held("n1", n, f"job{n // 20}", temperature=95 if n % 20 < 5 else 60) for n in range(60)]
    (group,) = run(moments, HOT).groups
    assert (group.job, group.nodes, len(group.findings)) == (None, ["n1"], 12)
    assert group.cleared - MIDNIGHT == pytest.approx(46 * 60, abs=60)


def test_the_table_begins_with_what_matters_most():
    moments = [*(held("n1", n, "notebook", util=0) for n in range(20)), report("n2", 15, xid=79)]
    assert [row[4] for row in tables.group_rows(run(moments, IDLE, FATAL))] == ["fatal", "idle"]


def upgrade_and_scale_down():
    def life(node, gone, back=None, driver="570.1", boot="a"):
        for n in range(121):
            if n < gone or (back and n >= back):
                one = report(node, n, boot if n > gone else "a", temperature=60)
                yield replace(one, versions={"driver": driver if n > gone else "570.1"})

    return [
        *heat("stays", 120, (10, 20)),
        *life("up1", 10, 40, driver="580.2"),
        *life("up2", 40, 70, driver="580.2", boot="b"),
        *life("booted", 10, 50, boot="b"),
        *life("removed", 60),
        *life("other", 80, 110),
    ]


def test_a_prometheus_history_sets_lost_telemetry_apart_and_says_how_it_ended():
    result = run(upgrade_and_scale_down(), HOT, SILENT, step=60)
    assert (result.totals.tickets, score(result, "quiet").findings) == (1, 5)
    assert [row[4] for row in tables.group_rows(result)] == [one.rule for one in tables.fired(result)] == ["hot"]
    assert "Not counted: 5 findings of quiet." in " ".join(tables.summary(result))
    assert result.assumptions.unknown == [
        "2 nodes sent no telemetry and came back with another driver: up[1-2].",
        "1 node sent no telemetry and came back after a reboot: booted.",
        "1 node sent no telemetry and never came back, as after a scale-down: removed.",
        "1 node sent no telemetry and came back, for no reason that the history shows: other.",
    ]


def test_lost_telemetry_counts_in_a_recording_and_where_it_takes_nodes_out():
    assert run(upgrade_and_scale_down(), SILENT).totals.tickets > 0
    assert run(upgrade_and_scale_down(), SILENT.replace("}", ", action: cordon}"), step=60).totals.tickets > 0


def test_an_exporter_does_not_feed_a_rule_on_kernel_messages():
    host = "{name: host, scope: node, kernel: [fatal], severity: page}"
    assert graded(run([report("a", 0, gauge=0)], host), "host") == ("none", ["kernel log"])
    assert graded(run([replace(report("a", 0), source="agent")], host), "host") == ("full", [])


def test_a_rule_that_needs_the_schedulers_count_has_no_data_without_a_scheduler():
    result = run([one for node in "abcdefghijklmnop" for one in heat(node, 30)])
    assert graded(result, "absent-gpu-offered") == ("none", ["scheduler"])
    assert graded(result, "gpu-count-low") == ("full", [])


def test_a_comparison_says_what_its_totals_leave_out():
    rules = [(SILENT, ECC), (SILENT.replace("ticket", "page"), ECC)]
    old, new = (run(upgrade_and_scale_down(), *some, step=60) for some in rules)
    text = markdown(new, compare(old, new, *(policy(*some) for some in rules)))
    assert "1 of 2 rules had no data" in text and "Not counted: 5 findings" in text and "(not in the totals)" in text
