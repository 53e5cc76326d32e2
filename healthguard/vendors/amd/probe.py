"""Reads AMD GPUs by running amd-smi. One run at a time: one that cannot be killed gets no successor."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from healthguard.model.errors import InputError
from healthguard.model.report import Gpu
from healthguard.vendors.amd.smi import parse_amd_identities, parse_amd_smi
from healthguard.vendors.probes import PATIENCE, Reading, Retry, overdue

_IDENTITY = ("uuid", "pci", "model", "serial", "vbios")
_IDENTITIES_LAST = 600.0


class _Run:
    """One reading, in a thread of its own."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.done = threading.Event()
        self.reading = Reading()
        self.process: subprocess.Popen[bytes] | None = None
        self.cancelled = False

    def kill(self) -> None:
        if (process := self.process) and process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


class AmdProbe:
    def __init__(self, program: str, patience: float = PATIENCE) -> None:
        self._program, self._patience = program, patience
        self._lock = threading.Lock()
        self._run: _Run | None = None
        self._late: _Run | None = None
        self._retry = Retry()
        self._hung = False
        self._versions: dict[str, str] = {}
        self._identities: dict[int, Gpu] = {}
        self._identified: tuple[float, set[int | None]] = 0.0, set()

    def read(self, timeout: float) -> Reading:
        with self._lock:
            run, late, self._late = self._run, self._late, None
            joined = run is not None and not run.done.is_set()
            if run is None or (not joined and self._retry.due()):
                run = self._run = _Run()
                threading.Thread(target=self._work, args=(run,), name="amd-smi", daemon=True).start()
        if run.done.wait(timeout):
            return overdue(_copy(run.reading)) if joined else _copy(run.reading)
        self._late = run
        now = time.monotonic()
        if late and late.reading.gpus is not None and now - late.began < 2 * self._patience:
            return overdue(_copy(late.reading))
        self._hung = True
        return Reading(hung=True, error=f"amd-smi has not answered for {now - run.began:.0f} s")

    def close(self) -> None:
        if run := self._run:
            run.cancelled = True
            run.kill()
            run.done.wait(5)
        self._retry, self._late, self._identified = Retry(), None, (0.0, set())

    def _work(self, run: _Run) -> None:
        try:
            reports = parse_amd_smi(self._output(run, "metric"), "localhost", "amd-smi metric")
            gpus = [gpu for report in reports for gpu in report.gpus or ()]
            self._identify(run, {gpu.index for gpu in gpus})
            self._hung, self._retry = False, Retry()
            run.reading = Reading([self._named(gpu) for gpu in gpus], dict(self._versions), hung=False)
        except subprocess.TimeoutExpired:
            self._hung = True
            run.reading = Reading(hung=True, error=f"amd-smi did not answer within {self._patience:.0f} s")
        except Exception as error:
            self._hung = self._hung and run.cancelled
            self._retry.failed()
            run.reading = Reading(hung=self._hung, error=f"amd-smi cannot be used: {error}"[:400])
        finally:
            run.done.set()

    def _identify(self, run: _Run, indices: set[int | None]) -> None:
        """Indices shift when a GPU goes, so a change in them voids what is known."""
        when, known = self._identified
        if indices != known:
            self._identities = {}
        elif run.began - when < _IDENTITIES_LAST:
            return
        for command in ("static", "list"):
            try:
                text = self._output(run, command)
                found = parse_amd_identities(text)
                self._versions |= parse_amd_smi(text, "localhost", f"amd-smi {command}")[0].versions
            except (OSError, InputError):
                continue
            for index, gpu in found.items():
                self._identities[index] = _overlaid(self._identities.get(index, gpu), gpu)
        if self._identities:
            self._identified = run.began, indices

    def _named(self, gpu: Gpu) -> Gpu:
        known = None if gpu.index is None else self._identities.get(gpu.index)
        return _overlaid(gpu, known) if known else gpu

    def _output(self, run: _Run, command: str) -> str:
        if run.cancelled:
            raise OSError("the reading was cancelled")
        with subprocess.Popen(
            [self._program, command, "--json"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as process:
            run.process = process
            try:
                output, errors = process.communicate(timeout=self._patience)
            finally:
                run.kill()
        if process.returncode:
            words = " ".join((errors or output).decode(errors="replace").split())
            raise OSError(f"`{command}` ended with status {process.returncode}: {words}")
        return output.decode(errors="replace")


def _overlaid(gpu: Gpu, known: Gpu) -> Gpu:
    return replace(gpu, **{field: value for field in _IDENTITY if (value := getattr(known, field))})


def _copy(reading: Reading) -> Reading:
    """Several callers can get one run's reading."""
    gpus = reading.gpus and [replace(gpu, signals=dict(gpu.signals)) for gpu in reading.gpus]
    return replace(reading, gpus=gpus, events=[])
