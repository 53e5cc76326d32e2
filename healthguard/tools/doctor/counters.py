"""The counters file for dcgm-exporter, and which of its fields give a signal.

It uses DCGM's older names, which later releases keep as aliases. A row that only some releases know is a comment until
a release is named, since one unknown name stops the exporter. So does a bit mask, from release 4.9 on.
"""

import re
from functools import cache
from importlib.resources import files

from healthguard.model.errors import UserError
from healthguard.vendors.nvidia.metrics import MADE_FROM, NVIDIA

_LATER = re.compile(r"^# From ([\d.]+): (.*)$", re.MULTILINE)
_BIT_MASKS = re.compile(r"^(?=DCGM_FI_DEV_(?:CLOCKS_EVENT_REASONS|FABRIC_HEALTH_MASK)\b)", re.MULTILINE)
_RELEASE = re.compile(r"v?(?:\d+\.\d+\.\d+-)?(\d{1,4}(?:\.\d{1,4}){0,2})(?:-[a-z][\w.\-]*)?", re.ASCII)
"""An image's tag starts with DCGM's version, and ends with the distribution."""


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


@cache
def _shipped() -> str:
    return files(__package__).joinpath("dcgm-counters.csv").read_text()


def counters_file(exporter: str | None = None) -> str:
    """Without a release, the rows that every exporter from 4.0 to 4.8 knows. Raises UserError."""
    if exporter is None:
        return _shipped()
    found = _RELEASE.fullmatch(exporter.strip().lower().partition("@")[0].rpartition(":")[2])
    if not found:
        raise UserError(f"'{exporter}' is not a release of dcgm-exporter; write its version or its tag, as 4.5.3-4.8.2")
    release = _numbers(found[1])
    if release < (3, 4):
        raise UserError(f"there is no counters file for dcgm-exporter {found[1]}; the oldest is for 3.4")
    text = _LATER.sub(lambda row: row[2] if release >= _numbers(row[1]) else row[0], _shipped())
    if release >= (4, 9):
        return _BIT_MASKS.sub("# Only before 4.9: ", text)
    return text.replace("_CLOCKS_EVENT_REASONS", "_CLOCK_THROTTLE_REASONS") if release < (4,) else text


def rows(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(",")] for line in text.splitlines() if line and line[0] != "#"]


@cache
def fields_for(signal: str) -> tuple[str, ...]:
    """The signal's fields in the counters file, or else the first DCGM field that gives it. Empty if there is none."""
    listed = {row[0] for row in rows(_LATER.sub(r"\2", _shipped()))}
    names = [name for row in NVIDIA if row.signal in MADE_FROM.get(signal, (signal,)) for name in row.names]
    return tuple(dict.fromkeys([name for name in names if name in listed] or names[:1]))


@cache
def with_release(field: str) -> str:
    """The field's name, with the releases that take it if others would stop on it."""
    first = {row.partition(",")[0]: release for release, row in _LATER.findall(_shipped())}
    limits = [f"from release {first[field]}"] if field in first else []
    limits += ["before release 4.9"] if _BIT_MASKS.match(field) else []
    return f"{field} (only {' and '.join(limits)})" if limits else field
