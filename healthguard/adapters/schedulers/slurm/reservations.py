"""Reads Slurm's list of reservations. A node's own flags show a reservation only some seconds after it has begun."""

import re
from collections.abc import Iterable

from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmReservation
from healthguard.model.hosts import expand
from healthguard.model.text import one_line

BEGINS_WITHIN = 2.0
"""A reservation that begins this soon counts as begun, because our clock and slurmctld's may differ."""
_START = re.compile(r"^ReservationName=", re.MULTILINE)


def parse_reservations(output: bytes) -> list[SlurmReservation]:
    """Parses `scontrol show reservation`, which must run with SLURM_TIME_FORMAT=%s. Raises SlurmError."""
    before, *blocks = _START.split(output.decode(errors="replace"))
    if not blocks and "No reservations" not in before:
        raise SlurmError(f"scontrol's output is not a list of reservations: {before[:80]!r}")
    found = []
    for block in blocks:
        start, end, nodes, flags = (_field(block, key) for key in ("StartTime", "EndTime", "Nodes", "Flags"))
        if start.isdecimal():
            name, maint = block.partition(" StartTime=")[0], "MAINT" in flags.split(",")
            ends = float(end if end.isdecimal() else "inf")
            found.append(SlurmReservation(name=name, start=float(start), end=ends, nodes=nodes, maint=maint))
    return found


def _field(block: str, key: str) -> str:
    found = re.search(rf" {key}=(\S*)", block)
    return found[1] if found and found[1] != "(null)" else ""


def covering(reservations: Iterable[SlurmReservation], node: str, now: float) -> str | None:
    """Describes a reservation that the node is in now. Raises SlurmError."""
    for one in reservations:
        try:
            if one.nodes and one.start - BEGINS_WITHIN <= now < one.end and node in expand(one.nodes):
                return f"the reservation {one_line(one.name, 100)}{' (MAINT)' if one.maint else ''}"
        except ValueError as error:
            raise SlurmError(str(error)) from None
    return None
