import pytest

from healthguard.config.settings import load_config
from healthguard.tools.doctor.lifetime import check_lifetime_counters

LIFETIME = "DCGM_FI_DEV_ECC_DBE_AGG_TOTAL"


@pytest.fixture
def problems(configure, tmp_path):
    def problems(**config):
        configure(**config)
        loaded = load_config(tmp_path / "config.yaml")
        return list(check_lifetime_counters(loaded, loaded.policy()))

    return problems


def source(address, query, signal="ecc_uncorrectable"):
    return {"type": "prometheus", "url": f"http://{address}", "queries": [{"signal": signal, "query": query}]}


@pytest.mark.parametrize(
    ("query", "warns"),
    [
        (f'max by (UUID) ({LIFETIME}{{job="dcgm"}})', True),
        (f'last_over_time({{__name__="{LIFETIME}"}}[5m])', True),
        ("nvidia_smi_ecc_errors_uncorrected_aggregate_total", True),
        ("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", True),
        ("DCGM_FI_DEV_RETIRED_DBE", True),
        ('DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{job="agg"}', False),
        (f"increase({LIFETIME}[1h])", False),
        (f"{LIFETIME} - {LIFETIME} offset 1d", False),
    ],
)
def test_a_query_for_a_signal_that_starts_again_with_the_driver(problems, nobody, query, warns):
    found = problems(sources=[source(nobody, query)])
    assert [one.rules for one in found] == [("uncorrectable-ecc",)] * warns
    assert all("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL" in one.fix for one in found)


def test_a_lifetime_signal_may_have_a_lifetime_counter(problems, nobody):
    assert problems(sources=[source(nobody, "DCGM_FI_DEV_RETIRED_DBE", "retired_pages")]) == []


@pytest.mark.parametrize(
    ("when", "action", "warns"),
    [("dbe > 0", "cordon", True), ("dbe > 0", "none", False), ("increase(dbe[1h]) > 0", "cordon", False)],
)
def test_a_sites_own_signal_counts_if_a_repair_must_clear_it(problems, when, action, warns):
    rule = {"name": "ours", "when": when, "severity": "ticket", "action": action, "clear": "repair"}
    found = problems(rules=[rule], signals=[{"name": "dbe", "unit": "counter", "metric": LIFETIME}])
    assert [one.rules for one in found] == [("ours",)] * warns


def test_the_command_warns(doctor):
    result = doctor(signals=[{"name": "repair_pending", "metric": LIFETIME}])
    assert result.one("signals.lifetime", LIFETIME)["severity"] == "warning"
