"""Inputs that once crashed a parser or took it quadratic time, which at these sizes outlasts the timeout."""

import pytest

from healthguard.model.hosts import expand, fold
from tests.fuzz.targets import TARGETS

LONG = 500_000
NODE = b"0NodeName=a\n   State=A Weight=1\n   Comment=a"
TARGETED = b'sources: [{type: exporter, targets: [&a "http://n[1-2000]/",' + b"*a," * 10_000 + b"]}]"
FOUND = {
    "nested too deep for the stack": ("gate_wire", b'{"x":' + b"[" * LONG, False),
    "not UTF-8": ("gate_wire", b'{"cluster":"\xff"}', False),
    "a long word in gres.conf": ("slurm_listings", b"4" + b"a" * LONG, True),
    "open brackets in gres.conf": ("slurm_listings", b"4Name=gpu File=" + b"[" * LONG, True),
    "open parentheses in a job's GRES": ("slurm_listings", b"2" + b"a(" * 200_000, True),
    "a comment that imitates fields": ("slurm_listings", NODE + b"\n   Topology=a" * 100_000 + b"\nx\n\n", True),
    "digits with no unit": ("durations_and_series", b"1" * LONG + b"z", False),
    "open process names": (
        "nvidia_smi",
        b"<nvidia_smi_log>" + b"<process_name>" * 100_000 + b"</nvidia_smi_log>",
        True,
    ),
    "one target through many aliases": ("config_yaml", TARGETED, True),
}


@pytest.mark.parametrize("name", FOUND)
def test_it_is_taken_or_refused(name):
    target, data, taken = FOUND[name]
    assert TARGETS[target](data) is taken


def test_scattered_names_with_several_numbers_fold_and_expand():
    names = {f"ip-10-{n % 61}-{n * n % 251}-{last:02}" for n in range(1500) for last in (n % 97, n % 97 + 1)} | {
        "login"
    }
    assert sorted(expand(fold(names))) == sorted(names)
    assert "ip-10-0-0-[00-01]" in fold(names)


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_starts_from_an_input_that_its_parser_takes(name):
    assert sum(map(TARGETS[name], TARGETS[name].seeds))
