"""Which of DCGM's health results, as dcgm-exporter serves them, say that a GPU is unhealthy or suspect.

A GPU has one series for each health watch, with the value 0 (pass), 10 (warn) or 20 (fail). DCGM also warns about and
fails healthy GPUs, so the watch and the error code decide what the value means. The facts are from DCGM's
`DcgmHealthWatch.cpp`.
"""

from typing import NamedTuple

from healthguard.vendors.metrics import UNKNOWN, Convert
from healthguard.vendors.nvidia.models import may_have_fabric

_PASS, _WARN, _FAIL = 0, 10, 20


class _Meaning(NamedTuple):
    unhealthy: tuple[int, ...]
    warning: tuple[int, ...]


_MEANINGS: dict[str | None, _Meaning] = {
    None: _Meaning((_FAIL,), (_WARN,)),
    "routine warning": _Meaning((_FAIL,), ()),
    "doubtful failure": _Meaning((), (_WARN, _FAIL)),
    "old xid": _Meaning((), (_FAIL,)),
    "by design": _Meaning((), ()),
}


def health_variant(watch: str, code: str, model: str | None) -> str | None:
    """The key in `_MEANINGS` for a series. The code is empty if the exporter is older than its DCGM."""
    watch, code = watch.upper().removeprefix("DCGM_HEALTH_WATCH_"), code.upper().removeprefix("DCGM_FR_")
    # Most nodes run no IMEX daemon, and most PCIe cards have no NVLink bridge.
    if "IMEX" in watch + code or (code == "NVLINK_DOWN" and not may_have_fabric(model) and "SXM" not in (model or "")):
        return "by design"
    # DCGM remembers an Xid until it restarts. It warns for a job's own Xids, and fails for a contained error too.
    if code == "XID_ERROR":
        return "old xid"
    # One replayed packet fails this watch, and so do links and a fabric that a VM or its host leaves unused.
    if watch == "NVLINK" and code != "NVLINK_CRC_ERROR_THRESHOLD":
        return "doubtful failure"
    # These warn if the clocks were held down at all in the last minute, as they are on any GPU at its power cap.
    return "routine warning" if watch in ("POWER", "THERMAL") else None


def _one_of(results: tuple[int, ...]) -> Convert:
    return lambda raw: float(raw in results) if raw in (_PASS, _WARN, _FAIL) else UNKNOWN


UNHEALTHY = {variant: _one_of(meaning.unhealthy) for variant, meaning in _MEANINGS.items()}
WARNING = {variant: _one_of(meaning.warning) for variant, meaning in _MEANINGS.items()}
