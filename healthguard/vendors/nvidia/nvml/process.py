"""The parent's side of the NVML child. It starts the child, sends it requests, collects its replies and ends it."""

import importlib.util
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from healthguard.model.report import Event, Gpu

_START = """
import sys; sys.path += sys.argv[1:]
from healthguard.memory_budget import defer_ctypes_util; defer_ctypes_util()
from healthguard.vendors.nvidia.nvml.child import main; main()
"""


class _Message(Struct):
    count: int | None = None
    versions: dict[str, str] = {}
    at: int | None = None
    gpu: Gpu | None = None
    activity: dict[int, dict[str, float]] = {}
    xid: Event | None = None
    done: bool = False
    outdated: bool = False
    error_code: int = 0
    error: str = ""


class PartialReading(Struct):
    """The part of one reading that has arrived so far."""

    asked: float
    count: int | None = None
    versions: dict[str, str] = {}
    gpus: dict[int, Gpu] = {}
    at: int | None = None
    """The GPU that is being read."""
    done: bool = False
    error_code: int = 0
    error: str = ""

    def take(self, message: _Message) -> None:
        if message.count is not None:
            self.count, self.versions = message.count, message.versions
        self.at = message.at
        if message.gpu and message.gpu.index is not None:
            self.gpus[message.gpu.index] = message.gpu
        for index in message.activity.keys() & self.gpus.keys():
            self.gpus[index].signals = {**message.activity[index], **self.gpus[index].signals}
        self.done, self.error_code, self.error = message.done, message.error_code, message.error


class NvmlChild:
    """One child process. `changed` guards `partial` and `ended`, and is notified when a reading or the process ends."""

    def __init__(self, changed: threading.Condition, on_xid: Callable[[Event], None]) -> None:
        self._changed, self._on_xid = changed, on_xid
        self.partial: PartialReading | None = None
        self.readings = 0
        self.ended = False
        self.outdated = False
        """Its NVML has been replaced on the disk."""
        folders = [Path(__file__).parents[4]]
        if (binding := importlib.util.find_spec("pynvml")) and binding.origin:
            folders.append(Path(binding.origin).parent)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        threading.Thread(target=self._listen, name="nvml", daemon=True).start()

    def ask(self, read_last: list[int], skip: Sequence[str]) -> PartialReading:
        self.partial = PartialReading(time.monotonic())
        self.readings += 1
        self._send(read_last=read_last, skip=skip)
        return self.partial

    def watch(self, wanted: bool) -> None:
        self._send(watch=wanted)

    def kill(self, wait: float) -> bool:
        """Returns whether the process is gone. One that is stuck in the kernel survives any signal."""
        self.ended = True
        self._process.kill()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait)
        return self._process.returncode is not None

    @property
    def status(self) -> int | None:
        return self._process.returncode

    def _send(self, **request: object) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        decoder = msgspec.json.Decoder(_Message)
        with self._process.stdout as lines:
            for line in lines:
                try:
                    message = decoder.decode(line)
                except msgspec.DecodeError:
                    continue
                if message.xid:
                    self._on_xid(message.xid)
                    continue
                with self._changed:
                    self.outdated |= message.outdated
                    if self.partial:
                        self.partial.take(message)
                    if message.done:
                        self._changed.notify_all()
        with self._changed:
            self.ended = True
            self._changed.notify_all()
