"""A real PostgreSQL on loopback: Debian's, as installed, or else conda-forge's, unpacked into the checkout."""

import asyncio
import contextlib
import fcntl
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.clusters.processes import free_port, wait_for

SERVERS = Path(__file__).resolve().parents[2] / ".servers"
USER, PASSWORD = "healthguard", "correct-horse-battery"


def install():
    """Returns the folder of its programs. It does nothing when they are already there."""
    if found := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return found[-1].parent
    prefix = SERVERS / "postgresql"
    SERVERS.mkdir(exist_ok=True)
    with open(SERVERS / "postgresql.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            asyncio.run(_from_conda_forge(prefix))
            (prefix / "installed").touch()
    return prefix / "bin"


async def _from_conda_forge(prefix):
    import rattler

    records = await rattler.solve(["conda-forge"], ["postgresql"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


class Postgres:
    """Ready when made. Its data is in a temporary folder, since under root it runs as `nobody`."""

    def __init__(self):
        self._programs, self.port, self._numbers = install(), free_port(), itertools.count(1)
        self.folder = Path(tempfile.mkdtemp(prefix="healthguard-postgres-"))
        self._as, self._server = {"cwd": self.folder}, None
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        try:
            initdb = [self._programs / "initdb", "-D", "data", "-U", "postgres", "-E", "UTF8", "--no-locale", "-N"]
            done = subprocess.run(initdb, capture_output=True, text=True, **self._as)
            assert done.returncode == 0, done.stdout + done.stderr
            rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
            (self.folder / "data" / "pg_hba.conf").write_text(rules)
            self.start()
            self.sql(f"CREATE ROLE {USER} LOGIN PASSWORD '{PASSWORD}'")
        except BaseException:
            self.close()
            raise

    def database(self, options=""):
        """The URL of a new, empty database, for a role that owns it and has no other rights."""
        name = f"state{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} OWNER {USER} {options}")
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def sql(self, statement, url=None):
        """Returns the rows, if any. Without a URL it runs as the superuser."""
        url = url or f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(url, autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        if self._server and self._server.poll() is None:
            return
        argv = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        argv += ["-c", "shared_buffers=16MB"]
        with open(self.folder / "log", "ab") as log:
            self._server = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **self._as
            )
        wait_for(self._ready, "PostgreSQL to start", timeout=60)

    def _ready(self):
        assert self._server.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError):
            return self.sql("SELECT 1")

    def stop(self, crash=False):
        """With `crash` it says no goodbye, and the next start recovers from its log."""
        if self._server and self._server.poll() is None:
            self.thaw()
            self._server.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._server.wait(60)

    def freeze(self):
        """Connections stay open, and nothing is answered."""
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number):
        # Each of its children leads a process group of its own.
        self._server.send_signal(number)
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                if int(stat.read_text().rpartition(")")[2].split()[1]) == self._server.pid:
                    os.kill(int(stat.parent.name), number)

    def close(self):
        self.stop(crash=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """A test may leave it stopped or frozen."""
    yield postgres_server
    postgres_server.start()
    postgres_server.thaw()


if __name__ == "__main__":
    print(install())
