"""A disk that can fill: a small tmpfs in a private mount namespace or, failing that, a limit on file size."""

import errno
import resource
import subprocess
from pathlib import Path

import pytest

from tests.clusters.processes import Process, wait_for

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
MOUNT = ["mount", "-t", "tmpfs", "-o", "size=8m", "state"]


def disk_for(guard):
    guard.state.mkdir()
    possible = subprocess.run([*UNSHARE, *MOUNT, guard.state], capture_output=True).returncode == 0
    return (Tmpfs if possible else FileLimit)(guard)


class Tmpfs:
    def __init__(self, guard):
        self._holder = Process([*UNSHARE, "sleep", "infinity"], guard.folder / "unshare.log")
        pid = self._holder.popen.pid
        wait_for(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n", "the namespace")
        guard.prefix = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials", "--wd=."]
        subprocess.run([*guard.prefix, *MOUNT, guard.state], check=True)
        self._filler = Path(f"/proc/{pid}/root{guard.state}/filler")

    def fill(self):
        with pytest.raises(OSError) as refusal:
            self._filler.write_bytes(bytes(9 * 2**20))
        assert refusal.value.errno == errno.ENOSPC

    def free(self):
        self._filler.unlink()

    def close(self):
        self._holder.kill()


class FileLimit:
    def __init__(self, guard):
        self._guard = guard

    def fill(self):
        size = (self._guard.state / "healthguard.db-wal").stat().st_size
        self._guard.prefix = ["prlimit", f"--fsize={size}:unlimited"]
        self._limit(size)

    def free(self):
        self._guard.prefix = []
        self._limit(resource.RLIM_INFINITY)

    def close(self):
        self._guard.prefix = []

    def _limit(self, size):
        resource.prlimit(self._guard.process.popen.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
