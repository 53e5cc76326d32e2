"""promtool runs the shipped rules over five hours of a healthy controller, and of each kind of trouble."""

import json
import re
from pathlib import Path

import pytest

from tests.clusters.prometheus import promtool

pytestmark = pytest.mark.servers

ROOT = Path(__file__).parents[2]
RULES = ROOT / "monitoring/alerts.yaml"
HEALTHY = {
    'up{job="healthguard"}': "1x300",
    "healthguard_last_decision_timestamp_seconds": "0+60x300",
    "healthguard_store_ok": "1x300",
    "healthguard_leader": "1x300",
    "healthguard_scheduler_ok": "1x295 0 0 1x2",
    "healthguard_notifications_failing": "0x295 1 1 0x2",
    "healthguard_notifications_refused": "5x280 2x19",
    "healthguard_heartbeat_ok": "1x300",
    "healthguard_policy_ok": "1x300",
    'healthguard_nodes{state="healthy"}': "90x300",
    'healthguard_nodes{state="unknown"}': "10x300",
    "healthguard_nodes_over_limit": "0x300",
    "healthguard_paused": "0x200 1x99",
    "healthguard_internal_errors_total": "3x280 0x19",
}
TROUBLES = [
    ("Down", 'up{job="healthguard"}', "1x290 0x9"),
    ("Down", 'up{job="healthguard"}', "1x280"),
    ("NotDeciding", "healthguard_last_decision_timestamp_seconds", "0+60x290 17400x9"),
    ("StoreFailing", "healthguard_store_ok", "1x290 0x9"),
    ("NoLeader", "healthguard_leader", "1x290 0x9"),
    ("SchedulerFailing", "healthguard_scheduler_ok", "1x280 0x19"),
    ("NotifierFailing", "healthguard_notifications_failing", "0x280 1x19"),
    ("MessageRefused", "healthguard_notifications_refused", "0x280 1x19"),
    ("HeartbeatFailing", "healthguard_heartbeat_ok", "1x280 0x19"),
    ("PolicyBroken", "healthguard_policy_ok", "1x280 0x19"),
    ("Blind", 'healthguard_nodes{state="unknown"}', "10x250 40x49"),
    ("OverLimit", "healthguard_nodes_over_limit", "0x250 2x49"),
    ("LeftPaused", "healthguard_paused", "0x50 1x249"),
    ("InternalErrors", "healthguard_internal_errors_total", "0x280 1x19"),
]


def case(series, alerts):
    firing = [{"labels": f'{{alertname="Healthguard{name}"}}', "value": 1} for name in alerts]
    expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": expression, "eval_time": "300m", "exp_samples": firing}],
    }


def test_each_trouble_fires_its_own_rule_and_no_other(tmp_path):
    cases = [case(HEALTHY, []), *(case(HEALTHY | {series: values}, [name]) for name, series, values in TROUBLES)]
    plan = {"rule_files": [str(RULES)], "evaluation_interval": "4m", "tests": cases}
    (tmp_path / "test.yaml").write_text(json.dumps(plan))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yaml")


def test_every_rule_is_well_formed_tried_and_in_the_manual():
    names = re.findall(r"alert: Healthguard(\w+)", RULES.read_text())
    assert f"{len(names)} rules found" in promtool("check", "rules", "--lint-fatal", RULES)
    assert set(names) == {name for name, _, _ in TROUBLES}
    assert re.findall(r"^\| `Healthguard(\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE) == names
