"""`default(A, B)` in a condition."""

import pytest

from healthguard.model.signals import Registry, Scope
from healthguard.policy.conditions import compile_condition
from healthguard.policy.expressions import inputs
from tests.rules.rig import Rig, gpu, policy

HOT = "when: 'temperature > default(temperature_limit, 90)'"


def test_a_signal_with_a_default_is_read_but_not_needed():
    condition = compile_condition("power > DEFAULT (power_limit, sm_clock)", Scope.GPU, Registry())
    assert [str(one) for one in inputs(condition)] == ["power", "sm_clock"]
    assert [str(one) for one in inputs(condition, optional=True)] == ["power", "power_limit", "sm_clock"]


def test_each_gpu_uses_its_own_value_and_the_evidence_shows_no_made_up_one():
    rig = Rig(policy(HOT))
    limits = gpu(0, temperature=95, temperature_limit=99), gpu(1, temperature=85, temperature_limit=80)
    rig.run(10, *limits, gpu(2, temperature=95), gpu(3, temperature=85))
    assert [one.evidence.values for one in rig.findings] == [
        {"temperature": 85, "temperature_limit": 80},
        {"temperature": 95, "temperature_limit": None},
    ]


def test_the_limit_from_one_source_holds_for_the_temperature_from_another():
    rig = Rig(policy(HOT))
    rig.send(gpu(temperature=94, temperature_limit=99), source="agent")
    rig.run(30, gpu(temperature=95), source="exporter")
    assert rig.rules == []


def test_silence_clears_nothing():
    rig = Rig(policy(f"{HOT}, clear: 1m"))
    rig.run(10, gpu(temperature=95))
    rig.run(600)
    assert rig.rules == ["r0"]
    rig.run(70, gpu(temperature=60))
    assert rig.rules == []


def test_a_window_that_is_filling_does_not_take_the_default():
    rig = Rig(policy("when: 'lost and default(avg(util[10m]), 0) < 0.5'"))
    rig.run(60, gpu(0, lost=1, util=1), gpu(1, lost=1))
    assert rig.finding.evidence.gpu.index == 1


@pytest.mark.parametrize(("after", "rules"), [({"temperature": 60}, []), ({"power": 70}, ["r0"])])
def test_the_proof_of_a_repair_needs_only_the_signals_without_a_default(after, rules):
    rig = Rig(policy(f"{HOT}, clear: repair"))
    rig.run(10, gpu(temperature=95), boot_id="one")
    rig.run(1500, gpu(**after), boot_id="two")
    assert rig.rules == rules
