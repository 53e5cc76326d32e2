"""The transport that runs scontrol, and for jobs the squeue and scancel that are beside it or on PATH.

No shell is involved, and no process outlives its time-out or its caller.
"""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from healthguard.adapters import fencing
from healthguard.adapters.schedulers.slurm.commands import ScontrolRun, is_plain_name, runs_for
from healthguard.adapters.schedulers.slurm.job_listing import QUEUE_FORMAT, JobListing, parse_queue
from healthguard.adapters.schedulers.slurm.listing import NodeListing
from healthguard.adapters.schedulers.slurm.nodes import (
    CannotRebootError,
    GpuJob,
    NoAnswerError,
    NodeUpdate,
    SlurmError,
    SlurmJob,
    SlurmNode,
    SlurmReservation,
)
from healthguard.adapters.schedulers.slurm.reservations import parse_reservations
from healthguard.model.text import format_duration, one_line

PARALLEL_RUNS = 4
MAX_NAMED = 256
"""To read more nodes than this, read them all."""
_PARSED_INLINE = 256 * 1024
_CHANGES_OUTPUT = ("SCONTROL_", "SQUEUE_", "SCANCEL_", "SLURM_JSON", "SLURM_YAML")
_CANNOT_REBOOT = (b"RebootProgram isn't defined", b"Invalid user id", b"permission denied", b"Invalid node name")
_NOT_REACHED = b"(connect failure)"
"""These errors prove that no reboot was ordered. After any other error, slurmctld may have taken the order."""


class Scontrol:
    """Implements Transport. It also reads the topology and slurm.conf, which the other transports cannot."""

    def __init__(self, program: str, conf: Path | None, timeout: float) -> None:
        self._program = program
        self._timeout = timeout
        self._env = {key: value for key, value in os.environ.items() if not key.startswith(_CHANGES_OUTPUT)}
        # Commands on standard input pass through readline, which would apply the user's key bindings to them.
        self._env |= {"INPUTRC": os.devnull, "TERM": "dumb", "TZ": "UTC0", "LC_ALL": "C"}
        if conf is not None:
            self._env["SLURM_CONF"] = str(conf)

    async def read(self, names: Sequence[str] | None = None) -> dict[str, SlurmNode]:
        if names is None:
            return await self._show(None) or {}
        nodes = None
        if 0 < len(names) <= MAX_NAMED and all(map(is_plain_name, names)):
            nodes = await self._show(names)
        if nodes is None:
            nodes = await self.read()
        return {name: nodes[name] for name in names if name in nodes}

    async def write(self, updates: Mapping[str, NodeUpdate]) -> dict[str, str]:
        failures = {name: "scontrol cannot name it safely" for name in updates if not is_plain_name(name)}
        runs = iter(runs_for({name: update for name, update in updates.items() if name not in failures}))

        async def work() -> None:
            for run in runs:
                if failure := await self._send(run):
                    failures.update(dict.fromkeys(run.nodes, failure))

        # Each call has workers of its own, so that one node never queues behind a batch.
        await asyncio.gather(*(work() for _ in range(PARALLEL_RUNS)))
        return failures

    async def jobs(self, nodes: Sequence[str], gpus: bool = False) -> list[SlurmJob]:
        jobs = await self._queue(nodes)
        if not gpus or not jobs:
            return jobs
        indexes: dict[tuple[str, int], dict[str, frozenset[int]]] = {}
        left = iter(jobs)

        async def work() -> None:
            for job in left:
                details = JobListing()
                args = ["--all", "--details", "show", "job", job.name]
                with contextlib.suppress(SlurmError):
                    output = await self._output("scontrol", args, {"SLURM_TIME_FORMAT": details.time_format})
                    indexes[job.id, job.restarts] = details.parse_gpu_indexes(output)

        await asyncio.gather(*(work() for _ in range(PARALLEL_RUNS)))
        # Reading the details can take long. The jobs are listed again, so that none is ended by an old listing.
        return [replace(job, gpus=indexes.get((job.id, job.restarts), {})) for job in await self._queue(nodes)]

    async def gpu_jobs(self) -> list[GpuJob]:
        listing = JobListing()
        env = {"SLURM_TIME_FORMAT": listing.time_format, "SLURM_BITSTR_LEN": "0"}
        output = await self._output("scontrol", ["--all", "--details", "show", "job"], env)
        return await asyncio.to_thread(listing.parse, output)

    async def reservations(self) -> list[SlurmReservation]:
        return parse_reservations(await self._output("scontrol", ["show", "reservation"], {"SLURM_TIME_FORMAT": "%s"}))

    async def signal(self, job: SlurmJob, signal: str) -> None:
        await self._output("scancel", ["--full", f"--signal={signal}", job.name])

    async def requeue(self, job: SlurmJob) -> None:
        await self._output("scontrol", ["requeue", job.name])
        if job.state == "SUSPENDED":
            await self._output("scontrol", ["release", job.name])

    async def cancel(self, job: SlurmJob) -> None:
        await self._output("scancel", [job.name])

    async def reboot(self, node: str) -> None:
        # scontrol would take these names for options, and then reboot every node.
        if not is_plain_name(node) or node.upper() in ("ASAP", "FORCE"):
            raise CannotRebootError(f"scontrol cannot name {node!r} safely")
        code, _, stderr = await self._run(["reboot", node])
        if code and any(words in stderr for words in _CANNOT_REBOOT):
            raise CannotRebootError(_describe(code, stderr))
        if code:
            raise (SlurmError if _NOT_REACHED in stderr else NoAnswerError)(_describe(code, stderr))

    async def topology(self) -> bytes:
        return await self._output("scontrol", ["show", "topology"])

    async def config(self) -> str:
        return (await self._output("scontrol", ["show", "config"])).decode(errors="replace")

    async def admin_level(self, user: str) -> str:
        """Empty for a user whom slurmdbd does not know."""
        args = ["--noheader", "--parsable2", "--readonly", "show", "user", f"names={user}", "format=adminlevel"]
        return (await self._output("sacctmgr", args)).decode(errors="replace").strip()

    async def close(self) -> None:
        """There is nothing to close, because each call has a process of its own."""

    async def _queue(self, nodes: Sequence[str]) -> list[SlurmJob]:
        named = 0 < len(nodes) <= MAX_NAMED and all(map(is_plain_name, nodes))
        args = ["--all", "--noheader", f"--Format={QUEUE_FORMAT}", *([f"--nodelist={','.join(nodes)}"] * named)]
        jobs = await asyncio.to_thread(parse_queue, await self._output("squeue", args))
        wanted = set(nodes)
        return [job for job in jobs if job.nodes & wanted]

    async def _output(self, command: str, args: Sequence[str], env: Mapping[str, str] | None = None) -> bytes:
        code, output, stderr = await self._run(args, env=env, command=command)
        if code:
            raise SlurmError(_describe(code, stderr, command))
        return output

    async def _show(self, names: Sequence[str] | None) -> dict[str, SlurmNode] | None:
        """None when one of the names is unknown, as scontrol then mixes its error into the list."""
        listing = NodeListing()
        args = ["--all", "--future", "show", "node", *([",".join(names)] if names else [])]
        code, output, stderr = await self._run(args, env={"SLURM_TIME_FORMAT": listing.time_format})
        if code and names and b" not found\n" in output:
            return None
        if code:
            raise SlurmError(_describe(code, stderr))
        if len(output) <= _PARSED_INLINE:
            return listing.parse(output, names)
        return await asyncio.to_thread(listing.parse, output, names)

    async def _send(self, run: ScontrolRun) -> str | None:
        try:
            code, _, stderr = await self._run(run.args, run.input)
        except SlurmError as error:
            return str(error)
        return _describe(code, stderr) if code else None

    async def _run(
        self,
        args: Sequence[str | bytes],
        script: bytes = b"",
        env: Mapping[str, str] | None = None,
        command: str = "scontrol",
    ) -> tuple[int, bytes, bytes]:
        program = self._program
        if command != "scontrol":
            program = shutil.which(command, path=os.path.dirname(program)) or command
        reads = command == "squeue" or next((word for word in args if word[:2] != "--"), None) == "show"
        try:
            if not reads:
                fencing.check()
            process = await asyncio.create_subprocess_exec(
                program,
                *args,
                stdin=asyncio.subprocess.PIPE if script else asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env={**self._env, **(env or {})},
                start_new_session=True,
            )
        except OSError as error:
            raise SlurmError(f"cannot run {program}: {error.strerror}") from None
        try:
            async with asyncio.timeout(self._timeout):
                # The leader's term may have ended while the process started. It writes nothing until it has its script.
                if script and not fencing.is_open():
                    raise SlurmError(fencing.NOT_LEADER)
                output, stderr = await process.communicate(script or None)
        except BaseException as error:
            # Kill the whole process group, because a site's scontrol may be a wrapper script.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), 1)
            if isinstance(error, TimeoutError):
                raise NoAnswerError(f"{command} gave no answer within {format_duration(self._timeout)}") from None
            raise
        return await process.wait(), output, stderr


def _describe(code: int, stderr: bytes, command: str = "scontrol") -> str:
    lines = dict.fromkeys(stderr.decode(errors="replace").splitlines())
    return one_line(f"{command} failed: {'; '.join(lines) or f'exit status {code}'}", 300)
