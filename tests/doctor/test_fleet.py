"""The analyses, over collected data that is written in the tests."""

import pytest

from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.cli.doctor import print_report
from healthguard.config.settings import load_config
from healthguard.controller.http import last_reports
from healthguard.model.checkup import DoctorReport, Sender
from healthguard.model.report import Gpu, Job, MigSlice, Port, Report
from healthguard.model.scheduling import NodeView
from healthguard.tools.doctor.agreement import check_agreement
from healthguard.tools.doctor.collect import Collected, SourceReport
from healthguard.tools.doctor.coverage import cover_rules
from healthguard.tools.doctor.names import check_names
from healthguard.tools.doctor.pace import check_pace
from healthguard.tools.doctor.snapshot import FleetSnapshot


def heard(source, node, count=2, home=None, model="NVIDIA L40S", jobs=None, **signals):
    signals = {"temperature": 50} | signals
    gpus = [Gpu(f"GPU-{home or node}-{n}", n, model=model, signals=dict(signals), jobs=jobs) for n in range(count)]
    return SourceReport(source, Report(node, source=source, gpus=gpus))


@pytest.fixture
def snapshot(configure, tmp_path):
    def snapshot(*reports, nodes=None, config={}, scheduler="slurm", **collected):  # noqa: B006
        collected["naming_advice"] = {"prometheus": PrometheusSettings.NAMING_ADVICE}
        views = [NodeView(name=one, gpus=2) if isinstance(one, str) else one for one in nodes or ()]
        configure(**config, schedulers=[{"type": scheduler}] if nodes else [])
        loaded = load_config(tmp_path / "config.yaml")
        return FleetSnapshot(
            loaded, loaded.policy(), Collected(list(reports), views={scheduler: views} if nodes else {}, **collected)
        )

    return snapshot


def covered(snapshot):
    return {one.rule: one for one in cover_rules(snapshot)[0]}


def brief(problems):
    return sorted((one.severity.value, one.check, *one.nodes) for one in problems)


def test_a_share_counts_silent_nodes_and_not_those_that_are_off(snapshot):
    off = NodeView(name="d", gpus=2, powered_down=True)
    fleet = snapshot(heard("exporter", "a", ecc_uncorrectable=0), heard("exporter", "b"), nodes=["a", "b", "c", off])
    rule = covered(fleet)["uncorrectable-ecc"]
    assert (rule.covered, rule.total, rule.missing) == (2, 6, ["ecc_uncorrectable", "telemetry"])
    assert "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL" in rule.fixes[0]
    assert brief(check_names(fleet)) == [("warning", "names.silent", "c")]


def test_a_node_for_vms_is_not_silent(snapshot):
    for_vms = NodeView(name="b", gpus=0, labels={"nvidia.com/gpu.workload.config": "vm-vgpu"})
    assert check_names(snapshot(heard("exporter", "a"), nodes=["a", for_vms])) == []


def test_the_fix_fits_the_source_and_the_vendor(snapshot):
    exporter, agent = covered(snapshot(heard("exporter", "a"))), covered(snapshot(heard("agent", "a")))
    amd = covered(snapshot(heard("exporter", "a", model="102-G30211", vendor_unhealthy=0)))
    assert "run the agent" in exporter["gpu-lost"].fixes[0]
    assert "DCGM_FI_DEV_PCIE_LINK_WIDTH" in exporter["pcie-link-narrow"].fixes[0]
    assert "not supported on NVIDIA L40S" in agent["nvlink-errors"].fixes[0]
    assert "gpu_ecc_uncorrect_total" in amd["uncorrectable-ecc"].fixes[0]
    assert (exporter["fatal-xid"].share, agent["fatal-xid"].share) == (0, 1)
    assert (exporter["vendor-unhealthy"].share, amd["vendor-unhealthy"].share) == (None, 1)


def test_signals_that_a_sound_site_may_lack_give_no_problem(snapshot):
    optional = {"retired-pages", "repair-pending", "memory-unrepairable", "vendor-warning", "nvlink-recovery-failed"}
    optional |= {"nvlink-fabric-unhealthy", "nvlink-fabric-degraded", "fabric-manager-down", "kernel-log-missed"}
    for source in ("exporter", "agent"):
        rules, problems = cover_rules(snapshot(heard(source, "a")))
        assert [one.severity for one in problems if optional & set(one.rules)] == []
        assert {one.total for one in rules if one.rule in optional} == {0}


def test_an_xid_gauge_gives_no_data_to_a_rule_on_other_kernel_messages(snapshot):
    exporter = heard("exporter", "a")
    exporter.report.gpus[0].last_xid, exporter.report.gpus[0].xid_counts = 0, {}
    rule = covered(snapshot(exporter, heard("agent", "b")))["host-fault"]
    assert (rule.covered, rule.partly, rule.total, rule.missing) == (1, 0, 2, ["kernel log"])


def test_a_gpu_that_can_have_a_fabric_should_show_it(snapshot):
    rules = covered(snapshot(heard("exporter", "a", model="NVIDIA H200", vendor_unhealthy=0, vendor_warning=0)))
    assert "DCGM_FI_DEV_FABRIC_MANAGER_STATUS" in rules["nvlink-fabric-unhealthy"].fixes[0]
    assert "DCGM_FI_DEV_CLOCKS_EVENT_REASONS (only before release 4.9)" in rules["power-brake"].fixes[0]
    assert rules["vendor-warning"].share == 1


@pytest.mark.parametrize(
    ("when", "partly"),
    [
        ("temperature > 90 or power > 5", 2),
        ("temperature > 90 and power > 5", 0),
        ("not (temperature > 90 or power > 5)", 0),
        ("not (temperature > 90 and power > 5)", 2),
    ],
)
def test_a_rule_that_can_fire_without_a_signal_is_covered_in_part(snapshot, when, partly):
    rules = [{"name": "ours", "when": when, "severity": "info"}]
    rule = covered(snapshot(heard("exporter", "a"), config={"rules": rules}))["ours"]
    assert (rule.covered, rule.partly, rule.missing) == (0, partly, ["power"])


def test_jobs_ports_nodes_and_matches(snapshot):
    rules = [
        {"name": "scratch", "scope": "node", "when": "check.scratch >= 2", "severity": "info"},
        {"name": "typo", "when": "temperature > 1", "match": {"model": "*H1000*"}, "severity": "info"},
    ]
    ports = Report("a", ports=[Port("mlx5_0/1", {"up": 1, "speed": 400}), Port("mlx5_1/1", {"up": 0})])
    fleet = snapshot(
        heard("exporter", "a", jobs=[Job("1")], util=1, sm_active=1),
        heard("exporter", "b", jobs=[Job("2")], util=1),
        SourceReport("exporter", ports),
        config={"rules": rules},
    )
    rules = covered(fleet)
    assert [rules[name].share for name in ("waiting-on-communication", "port-down", "port-slow", "scratch")] == [
        0.5,
        1,
        0.5,
        0,
    ]
    assert "site check called scratch" in rules["scratch"].fixes[0]
    assert [one.rules for one in cover_rules(fleet)[1] if one.check == "rules.match"] == [("typo",)]


@pytest.mark.parametrize(
    ("spelt", "known"),
    [("gpu1", "gpu001"), ("gpu1-ib0", "gpu1"), ("gpu1.lab", "gpu1.prod"), ("10.0.0.7", "ip-10-0-0-7.ec2.internal")],
)
def test_a_name_that_misses_its_node_is_an_error_with_the_likely_match(snapshot, spelt, known):
    (problem,) = check_names(snapshot(heard("exporter", spelt), nodes=[known]))
    assert (problem.severity, problem.details) == ("error", (f"{spelt} is likely {known} (a like name)",))


def test_a_pods_name_is_traced_by_its_gpus(snapshot):
    reports = heard("agent", "n1"), heard("prometheus", "dcgm-exporter-x7k2p", home="n1")
    (problem,) = check_names(snapshot(*reports, nodes=["n1"]))
    assert "pods'" in problem.summary and "node_label" in problem.fix and "likely n1" in problem.details[0]
    assert [one.check for one in check_names(snapshot(*reports))] == ["names.twice"]


def test_names_that_match_or_are_left_out_on_purpose_are_notes(snapshot):
    fleet = snapshot(heard("agent", "N1.lab"), heard("agent", "login"), nodes=["n1", NodeView(name="login")])
    assert brief(check_names(fleet)) == [("note", "names.spelling", "n1"), ("note", "names.unmanaged", "login")]


@pytest.mark.parametrize(
    ("view", "levels"),
    [
        ({"gpus": 8, "whole_gpus": 2}, []),
        ({"gpus": 5, "gpus_sliced": True}, []),
        ({"gpus": 0}, ["note"]),
        ({"gpus": 8}, ["note"]),
        ({"gpus": 4, "whole_gpus": 4}, ["warning"]),
    ],
)
def test_shares_slices_and_dra_are_no_lost_gpu(snapshot, view, levels):
    problems = check_names(snapshot(heard("exporter", "a"), nodes=[NodeView(name="a", **view)], scheduler="kubernetes"))
    assert [one.severity for one in problems] == levels


def test_gpu_counts_and_identities(snapshot):
    reports = [heard("agent", "a"), heard("exporter", "a", home="z"), heard("agent", "b", 1), heard("agent", "c")]
    assert brief(check_names(snapshot(*reports, heard("exporter", "c", 1), nodes=["a", "b", "c"]))) == [
        ("warning", "gpus.count", "b"),
        ("warning", "gpus.count", "c"),
        ("warning", "gpus.identity", "a"),
    ]


@pytest.mark.parametrize(
    ("signal", "values", "nodes", "reported"),
    [
        ("temperature", (50, 62), "abc", False),
        ("temperature", (50, 75), "a", False),
        ("temperature", (99, 62), "a", True),
        ("lost", (1, 0), "a", True),
        ("temperature", (50, 122), "ab", True),
        ("ecc_correctable", (50_000, 51_900), "abc", False),
        ("ecc_uncorrectable", (0, 2), "a", True),
        ("memory_total", (81559, 81000), "abc", False),
        ("memory_total", (81559 * 2**20, 81559), "a", True),
        ("power", (300, 2.0**47), "abc", False),
    ],
)
def test_disagreement_allows_for_values_that_move(snapshot, signal, values, nodes, reported):
    reports = [heard("agent", node, **{signal: values[0]}) for node in "abc"]
    reports += [heard("exporter", node, **{signal: values[node in nodes]}) for node in "abc"]
    assert [one.nodes for one in check_agreement(snapshot(*reports))] == [tuple(nodes)] * reported


def test_slices_need_not_fill_a_gpu(snapshot):
    agent, exporter = heard("agent", "a", memory_total=80e9), heard("exporter", "a", memory_total=68e9)
    agent.report.gpus[0].mig = [MigSlice(1)]
    assert [one.details for one in check_agreement(snapshot(agent, exporter))] == [
        ("a GPU 1: 80000000000 against 68000000000",)
    ]


@pytest.mark.parametrize(
    ("gap", "expected"),
    [
        (75.2, []),
        (120, [("warning", "pace.window", "a")]),
        (200, [("warning", "pace.stale_after", "a"), ("warning", "pace.window", "a")]),
        (400, [("error", "pace.stale_after", "a"), ("warning", "pace.window", "a")]),
    ],
)
def test_a_slow_agent(snapshot, gap, expected):
    posting = [Sender("a", "agent", 1, gap, None), Sender("b", "agent", 1, 10.1, None)]
    problems = check_pace(snapshot(heard("agent", "a", ecc_correctable=0), senders=posting), {})
    assert brief(problems) == expected
    assert all(one.rules == ("correctable-ecc-storm",) for one in problems if one.check == "pace.window")


def test_a_thousand_nodes_fit_on_a_screen_or_two(snapshot, capsys):
    names = [f"gpu{number:04}" for number in range(1000)]
    reports = [heard("exporter", name + "-ib" * (number % 3 == 0)) for number, name in enumerate(names[:900])]
    fleet = snapshot(*reports, heard("exporter", "evil\x1b[2J"), nodes=names)
    rules, problems = cover_rules(fleet)
    print_report(DoctorReport(False, "train", 1000, 1800, check_names(fleet) + problems, rules, []), everything=False)
    out = capsys.readouterr().out
    assert "100 nodes: gpu[0900-0999]" in out and "and 297 more" in out and "\x1b" not in out
    assert out.count("\n") < 70 and len(out) < 8000


async def test_the_controller_keeps_a_bounded_note_of_senders(monkeypatch):
    monkeypatch.setattr(last_reports, "MAX_BYTES", 100)
    clock = [0.0]
    kept = last_reports.LastReports(lambda: clock[0])
    for clock[0] in (0, 10, 300, 310):
        for node in "ab":
            kept.note(heard("agent", node).report)
        kept.note(Report("events-only"))
    listed = [(one["node"], one["gap"], bytes(one["report"]) != b"null") for one in await kept.listing()]
    assert listed == [("a", 10, True), ("b", 10, False)]
    clock[0] += 2 * last_reports.FORGET_AFTER
    kept.note(heard("agent", "b").report)
    assert [(one["node"], bytes(one["report"]) != b"null") for one in await kept.listing()] == [("b", True)]
