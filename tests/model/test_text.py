import pytest

from healthguard.model.text import (
    decode,
    format_bytes,
    format_elapsed,
    format_exact_duration,
    format_number,
    format_percent,
    format_tenths,
    iso_time,
    one_line,
    plural,
    utc,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_saved_file_reads_the_same_in_any_encoding(encoding):
    assert decode("90 °C\r\nb\rc".encode(encoding)) == "90 °C\nb\nc"


def test_one_line_drops_control_characters_and_keeps_its_limit():
    assert one_line(" a\r\n\x1bb\u202e\ud800") == "a b"
    assert one_line("x" * 11, 10) == "xxxxxxx..."


def test_plural():
    assert [plural(count, "node") for count in (0, 1)] == ["0 nodes", "1 node"]


@pytest.mark.parametrize(
    ("value", "digits", "shown"),
    [
        (0.12345, 3, "0.123"),
        (999.6, 3, "1000"),
        (1234567.8, 3, "1234568"),
        (-12.3456, 4, "-12.35"),
        (None, 3, "unknown"),
    ],
)
def test_a_number_is_rounded_but_keeps_its_whole_digits(value, digits, shown):
    assert format_number(value, digits) == shown


def test_shares_sizes_and_times():
    assert [format_tenths(12.0), format_tenths(1234.56, "+,"), format_percent(0.12345)] == ["12", "+1,234.6", "12.3%"]
    assert [format_bytes(512), format_bytes(1.5 * 2**30), format_bytes(2**50)] == ["512 B", "1.5 GiB", "1024 TiB"]
    assert [format_elapsed(-3), format_elapsed(0.7), format_exact_duration(90061.5)] == ["0s", "1s", "25h1m1.5s"]
    assert [utc(None), utc(86400), iso_time(86400)] == ["", "1970-01-02 00:00:00", "1970-01-02T00:00:00Z"]
