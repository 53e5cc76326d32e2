"""The transport that calls slurmrestd with a JWT.

The API has no reboot and no requeue, so those go through scontrol where there is one. Redirects are not followed, so
that the token reaches one host, and no error holds the token.
"""

import asyncio
import json
import os
import ssl
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import structlog

from healthguard.adapters import fencing
from healthguard.adapters.schedulers.slurm.commands import is_plain_name
from healthguard.adapters.schedulers.slurm.nodes import (
    GpuJob,
    NoAnswerError,
    NodeUpdate,
    SlurmError,
    SlurmJob,
    SlurmNode,
    Transport,
)
from healthguard.adapters.schedulers.slurm.rest_replies import errors_in, gpu_jobs_in, jobs_in, nodes_in, version_in
from healthguard.model.durations import format_duration
from healthguard.model.errors import UserError
from healthguard.model.text import decode, one_line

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
    """Raises UserError if `ca_file` cannot be used."""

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
        self._headers = {"Accept": "application/json"} | ({"X-SLURM-USER-NAME": user} if user else {})
        self._timeout = timeout
        self._scontrol = scontrol
        self._version: str | None = None
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        except OSError as error:
            why = "no PEM certificate is in it" if isinstance(error, ssl.SSLError) else error.strerror
            raise UserError(f"slurm: cannot use the ca_file {ca_file}: {why}") from None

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
        complaints = {name: "slurmrestd cannot name it safely" for name in updates if not is_plain_name(name)}
        waiting = iter([name for name in updates if name not in complaints])

        async def work() -> None:
            for name in waiting:
                try:
                    await self._call("POST", f"node/{name}", body=_body(updates[name]))
                except RestError as error:
                    complaints[name] = str(error)
                except SlurmError as error:
                    # Each of the others would wait as long for the same end.
                    complaints.update(dict.fromkeys([name, *waiting], str(error)))

        await asyncio.gather(*(work() for _ in range(PARALLEL_WRITES)))
        return complaints

    async def jobs(self, nodes: Sequence[str], gpus: bool = False) -> list[SlurmJob]:
        if not nodes:
            return []
        return await _parsed(lambda body: jobs_in(body, frozenset(nodes)), await self._call("GET", "jobs/"))

    async def gpu_jobs(self) -> list[GpuJob]:
        return await _parsed(gpu_jobs_in, await self._call("GET", "jobs/"))

    async def signal(self, job: SlurmJob, signal: str) -> None:
        await self._call("DELETE", f"job/{job.name}", [("signal", signal), ("flags", "FULL_JOB")])

    async def cancel(self, job: SlurmJob) -> None:
        await self._call("DELETE", f"job/{job.name}")

    async def requeue(self, job: SlurmJob) -> None:
        scontrol = self._needed_to("requeue a job")
        if all(seen.id != job.id for seen in await scontrol.jobs(sorted(job.nodes))):
            raise SlurmError(f"scontrol does not see job {job.name} on its nodes: it has ended, or 'conf' is wrong")
        await scontrol.requeue(job)

    async def reboot(self, node: str) -> None:
        scontrol = self._needed_to("reboot a node")
        try:
            ours, theirs = (await self.read([node])).get(node), (await scontrol.read([node])).get(node)
        except SlurmError as error:
            raise SlurmError(str(error)) from None  # Never NoAnswer: nothing has been ordered yet.
        # The scontrol of this machine may belong to another cluster that has a node of the same name.
        if not ours or not theirs or (ours.boot_time, ours.reason) != (theirs.boot_time, theirs.reason):
            raise SlurmError(f"scontrol and slurmrestd do not show the same {node}; check 'conf'")
        await scontrol.reboot(node)

    async def close(self) -> None:
        if self._scontrol is not None:
            await self._scontrol.close()

    def _needed_to(self, task: str) -> Transport:
        if self._scontrol is None:
            raise SlurmError(f"slurmrestd cannot {task}; install Slurm's client commands here, or set 'scontrol'")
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
        status, reply = await self._exchange(method, path, query, body, token)
        if status == 404:
            self._version = None  # An upgrade may have retired it.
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

    async def _exchange(
        self, method: str, path: str, query: Sequence[tuple[str, str]], body: bytes | None, token: str
    ) -> tuple[int, bytes]:
        """aiohttp's messages are not passed on, as they can quote the headers.

        Each request has a connection of its own, as a stale one would leave an order's fate in doubt. It does not say
        `Connection: close`, which 24.11 answers with stray bytes after the body.
        """
        headers = self._headers | {"X-SLURM-USER-TOKEN": token} | ({"Content-Type": "application/json"} if body else {})
        options: dict[str, Any] = {"params": query, "data": body, "headers": headers, "allow_redirects": False}
        try:
            async with (
                asyncio.timeout(self._timeout),
                aiohttp.ClientSession(trace_configs=fencing.for_http()) as session,
                session.request(method, f"{self._url}/{path}", ssl=self._tls or True, **options) as response,
            ):
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > MAX_REPLY:
                        raise NoAnswerError(f"slurmrestd's reply is over {MAX_REPLY >> 20} MiB")
                return response.status, bytes(reply)
        except TimeoutError:
            raise NoAnswerError(f"slurmrestd gave no answer within {format_duration(self._timeout)}") from None
        except aiohttp.ClientConnectorCertificateError:
            raise SlurmError("slurmrestd's certificate is not trusted; see 'ca_file'") from None
        except aiohttp.ClientSSLError:
            raise SlurmError("the TLS handshake with slurmrestd failed; its 'url' may need http://") from None
        except aiohttp.ClientConnectorError as error:
            why = os.strerror(error.errno) if (error.errno or 0) > 0 and error.errno else "no address answered"
            raise SlurmError(f"cannot connect to slurmrestd at {self._url}: {why}") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error.__cause__ or error, fencing.NotLeaderError):
                raise SlurmError(fencing.CAUSE) from None
            # 26.05 follows some refusals with a second reply, and aiohttp then drops both.
            self._version = None
            raise RestError("slurmrestd's reply broke off or is not HTTP; check the token and its log") from None

    def _token(self) -> str:
        """Read for each request, as tokens are short-lived. The line that `scontrol token` prints will do."""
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
