"""Matches a device against the patterns of those that are left alone. It is small, for the NVML child."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

IGNORED = "ignored"
"""The only signal of a device that is left alone."""


def matches(patterns: Iterable[str], *names: str | None) -> bool:
    """The patterns are in lower case."""
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns for name in names if name)


def matches_gpu(patterns: Iterable[str], uuid: str | None, pci: str | None) -> bool:
    """`pci` has no function."""
    return matches(patterns, uuid, pci, pci and f"{pci}.0")
