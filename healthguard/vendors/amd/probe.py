"""Reads AMD GPUs by running amd-smi. Only one runs at a time, even if it hangs and cannot be killed."""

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
from healthguard.vendors.probes import KILL_AFTER, GpuReading, ProbeBackoff, without_usage

_IDENTITY = ("uuid", "pci", "model", "serial", "vbios")
_IDENTITIES_VALID_FOR = 600.0


class _Run:
    """One reading, in a thread of its own."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.done = threading.Event()
        self.reading = GpuReading()
        self.process: subprocess.Popen[bytes] | None = None
        self.cancelled = False

    def kill(self) -> None:
        if (process := self.process) and process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


class AmdProbe:
    def __init__(self, program: str, kill_after: float = KILL_AFTER) -> None:
        self._program, self._kill_after = program, kill_after
        self._lock = threading.Lock()
        self._run: _Run | None = None
        self._late: _Run | None = None
        self._backoff = ProbeBackoff()
        self._hung = False
        self._versions: dict[str, str] = {}
        self._identities: dict[int, Gpu] = {}
        self._static = ""
        """The output of `amd-smi static`, which has each GPU's limits."""
        self._identified: tuple[float, set[int | None]] = 0.0, set()

    def read(self, timeout: float) -> GpuReading:
        with self._lock:
            run, late, self._late = self._run, self._late, None
            joined = run is not None and not run.done.is_set()
            if run is None or (not joined and self._backoff.due()):
                run = self._run = _Run()
                threading.Thread(target=self._work, args=(run,), name="amd-smi", daemon=True).start()
        if run.done.wait(timeout):
            return without_usage(_copy(run.reading)) if joined else _copy(run.reading)
        self._late = run
        now = time.monotonic()
        if late and late.reading.gpus is not None and now - late.began < 2 * self._kill_after:
            return without_usage(_copy(late.reading))
        self._hung = True
        return GpuReading(hung=True, error=f"amd-smi has not answered for {now - run.began:.0f} s")

    def close(self) -> None:
        if run := self._run:
            run.cancelled = True
            run.kill()
            run.done.wait(5)
        self._backoff, self._late, self._identified = ProbeBackoff(), None, (0.0, set())

    def _work(self, run: _Run) -> None:
        try:
            metric, static = self._output(run, "metric"), self._static
            gpus = _gpus_in(metric, static)
            self._identify(run, {gpu.index for gpu in gpus})
            if self._static != static:
                gpus = _gpus_in(metric, self._static)
            self._hung, self._backoff = False, ProbeBackoff()
            run.reading = GpuReading([self._named(gpu) for gpu in gpus], dict(self._versions), hung=False)
        except subprocess.TimeoutExpired:
            self._hung = True
            run.reading = GpuReading(hung=True, error=f"amd-smi did not answer within {self._kill_after:.0f} s")
        except Exception as error:
            self._hung = self._hung and run.cancelled
            self._backoff.failed()
            run.reading = GpuReading(hung=self._hung, error=f"amd-smi cannot be used: {error}"[:400])
        finally:
            run.done.set()

    def _identify(self, run: _Run, indices: set[int | None]) -> None:
        """Reads the GPUs' identities. Indices shift when a GPU is lost, so any change in them discards the old ones."""
        when, known = self._identified
        if indices != known:
            self._identities, self._static = {}, ""
        elif run.began - when < _IDENTITIES_VALID_FOR:
            return
        for command in ("static", "list"):
            try:
                text = self._output(run, command)
                found = parse_amd_identities(text)
                self._versions |= parse_amd_smi(text, "localhost", f"amd-smi {command}")[0].versions
            except (OSError, InputError):
                continue
            self._static = text if command == "static" else self._static
            for index, gpu in found.items():
                self._identities[index] = _with_identity(self._identities.get(index, gpu), gpu)
        if self._identities:
            self._identified = run.began, indices

    def _named(self, gpu: Gpu) -> Gpu:
        known = None if gpu.index is None else self._identities.get(gpu.index)
        return _with_identity(gpu, known) if known else gpu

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
                output, errors = process.communicate(timeout=self._kill_after)
            finally:
                run.kill()
        if process.returncode:
            words = " ".join((errors or output).decode(errors="replace").split())
            raise OSError(f"`{command}` ended with status {process.returncode}: {words}")
        return output.decode(errors="replace")


def _gpus_in(metric: str, static: str) -> list[Gpu]:
    return [gpu for report in parse_amd_smi(metric, "localhost", "amd-smi metric", static) for gpu in report.gpus or ()]


def _with_identity(gpu: Gpu, known: Gpu) -> Gpu:
    return replace(gpu, **{field: value for field in _IDENTITY if (value := getattr(known, field))})


def _copy(reading: GpuReading) -> GpuReading:
    """Several callers can get the reading of one run, and each may change its copy."""
    gpus = reading.gpus and [replace(gpu, signals=dict(gpu.signals)) for gpu in reading.gpus]
    return replace(reading, gpus=gpus, events=[])
