"""Runs a command without a shell, in a process group of its own, and keeps a limited part of its output."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from healthguard.model.text import format_duration, one_line

KEPT_BYTES = 4096
_EXIT_POLL_INTERVAL = 0.1


class ProcessResult(NamedTuple):
    status: str
    """The exit code, `timeout` or `error`."""
    error: str = ""
    """Why there is no exit code."""
    stdout: str = ""
    stderr: str = ""
    signalled: bool = False
    """A signal ended the command, or ended the child of a shell."""


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


class CommandRunner:
    """Runs one command at a time. Each site check has one, and so does the task runner."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(
        self,
        command: Sequence[str],
        timeout: float,
        env: Mapping[str, str] | None = None,
        keep: slice = slice(KEPT_BYTES),
        started: Callable[[int], None] = lambda _: None,
    ) -> ProcessResult:
        """`keep` selects the start or the end of each stream. `started` is called with the process id."""
        if self._process and self._process.poll() is None:
            # This happens on a dead mount, for example. Starting another run each time would fill the node.
            return ProcessResult("timeout", "its last run cannot be killed")
        try:
            pipe = subprocess.PIPE
            process = self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True, env=env
            )
        except OSError as error:
            return ProcessResult("error", one_line(f"cannot start {command[0]}: {error.strerror}"))
        started(process.pid)
        assert process.stdout and process.stderr
        with process.stdout, process.stderr:
            stdout, stderr = _read(process, [process.stdout.fileno(), process.stderr.fileno()], timeout, keep)
        code = process.poll()
        if code is None:
            self.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            return ProcessResult("timeout", f"timed out after {format_duration(timeout)}", stdout, stderr)
        if code < 0:
            return ProcessResult("error", f"killed by signal {-code}", stdout, stderr, signalled=True)
        return ProcessResult(
            str(code), "", stdout, stderr, signalled=code - 128 in (signal.SIGHUP, signal.SIGKILL, signal.SIGTERM)
        )

    def kill(self) -> None:
        """Safe to call from any thread."""
        if self._process and self._process.returncode is None:
            kill_group(self._process.pid)


def _read(process: subprocess.Popen[bytes], pipes: list[int], timeout: float, keep: slice) -> list[str]:
    """Reads until the process exits or the time is up. Its own children may keep the pipes open after that."""
    deadline = time.monotonic() + timeout
    kept = dict.fromkeys(pipes, b"")
    while pipes and (left := deadline - time.monotonic()) > 0:
        ended = process.poll() is not None
        for pipe in select.select(pipes, [], [], 0 if ended else min(left, _EXIT_POLL_INTERVAL))[0]:
            data = os.read(pipe, 65536)
            kept[pipe] = (kept[pipe] + data)[keep]
            if not data:
                pipes.remove(pipe)
        if ended:
            break
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(0, deadline - time.monotonic()))
    return [data.decode(errors="replace") for data in kept.values()]
