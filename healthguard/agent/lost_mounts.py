"""Reports the file systems that a reboot has not brought back after a disk's fault.

A disk that is dead at the boot logs nothing, and its mount point is then a folder on the root disk. Only the local
file systems of /etc/fstab count, because others come and go with jobs.
"""

import re
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field

from healthguard.agent.files import replace_file
from healthguard.model.report import MAX_TEXT, Event
from healthguard.vendors.host import Host

FILE = "disk-fault.json"
_DISK_FAULTS = ("host.nvme-dead", "host.filesystem-failed")
_LONGEST_TABLE = 2**22
_LOCAL = re.compile(r"/dev/|(PART)?(UUID|LABEL)=")
_NOT_AT_BOOT = frozenset(("noauto", "_netdev"))


class _Fault(Struct):
    boot_id: str = field(name="boot_id")
    """The last boot in which it was reported."""
    mounts: list[str] = field(name="mounts")
    is_lost: bool = field(default=False, name="is_lost")
    """The mounts were absent in that boot. Otherwise they are those that the node had at the disk's fault."""


class LostMounts:
    def __init__(self, folder: Path, boot_id: str, host: Host) -> None:
        self._path, self._boot_id, self._host = folder / FILE, boot_id, host
        self._fault: _Fault | None = None
        with suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
            self._fault = msgspec.json.decode(self._path.read_bytes(), type=_Fault)
        self._had = self._mounted()
        """systemd unmounts a file system as soon as its device is gone, so a look at the fault can be too late."""

    def see(self, event: Event) -> None:
        known = self._fault
        is_known = known and known.boot_id == self._boot_id and not known.is_lost
        if event.kind in _DISK_FAULTS and not event.boot_id and not is_known:
            mounts = self._wanted() & self._had.union(self._mounted(), known.mounts if known else ())
            self._save(_Fault(self._boot_id, sorted(mounts)))

    def check(self) -> Event | None:
        """Call it when the boot has had time to mount its file systems, and again while `is_waiting`."""
        fault, mounted = self._fault, self._mounted()
        self._had |= mounted & self._wanted()
        if fault is None or (fault.boot_id == self._boot_id and not fault.is_lost):
            return None
        lost = sorted(self._wanted().intersection(fault.mounts) - mounted)
        if (left := _Fault(self._boot_id, lost, is_lost=True) if lost else None) != fault:
            self._save(left)
        text = f"healthguard: not mounted after the reboot: {','.join(lost)}"
        return Event("host.mount-lost", text=text[:MAX_TEXT]) if lost and fault.boot_id != self._boot_id else None

    @property
    def is_waiting(self) -> bool:
        """A mount that is only slow must be forgotten once it is there, or each later boot would report it again."""
        return self._fault is not None and self._fault.is_lost

    def _save(self, fault: _Fault | None) -> None:
        self._fault = fault
        with suppress(OSError):
            replace_file(self._path, msgspec.json.encode(fault)) if fault else self._path.unlink()

    def _mounted(self) -> set[str]:
        return {row[1] for row in self._rows("proc/self/mounts")}

    def _wanted(self) -> set[str]:
        """Those that a boot mounts without the network."""
        rows = (row for row in self._rows("etc/fstab") if _LOCAL.match(row[0]))
        return {row[1].rstrip("/") or "/" for row in rows if _NOT_AT_BOOT.isdisjoint("".join(row[3:4]).split(","))}

    def _rows(self, path: str) -> list[list[str]]:
        with suppress(OSError), open(self._host.root / path, errors="replace") as file:
            return [row for line in file.read(_LONGEST_TABLE).splitlines() if len(row := line.split()) > 1]
        return []
