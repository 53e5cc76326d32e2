import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.model.signals import Registry, Scope, Signal, Unit
from healthguard.policy.conditions import compile_condition, constant
from healthguard.policy.expressions import Arithmetic, Comparison, Logic, Not, Number, Read, Window, inputs
from healthguard.policy.grammar import ExpressionError

REGISTRY = Registry([Signal("order_notes", Scope.GPU, Unit.FLAG)])


def compiled(text, scope=Scope.GPU):
    return compile_condition(text, scope, REGISTRY)


def read(name, scope=Scope.GPU):
    return Read(REGISTRY.find(scope, name))


def flag(name):
    return Comparison(">", read(name), Number(0))


def test_not_binds_tighter_than_and_which_binds_tighter_than_or():
    busy = Comparison(">", read("util"), Number(0.5))
    assert compiled("lost or not util > 0.5 and allocated") == Logic(
        "or", flag("lost"), Logic("and", Not(busy), flag("allocated"))
    )


def test_windows_and_signs():
    window = Window("slope", read("power").signal, 5400)
    assert compiled("slope(power[1h30m]) <= -1.5e-3") == Comparison("<=", window, Number(-0.0015))
    assert compiled("-power < 1").left == Arithmetic("-", Number(0), read("power"))


def test_names_may_start_like_keywords_and_checks_may_hold_dashes():
    assert compiled("order_notes") == flag("order_notes")
    assert compiled("check.ib-0 >= 2", Scope.NODE).left == read("check.ib-0", Scope.NODE)


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("NOT lost AND AVG(Util[5m])>.5 Or allocated", "not lost and avg(util[5m]) > 0.5 or allocated"),
        ("((lost))\n and\tmax( lost [ 300s ] )", "lost > 0 and max(lost[5m]) > 0"),
        ("util * 100 > +8E1", "(util * 100) > 80"),
        ("util > 80/100", "util > (80 / 100)"),
    ],
)
def test_spellings_that_mean_the_same(text, clean):
    assert compiled(text) == compiled(clean)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" ", "empty"),
        ("temprature > 90", "did you mean 'temperature'?"),
        ("increse(pcie_replays[1h]) > 1", "did you mean 'increase'?"),
        ("avg_over_time(util[1h]) > 0.1", "did you mean 'avg'?"),
        ("silent", "is a node signal"),
        ("check.scratch > 1", "scope: node"),
        ("xid == 79", "'xid' key"),
        ("lost == true", "a flag is a condition by itself"),
        ("avg(util[10]) > 0.5", "has no unit"),
        ("avg(util[8d]) > 0.5", "1s to 7d"),
        ("avg(util[0]) > 0.5", "1s to 7d"),
        ("avg(util) > 0.5", "needs a window"),
        ("avg(util)[5m] > 0.5", "must follow one signal"),
        ("avg(util + 1) > 0.5", "takes one signal"),
        ("avg() > 0.5", "takes one signal"),
        ("avg(util, 5m) > 0.5", "avg(util[10m])"),
        ("pcie_replays[5m] > 1", "increase(pcie_replays[5m])"),
        ("temperature", "not a condition"),
        ("util + 1", "not a condition"),
        ("1", "not a condition"),
        ("avg(lost[5m])", "not a condition"),
        ("lost and util", "not a condition"),
        ("lost or 2 > 1", "reads no signal"),
        ("(util > 0.5) + 1 > 1", "cannot be used as a number"),
        ("1 < power < 5", "chained"),
        ("lost = 1", "write '=='"),
        ("lost && allocated", "write 'and'"),
        ("lost || allocated", "write 'or'"),
        ("!lost", "write 'not'"),
        ("power => 1", "write '>='"),
        ("power <> 1", "write '!='"),
        ("util > 80", "write 0.8"),
        ("80 < util", "write 0.8"),
        ("util > 2 * 40", "write 0.8"),
        ("min(sm_active[5m]) > 80", "write 0.8"),
        ("avg(throttle_thermal[5m]) > 80", "write 0.8"),
        ("util > 80%", "0.8"),
        ("util < -1", "ratio from 0 to 1"),
        ("lost == 2", "is 0 or 1"),
        ("temperature > 90C", "takes no unit"),
        ("lost for 5m", "key of the rule"),
        ("rate(power[5m]) > 1", "takes a counter"),
        ("max(pcie_replays[5m]) > 1", "is a counter"),
        ("power / 0 > 1", "divides by zero"),
        ("power / (1 - 1) > 1", "divides by zero"),
        ("power > 1e999", "too large"),
        ("power > 1e200 * 1e200", "too large"),
        ("power >", "ends too soon"),
        ("(power > 1", "never closed"),
        ("> 1", "cannot start"),
        ("__import__('os')", "unexpected"),
        pytest.param("not " * 400 + "lost", "nested", id="deep logic"),
        ("default(power) > 1", "two values"),
        ("default(avg(power[5m]), 1, 2) > 1", "two values"),
        ("default(1, power) > 1", "must read a signal"),
        ("default(util, 50) > power", "ratio"),
        ("default(median(power by node), 0) > power", "put it inside"),
        ("default(power, 0) < 1", "defaults alone"),
        ("lost or not default(allocated, 0)", "defaults alone"),
        ("default(lost, 0.5) and lost", "is a number"),
        ("power > 1,5", "decimal point"),
        pytest.param("-" * 1900 + "1 > power", "nested", id="deep signs"),
        pytest.param("lost or " * 300 + "lost", "longer than", id="long"),
    ],
)
def test_mistakes(text, words):
    with pytest.raises(ExpressionError) as caught:
        compiled(text)
    [cause] = caught.value.errors
    assert words in cause


def test_each_wrong_part_is_reported():
    with pytest.raises(ExpressionError) as caught:
        compiled("utl > powr and util > 80")
    assert len(caught.value.errors) == 3


SUMS = st.recursive(
    st.integers(1, 9).map(lambda number: (str(number), number)),
    lambda inner: st.one_of(
        inner.map(lambda a: (f"-({a[0]})", -a[1])),
        st.tuples(inner, inner, inner).map(
            lambda t: (f"({t[0][0]} - {t[1][0]} * {t[2][0]} / 4 / 2 - 1)", t[0][1] - t[1][1] * t[2][1] / 4 / 2 - 1)
        ),
    ),
    max_leaves=8,
)


@given(SUMS)
def test_arithmetic_has_the_usual_precedence(case):
    text, value = case
    assert constant(compiled(f"power > {text}").right) == pytest.approx(value)


WORDS = ["util", "lost", "pcie_replays", "avg", "rate", "[5m]", "and", "or", "not", "0", "1e9", *"()[]<>=+-*/.", "=="]


@given(st.text() | st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join))
def test_any_text_is_a_condition_on_a_signal_or_is_refused(text):
    try:
        assert list(inputs(compiled(text)))
    except ExpressionError as error:
        assert error.errors
