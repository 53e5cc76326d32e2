"""The child process that calls NVML, so that a call which hangs or crashes does not harm the agent.

It reads requests and writes replies as JSON lines. It replies one GPU at a time, so what was read before a hang still
arrives. To stay small, it imports only pynvml and a little of the standard library.
"""

import ctypes
import json
import os
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import pynvml

from healthguard.vendors.ignored import matches_gpu
from healthguard.vendors.nvidia.nvml.activity import WINDOW, GpmSamples
from healthguard.vendors.nvidia.nvml.calls import NvmlCalls
from healthguard.vendors.nvidia.nvml.device import read_device
from healthguard.vendors.nvidia.nvml.links import NvlinkPeers

_XID_EVENTS, _TIMED_OUT, _WAIT_MS = 0x8, 10, 500
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
"""Returns freed memory to the system. glibc would otherwise keep what NVML frees when it shuts down."""


class LoadedLibrary:
    """After an update of the driver's packages, this process keeps its old NVML and works on, while new jobs fail."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._inode: int | None = None

    def is_replaced(self) -> bool:
        """Whether NVML's file has changed since the first call."""
        if self._path is None:
            self._path = ""
            with suppress(OSError, StopIteration), open("/proc/self/maps", errors="surrogateescape") as maps:
                self._path = next(line.split(maxsplit=5)[5].strip() for line in maps if "/libnvidia-ml.so" in line)
            self._inode = _inode_of(self._path)
        return _inode_of(self._path) != self._inode


def _inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


class NvmlServer:
    """Serves the parent's requests. One thread takes readings, and another waits for Xids."""

    def __init__(self, replies: int) -> None:
        self._replies = os.fdopen(replies, "w")
        self._sending = threading.Lock()
        self._requests: SimpleQueue[list[int]] = SimpleQueue()
        self._peers = NvlinkPeers()
        self._constants: dict[str, float] = {}
        self._skip: list[str] = []
        self._library = LoadedLibrary()
        self._watch = threading.Event()
        self._watcher: threading.Thread | None = None

    def serve(self) -> None:
        """This thread never calls NVML, so it always notices when its input ends because the parent is gone."""
        threading.Thread(target=self._read_on_request, daemon=True).start()
        with open(0, "rb") as requests:
            for line in requests:
                request = json.loads(line)
                if "read_last" in request:
                    self._skip = request["skip"]
                    self._requests.put(request["read_last"])
                elif not request["watch"]:
                    self._watch.clear()
                else:
                    self._watch.set()
                    if not (self._watcher and self._watcher.is_alive()):
                        self._watcher = threading.Thread(target=self._watch_xids, daemon=True)
                        self._watcher.start()

    def _send(self, **message: Any) -> None:
        with self._sending:
            self._replies.write(json.dumps(message) + "\n")
            self._replies.flush()

    def _read_on_request(self) -> None:
        while True:
            last = self._requests.get()
            try:
                pynvml.nvmlInit()
                try:
                    self._read(last)
                finally:
                    NvmlCalls()("Shutdown")
            except pynvml.NVMLError as error:
                self._send(done=True, error_code=error.value, error=str(error))
            except Exception as error:
                self._send(done=True, error_code=-1, error=repr(error))
            else:
                self._send(done=True, outdated=self._library.is_replaced())
            _trim_heap(0)

    def _read(self, last: list[int]) -> None:
        call = NvmlCalls()
        count = pynvml.nvmlDeviceGetCount()
        cuda = call("SystemGetCudaDriverVersion")
        versions = {"driver": call("SystemGetDriverVersion"), "cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"}
        self._send(count=count, versions={name: version for name, version in versions.items() if version})
        reached = {}
        for index in sorted(range(count), key=lambda index: last.index(index) if index in last else -1):
            self._send(at=index)
            if skipped := self._skipped(index):
                self._send(gpu=skipped)
                continue
            handle, gpu = read_device(index, versions["driver"], self._constants)
            gpu["nvlink_peers"] = self._peers.of(handle, gpu.get("uuid"), gpu["signals"].get("nvlinks_up"))
            self._send(gpu=gpu)
            if handle is not None:
                reached[index] = handle, [part["instance"] for part in gpu["mig"]] if "mig" in gpu else None
        activities = {index: GpmSamples(*about) for index, about in reached.items()}
        if any(activity.started for activity in activities.values()):
            time.sleep(WINDOW)
        self._send(activity={index: activity.finish() for index, activity in activities.items()})

    def _skipped(self, index: int) -> dict[str, Any] | None:
        """The GPU's identity, if it is to be left alone. NVML tells which GPU an index is only through its handle."""
        call = NvmlCalls()
        if not self._skip or (handle := call("DeviceGetHandleByIndex", index)) is None:
            return None
        found, uuid = call("DeviceGetPciInfo", handle), call("DeviceGetUUID", handle) or None
        pci = found and f"{found.domain:04x}:{found.bus:02x}:{found.device:02x}"
        return {"index": index, "uuid": uuid, "pci": pci} if matches_gpu(self._skip, uuid, pci) else None

    def _watch_xids(self) -> None:
        """Keeps the driver open until it is told to stop or a call fails. The next request to watch starts it again."""
        call = NvmlCalls()
        call("Init")
        if call.last_error:
            return
        if (events := call("EventSetCreate")) is not None:
            watched = {}
            for index in range(call("DeviceGetCount") or 0):
                ask = NvmlCalls()
                if not self._skipped(index) and (handle := ask("DeviceGetHandleByIndex", index)) is not None:
                    uuid = ask("DeviceGetUUID", handle)
                    ask("DeviceRegisterEvents", handle, _XID_EVENTS, events)
                    if not ask.last_error:
                        watched[_address(handle)] = {"uuid": uuid, "index": index}
            while watched and self._watch.is_set():
                event = call("EventSetWait_v2", events, _WAIT_MS)
                if event is None and call.last_error != _TIMED_OUT:
                    break
                if event is not None and event.eventType & _XID_EVENTS:
                    self._send(xid={"code": event.eventData, **watched.get(_address(event.device), {})})
            NvmlCalls()("EventSetFree", events)
        NvmlCalls()("Shutdown")


def _address(handle: object) -> int:
    return int(pynvml.cast(handle, pynvml.c_void_p).value or 0)


def main() -> None:
    replies = os.dup(1)
    # Anything that the library prints must not get into the replies.
    os.dup2(2, 1)
    try:
        NvmlServer(replies).serve()
    finally:
        os._exit(0)
