import math

import pytest

from healthguard.model.signals import Registry, Scope, Signal, Unit, is_measured


@pytest.mark.parametrize("blank", [math.nan, math.inf, 2147483632, 4294967295, 140737488355328, 9223372036854775794])
@pytest.mark.parametrize("unit", Unit)
def test_no_unit_accepts_a_blank(unit, blank):
    signal = Signal("any", Scope.GPU, unit)
    assert signal.accepts(1) and not signal.accepts(blank)


def test_checks_are_a_family_of_the_node_scope():
    registry = Registry()
    assert registry.find(Scope.NODE, "check.scratch").unit is Unit.STATUS
    assert registry.find(Scope.NODE, "check.") is registry.find(Scope.GPU, "check.scratch") is None


def test_configuration_adds_signals_but_redefines_none():
    fan = Signal("fan", Scope.GPU, Unit.RATIO)
    assert Registry([fan]).find(Scope.GPU, "fan") is fan
    assert Registry().find(Scope.GPU, "fan") is None
    with pytest.raises(ValueError, match="already"):
        Registry([Signal("util", Scope.GPU, Unit.NUMBER)])


def test_a_name_that_a_release_left_free_can_still_be_declared_and_fed():
    count = Signal("gpu_count", Scope.NODE, Unit.NUMBER)
    registry = Registry([count, Signal("repair_pending", Scope.GPU, Unit.NUMBER)])
    assert is_measured(registry.find(Scope.NODE, "gpu_count"))
    assert not is_measured(Registry().find(Scope.NODE, "gpu_count"))
    assert registry.find(Scope.GPU, "repair_pending").unit is Unit.FLAG
    with pytest.raises(ValueError, match="already"):
        Registry([count, count])
