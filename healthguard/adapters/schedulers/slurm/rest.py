"""The transport that calls slurmrestd with a JWT.

The API has no reboot and no requeue, so those go through scontrol where there is one. Redirects are not followed, so
that the token reaches one host, and no error holds the token.
"""

import asyncio
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import structlog

from healthguard.adapters.http import HttpClient, HttpError, load_ca
from healthguard.adapters.schedulers.slurm.commands import is_plain_name
from healthguard.adapters.schedulers.slurm.nodes import (
    CannotRebootError,
    GpuJob,
    NoAnswerError,
    NodeUpdate,
    SlurmError,
    SlurmJob,
    SlurmNode,
    SlurmReservation,
    Transport,
)
from healthguard.adapters.schedulers.slurm.rest_replies import (
    errors_in,
    gpu_jobs_in,
    jobs_in,
    nodes_in,
    reservations_in,
    version_in,
)
from healthguard.model.errors import UserError
from healthguard.model.text import decode, format_duration, one_line

T = TypeVar("T")

PARALLEL_WRITES = 8
MAX_NAMED = 8
"""To read more nodes than this, read them all."""
MAX_REPLY = 1 << 30
_PARSED_INLINE = 256 * 1024
_EVERY_NODE = [("flags", "FUTURE"), ("flags", "ALL")]

log = structlog.get_logger(scheduler="slurm")


class RestError(SlurmError):
    """slurmrestd answered at once, but with an error or a broken reply."""


class Slurmrestd:
    """Implements Transport. The constructor raises UserError if `ca_file` cannot be used."""

    def __init__(
        self,
        url: str,
        token_file: Path | None,
        user: str | None,
        ca_file: Path | None,
        timeout: float,
        scontrol: Transport | None,
    ) -> None:
        self._url = url.rstrip("/")
        self._token_file = token_file
        headers = {"Accept": "application/json"} | ({"X-SLURM-USER-NAME": user} if user else {})
        self._timeout = timeout
        self._scontrol = scontrol
        self._version: str | None = None
        # Each request has a connection of its own: if a reused one broke, we could not know whether an order arrived.
        # No `Connection: close` is sent, because Slurm 24.11 answers it with stray bytes after the body.
        try:
            self._http = HttpClient(timeout, max_bytes=MAX_REPLY, headers=headers, tls=load_ca(ca_file))
        except UserError as error:
            raise UserError(f"slurm: {error}") from None

    async def read(self, names: Sequence[str] | None = None) -> dict[str, SlurmNode]:
        if names is None:
            return await _parsed(nodes_in, await self._call("GET", "nodes/", _EVERY_NODE))
        nodes: dict[str, SlurmNode] = {}
        try:
            if len(names) <= MAX_NAMED:
                for name in filter(is_plain_name, names):
                    nodes |= nodes_in(await self._call("GET", f"node/{name}", _EVERY_NODE))
        except RestError:
            pass  # An unknown name is an error like any other. Only the whole list proves that there is no such node.
        if any(name not in nodes for name in names):
            nodes = await self.read()
        return {name: nodes[name] for name in names if name in nodes}

    async def write(self, updates: Mapping[str, NodeUpdate]) -> dict[str, str]:
        failures = {name: "slurmrestd cannot name it safely" for name in updates if not is_plain_name(name)}
        waiting = iter([name for name in updates if name not in failures])

        async def work() -> None:
            for name in waiting:
                try:
                    await self._call("POST", f"node/{name}", body=_body(updates[name]))
                except RestError as error:
                    failures[name] = str(error)
                except SlurmError as error:
                    # The server cannot be reached, so the other nodes would only wait for the same error.
                    failures.update(dict.fromkeys([name, *waiting], str(error)))

        await asyncio.gather(*(work() for _ in range(PARALLEL_WRITES)))
        return failures

    async def jobs(self, nodes: Sequence[str], gpus: bool = False) -> list[SlurmJob]:
        if not nodes:
            return []
        return await _parsed(lambda body: jobs_in(body, frozenset(nodes)), await self._call("GET", "jobs/"))

    async def gpu_jobs(self) -> list[GpuJob]:
        return await _parsed(gpu_jobs_in, await self._call("GET", "jobs/"))

    async def reservations(self) -> list[SlurmReservation]:
        return await _parsed(reservations_in, await self._call("GET", "reservations/"))

    async def signal(self, job: SlurmJob, signal: str) -> None:
        await self._call("DELETE", f"job/{job.name}", [("signal", signal), ("flags", "FULL_JOB")])

    async def cancel(self, job: SlurmJob) -> None:
        await self._call("DELETE", f"job/{job.name}")

    async def requeue(self, job: SlurmJob) -> None:
        scontrol = self._require_scontrol("requeue a job")
        if all(seen.id != job.id for seen in await scontrol.jobs(sorted(job.nodes))):
            raise SlurmError(f"scontrol does not see job {job.name} on its nodes: it has ended, or 'conf' is wrong")
        await scontrol.requeue(job)

    async def reboot(self, node: str) -> None:
        scontrol = self._require_scontrol("reboot a node", CannotRebootError)
        try:
            ours, theirs = (await self.read([node])).get(node), (await scontrol.read([node])).get(node)
        except SlurmError as error:
            raise SlurmError(str(error)) from None  # Not NoAnswerError, as no reboot was ordered yet.
        # The scontrol of this machine may belong to another cluster that has a node of the same name.
        if not ours or not theirs or (ours.boot_time, ours.reason) != (theirs.boot_time, theirs.reason):
            raise SlurmError(f"scontrol and slurmrestd do not show the same {node}; check 'conf'")
        await scontrol.reboot(node)

    async def close(self) -> None:
        if self._scontrol is not None:
            await self._scontrol.close()

    def _require_scontrol(self, task: str, error: type[SlurmError] = SlurmError) -> Transport:
        if self._scontrol is None:
            raise error(f"slurmrestd cannot {task}; install Slurm's client commands here, or set 'scontrol'")
        return self._scontrol

    async def _call(
        self, method: str, path: str, query: Sequence[tuple[str, str]] = (), body: bytes | None = None
    ) -> bytes:
        if (version := self._version) is None:
            version = await _parsed(version_in, await self._request("GET", "openapi/v3"))
            if self._version != version:
                log.info("reaching Slurm", via="rest", api=version)
            self._version = version
        return await self._request(method, f"slurm/{version}/{path}", query, body)

    async def _request(
        self, method: str, path: str, query: Sequence[tuple[str, str]] = (), body: bytes | None = None
    ) -> bytes:
        """The body of a reply that reports no error."""
        token = self._token()
        headers = {"X-SLURM-USER-TOKEN": token} | ({"Content-Type": "application/json"} if body else {})
        try:
            response = await self._http.request(method, f"{self._url}/{path}", params=query, data=body, headers=headers)
        except HttpError as error:
            raise self._no_reply(error) from None
        status, reply = response.status, response.body
        if status == 404:
            self._version = None  # An upgrade of Slurm may have removed this API version.
        try:
            errors = await _parsed(errors_in, reply)
        except SlurmError:
            if status == 200:
                raise
            errors = ""
        if status == 200 and not errors:
            return reply
        words = [f"slurmrestd answered HTTP {status}", one_line(errors.replace(token, "***"), 200)]
        if status in (401, 403, 511) or "authentication" in errors.lower():
            words.append("check the token, which may have expired, and 'user'")
        elif 300 <= status < 400:
            words.append("redirects are not followed")
        raise RestError(": ".join(filter(None, words)))

    def _no_reply(self, error: HttpError) -> SlurmError:
        match error.kind:
            case "timeout":
                return NoAnswerError(f"slurmrestd gave no answer within {format_duration(self._timeout)}")
            case "too_large":
                return NoAnswerError(f"slurmrestd's reply is over {MAX_REPLY >> 20} MiB")
            case "certificate":
                return SlurmError("slurmrestd's certificate is not trusted; see 'ca_file'")
            case "handshake":
                return SlurmError("the TLS handshake with slurmrestd failed; its 'url' may need http://")
            case "connect":
                return SlurmError(f"cannot connect to slurmrestd at {self._url}: {error.detail}")
            case "not_leader":
                return SlurmError(str(error))
        # Slurm 26.05 sends a second reply after some errors, and aiohttp then drops both.
        self._version = None
        return RestError("slurmrestd's reply broke off or is not HTTP; check the token and its log")

    def _token(self) -> str:
        """Reads the token for each request, as tokens expire. It accepts the line that `scontrol token` prints."""
        try:
            text = decode(self._token_file.read_bytes()) if self._token_file else os.environ.get("SLURM_JWT", "")
        except OSError as error:
            raise SlurmError(f"cannot read the token_file {self._token_file}: {error.strerror}") from None
        token = text.strip().removeprefix("SLURM_JWT=")
        if not (token and token.isascii() and token.isprintable()):
            raise SlurmError(f"{self._token_file or 'SLURM_JWT'} must hold one token for slurmrestd, on one line")
        return token


async def _parsed(parse: Callable[[bytes], T], body: bytes) -> T:
    return parse(body) if len(body) <= _PARSED_INLINE else await asyncio.to_thread(parse, body)


def _body(update: NodeUpdate) -> bytes:
    fields = {
        "state": update.state and [update.state],
        "reason": update.reason,
        "weight": None if update.weight is None else {"set": True, "number": update.weight},
        "comment": update.comment,
        "extra": update.extra,
    }
    text = json.dumps({key: value for key, value in fields.items() if value is not None}, ensure_ascii=False)
    return text.encode(errors="surrogateescape")
