import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.tools.policy_test.expectations import unmatched
from healthguard.tools.policy_test.series import expand


@pytest.mark.parametrize(
    ("text", "samples"),
    [
        ("5", [5, 5, 5]),
        ("5x2 7", [5, 5, 5, 7, 7]),
        ("0+10x3", [0, 10, 20, 30, 30]),
        ("-2-4x2", [-2, -6, -10]),
        ("1 _x2 3 _", [1, None, None, 3, None, None]),
        ("0+10x3m _x2m 1", [0, 10, 20, None, None, 1]),
        ("0.1+0.1x2", [0.1, 0.2, 0.3]),
        ("1Ki+1kiX1 1e+3 true\nFalse", [1024, 2048, 1000, 1, 0]),
        ("1x100000 2", [1, 1]),
        ("1x9999w", [1, 1]),
    ],
)
def test_samples(text, samples):
    assert expand(text, 60, len(samples)) == samples


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ", "empty"),
        ("0+10", "no part of a series"),
        ("1,2", "no part of a series"),
        ("nan", "no part of a series"),
        ("1x100001", "the limit is 100,000"),
        ("1e999", "too large"),
        ("1x90s", "not a whole number of steps"),
        ("1x5y", "not a duration"),
        ("_x0", "no length"),
    ],
)
def test_mistakes(text, cause):
    with pytest.raises(ValueError, match=cause):
        expand(text, 60, 5)


@given(st.text("019.+-_xemGi ", max_size=20))
def test_any_text_fills_the_length_or_is_refused(text):
    try:
        samples = expand(text, 60, 7)
    except ValueError:
        return
    assert len(samples) == 7


def test_a_loose_entry_gives_way_to_precise_ones():
    assert unmatched(["abc", "ab", "a"], "abc", lambda want, one: one in want) == ([], [])
    assert unmatched(["ab", "a", "a"], "abc", lambda want, one: one in want) == (["a"], ["c"])
