import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.tools.extract.writer import series_text
from healthguard.tools.policy_test.series import expand
from tests.cli.support import recording

T0 = 1_800_000_000
POLICY = """
version: 1
rules:
  - {name: fatal, xid: [79], severity: page, action: cordon}
  - {name: hot, when: "avg(temperature[10m]) > 80", for: 5m, severity: ticket, match: {labels: {pool: a}}}
  - {name: ecc, when: "increase(ecc_correctable[20m]) > 1000", severity: ticket, action: avoid}
  - {name: stranded, when: allocated and util < 0.01, for: 15m, severity: ticket}
"""
STRETCH = ("--from", str(T0 + 3600), "--to", str(T0 + 5400), "--nodes", "gpu[1-2]")


def incident():
    """Every fault but the Xid starts before the stretch."""
    dice = random.Random(1)
    for node in ("gpu1", "gpu2", "gpu3"):
        labels = {"pool": "a", "unread": "x"}
        yield {"record": "listed", "time": T0, "scheduler": "kubernetes", "name": node, "labels": labels}
    for second in range(3, 6000, 15):
        for node in ("gpu1", "gpu2", "gpu3"):
            gpus = []
            for index in range(4):
                hot, idle = ((node, index) == one and second > 3000 for one in (("gpu1", 2), ("gpu2", 0)))
                errors = max(0, second - 3000) if (node, index) == ("gpu2", 3) else 0
                temperature = (90 if hot else 60) + dice.randrange(3)
                signals = {
                    "temperature": temperature,
                    "util": 0 if idle else 1,
                    "ecc_correctable": errors,
                    "power": 300,
                }
                jobs = [{"id": f"7{node[-1]}", "team": "a: #b", "user": "ana"}]
                gpus.append({"uuid": f"GPU-{node}-{index}", "index": index, "signals": signals, "jobs": jobs})
            events = [{"id": 1, "code": 79, "index": 1}] if node != "gpu2" and 4000 < second < 4100 else []
            boot_id = "b" if node == "gpu1" and second > 4500 else "a"
            yield {"node": node, "time": T0 + second, "boot_id": boot_id, "gpus": gpus, "events": events}


@pytest.fixture
def files(write):
    write("site.yaml", POLICY)
    write("r.jsonl", recording(*incident()))


def test_an_incident_becomes_a_test_that_passes_until_a_rule_changes(cli, files, write):
    made = cli("policy", "extract", "r.jsonl", *STRETCH, "--policy", "site.yaml", "--output", "i.test.yaml", "--json")
    assert (made.code, made.json["findings"], made.json["warnings"], made.json["step_seconds"]) == (0, 4, [], 60)
    text = Path("i.test.yaml").read_text()
    assert not [word for word in ("power", "gpu3", "unread", "ana") if word in text]
    assert text.count("xid: 79") == text.count("kind: reboot") == 1
    assert cli("policy", "test", "i.test.yaml").code == 0
    for old, new in [("> 80", "> 85"), ("for: 15m", "for: 14m"), ("avoid", "none")]:
        write("site.yaml", POLICY.replace(old, new))
        result = cli("policy", "test", "i.test.yaml", "--json").json
        assert (result["failed"], result["errors"]) == (1, []), new


def test_one_rule_needs_only_its_own_signals(cli, files, write):
    made = cli("policy", "extract", "r.jsonl", *STRETCH, "--policy", "site.yaml", "--rule", "ecc")
    assert "ecc_correctable" in made.out and "temperature" not in made.out
    assert cli("policy", "test", write("i.test.yaml", made.out)).code == 0


def test_the_builtin_policy_and_all_nodes_are_the_default(cli, write):
    write("r.jsonl", recording(*(line for line in incident() if 3900 < line["time"] - T0 < 4200)))
    made = cli("policy", "extract", "r.jsonl", "--output", "i.test.yaml")
    assert (made.code, made.err) == (0, "") and "fatal-xid" in Path("i.test.yaml").read_text()
    assert cli("policy", "test", "i.test.yaml").code == 0


def test_a_spike_between_two_minutes_is_kept(cli, write):
    write("site.yaml", "version: 1\nrules: [{name: hot, when: temperature > 90, severity: ticket}]")
    heat = {second: 90.001 if second == 135 else 50 for second in range(5, 300, 10)}
    lines = [
        {"node": "a", "time": T0 + at, "gpus": [{"index": 0, "signals": {"temperature": heat[at]}}]} for at in heat
    ]
    made = cli("policy", "extract", write("r.jsonl", recording(*lines)), "--policy", "site.yaml", "--json").json
    assert (made["findings"], made["step_seconds"], made["warnings"]) == (1, 10, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--nodes", "gpu9"], "no report of those nodes"),
        (["--nodes", "gpu[1"], "--nodes"),
        (["--from", "2040-01-01"], "it ends at 2027-01-15T09:39:48Z"),
        (["--to", "2020-01-01"], "it starts at 2027-01-15T08:00:00Z"),
        (["--from", "1h", "--to", "2h"], "later than"),
        (["--rule", "fatal-xi"], "fatal-xid"),
        (["--output", "site.yaml"], ".test.yaml"),
    ],
)
def test_mistakes(cli, files, arguments, cause):
    result = cli("policy", "extract", "r.jsonl", *arguments)
    assert result.code == 1 and cause in result.err


def test_a_month_between_two_lines_is_refused_before_it_is_played(cli, write):
    lines = [{"node": "a", "time": T0 + at, "gpus": [{"index": 0}]} for at in (0, 30 * 86400)]
    result = cli("policy", "extract", write("r.jsonl", recording(*lines)))
    assert result.code == 1 and "--from and --to" in result.err


@given(st.lists(st.sampled_from([None, 0.0, 1.0, 2.0, 3.0, -1.0, 0.1, 1e-7, 1e17]), min_size=1, max_size=30))
def test_a_series_reads_back_as_it_was(values):
    assert expand(series_text(list(values), 10), 10, len(values)) == values
