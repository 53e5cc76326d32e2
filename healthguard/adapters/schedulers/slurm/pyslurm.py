"""The transport that reads and changes nodes through pyslurm, in worker processes.

A call has a worker to itself, so a call that blocks or crashes delays no other call. scontrol does what pyslurm
lacks or gets wrong: jobs, reservations, reboots, power-ups, clearing a field, a Weight of 0, text that is not UTF-8,
and some GRES.
Limit: pyslurm does not list FUTURE nodes, so those are found by name only.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import structlog

from healthguard.adapters import fencing
from healthguard.adapters.schedulers.slurm.commands import is_plain_name
from healthguard.adapters.schedulers.slurm.nodes import NoAnswerError, NodeUpdate, SlurmError, SlurmNode, Transport
from healthguard.adapters.schedulers.slurm.views import count_gpus
from healthguard.model.text import format_duration, one_line

WORKERS = 4
"""How many workers share a batch of writes, and how many stay running between calls."""
NODES_PER_CALL = 100
_WORKER = Path(__file__).with_name("pyslurm_worker.py")

log = structlog.get_logger(scheduler="slurm")


class PyslurmError(SlurmError):
    """pyslurm itself does not work, although the cluster may be fine."""


class PyslurmWorkers:
    """Owns the worker processes. It starts one whenever a call finds none idle."""

    def __init__(self, scontrol: str, conf: Path | None, timeout: float) -> None:
        self._scontrol = scontrol
        self._env = {**os.environ, **({"SLURM_CONF": str(conf)} if conf else {})}
        self._timeout = timeout
        self._idle: list[asyncio.subprocess.Process] = []
        self._version = ""

    async def call(self, name: str, argument: object) -> Any:
        """Raises SlurmError."""
        self._idle = [worker for worker in self._idle if worker.returncode is None]
        new = not self._idle
        worker = await self._start() if new else self._idle.pop()
        try:
            async with asyncio.timeout(self._timeout):
                # Each new worker is checked, as Slurm may have been upgraded without pyslurm.
                if new and (version := await _ask(worker, "check", self._scontrol)) != self._version:
                    self._version = version
                    log.info("reaching Slurm", via="pyslurm", version=version)
                result = await _ask(worker, name, argument)
        except BaseException as error:
            await _kill(worker)
            if isinstance(error, TimeoutError):
                raise NoAnswerError(f"pyslurm gave no answer within {format_duration(self._timeout)}") from None
            raise
        if len(self._idle) < WORKERS:
            self._idle.append(worker)
        else:
            await _kill(worker)
        return result

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _start(self) -> asyncio.subprocess.Process:
        try:
            # -P keeps the worker's folder, and so this file, from being imported as pyslurm.
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", _WORKER),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=self._env,
                start_new_session=True,
                limit=1 << 30,
            )
        except OSError as error:
            raise SlurmError(f"cannot start a worker for pyslurm: {error.strerror}") from None


class Pyslurm:
    """Implements Transport. With `optional`, it switches to scontrol permanently after a PyslurmError."""

    def __init__(self, workers: PyslurmWorkers, scontrol: Transport, optional: bool) -> None:
        self._workers = workers
        self._scontrol = scontrol
        self.jobs, self.gpu_jobs, self.reboot = scontrol.jobs, scontrol.gpu_jobs, scontrol.reboot
        self.signal, self.requeue, self.cancel = scontrol.signal, scontrol.requeue, scontrol.cancel
        self.reservations = scontrol.reservations
        self._optional = optional
        self._given_up = False
        self._confirmed: dict[str, str] = {}
        """By node, the GRES whose GPU count scontrol has confirmed. pyslurm misreads `gpu:3090:4` as 3,090 GPUs."""

    async def read(self, names: Sequence[str] | None = None) -> dict[str, SlurmNode]:
        if not self._given_up:
            try:
                return await self._read(names)
            except PyslurmError as error:
                await self._give_up(error)
        return await self._scontrol.read(names)

    async def write(self, updates: Mapping[str, NodeUpdate]) -> dict[str, str]:
        if self._given_up:
            return await self._scontrol.write(updates)
        others = {
            name: update for name, update in updates.items() if not (is_plain_name(name) and _pyslurm_can_send(update))
        }
        ours = [name for name in updates if name not in others]
        batches = (ours[start : start + NODES_PER_CALL] for start in range(0, len(ours), NODES_PER_CALL))
        errors: dict[str, str] = {}

        async def work() -> None:
            for batch in batches:
                try:
                    errors.update(await self._workers.call("write", {name: _fields(updates[name]) for name in batch}))
                except SlurmError as error:
                    left = [*batch, *(name for later in batches for name in later)]
                    if isinstance(error, PyslurmError) and self._optional:
                        await self._give_up(error)
                        others.update({name: updates[name] for name in left})
                    else:
                        errors.update(dict.fromkeys(left, str(error)))

        await asyncio.gather(*(work() for _ in range(WORKERS)))
        return errors | (await self._scontrol.write(others) if others else {})

    async def close(self) -> None:
        await self._workers.close()
        await self._scontrol.close()

    async def _read(self, names: Sequence[str] | None) -> dict[str, SlurmNode]:
        # Only a node that has been seen is asked for by name: pyslurm cannot tell an unknown name from a failure.
        only = names[0] if names and len(names) == 1 and names[0] in self._confirmed else None
        try:
            described = await self._workers.call("read", only)
        except SlurmError:
            self._confirmed.pop(only or "", None)
            raise
        wanted = list(described if names is None else names)
        try:
            nodes = {name: msgspec.convert(described[name], SlurmNode) for name in wanted if described.get(name)}
        except msgspec.ValidationError as error:
            raise PyslurmError(f"pyslurm describes a node in an unknown way: {error}") from None
        unconfirmed = [name for name in wanted if name not in nodes or nodes[name].gres != self._confirmed.get(name)]
        exact = await self._scontrol.read(unconfirmed) if unconfirmed else {}
        for name in unconfirmed:
            node = nodes.pop(name, None)
            if node and name in exact and count_gpus(node.gres) == count_gpus(exact[name].gres):
                self._confirmed[name] = node.gres
        nodes |= exact
        return {name: nodes[name] for name in wanted if name in nodes}

    async def _give_up(self, error: PyslurmError) -> None:
        if not self._optional:
            raise error
        if not self._given_up:
            self._given_up = True
            log.warning("reaching Slurm", via="scontrol", cause=str(error))
        await self._workers.close()


def _fields(update: NodeUpdate) -> dict[str, Any]:
    return {key: value for key, value in msgspec.structs.asdict(update).items() if value is not None}


def _pyslurm_can_send(update: NodeUpdate) -> bool:
    """pyslurm takes an empty text or a 0 for no change, and cannot encode a byte that is not UTF-8."""
    return update.state != "POWER_UP" and all(value and str(value).isascii() for value in _fields(update).values())


async def _ask(worker: asyncio.subprocess.Process, call: str, argument: object) -> Any:
    assert worker.stdin and worker.stdout
    if call == "write" and not fencing.is_open():
        raise SlurmError(fencing.NOT_LEADER)
    worker.stdin.write(json.dumps([call, argument]).encode() + b"\n")
    line = await worker.stdout.readline()
    if not line.endswith(b"\n"):
        code = await worker.wait()
        raise PyslurmError(f"pyslurm ended its process with {f'signal {-code}' if code < 0 else f'status {code}'}")
    reply = json.loads(line)
    if "result" in reply:
        return reply["result"]
    if "unusable" in reply:
        raise PyslurmError(one_line(reply["unusable"], 300))
    raise SlurmError(one_line(reply["error"], 300))


async def _kill(worker: asyncio.subprocess.Process) -> None:
    if worker.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.communicate(), 1)
