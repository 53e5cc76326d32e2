import pytest

from healthguard.model.durations import parse_duration
from healthguard.model.text import format_duration


@pytest.mark.parametrize(
    ("text", "seconds"), [("0s", 0), ("250ms", 0.25), ("1m30s", 90), ("1h30m", 5400), ("2d", 172800)]
)
def test_durations_are_read_and_written(text, seconds):
    assert parse_duration(text) == seconds
    assert format_duration(seconds) == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5", "no unit"),
        ("", "not a"),
        ("-5m", "not a"),
        ("1h30", "not a"),
        ("5M", "not a"),
        ("9" * 400 + "s", "too long"),
    ],
    ids=lambda text: text[:10],
)
def test_a_mistake_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_duration(text)
