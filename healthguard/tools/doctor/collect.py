"""One look at every source and scheduler of a configuration, and at its controller if one runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from pydantic import SecretStr

from healthguard.adapters.schedulers.base import JobSource
from healthguard.adapters.schedulers.settings import SchedulerSettings
from healthguard.adapters.sources.base import SourceSettings
from healthguard.adapters.sources.http import FetchError, HttpAccess, ServerUrl, SourceClient
from healthguard.config.settings import Config, split_address
from healthguard.config.trust import is_loopback, trusting
from healthguard.controller.http.access.tokens import Role, Tokens
from healthguard.model.allocations import Allocation, PendingJob
from healthguard.model.checkup import Sender
from healthguard.model.errors import UserError
from healthguard.model.jobs import JobReport
from healthguard.model.report import Report
from healthguard.model.samples import Samples
from healthguard.model.scheduling import NodeView
from healthguard.model.signals import Scope
from healthguard.model.status import ControllerStatus

_NEVER_AGAIN = 1e8
"""An interval that puts every second poll beyond the end of the survey."""
_MAX_ANSWER = 1 << 30


class Heard(NamedTuple):
    source: str
    """Its name in the results, such as `prometheus-2` or `agent`."""
    report: Report


@dataclass
class Collected:
    heard: list[Heard] = field(default_factory=list)
    samples: list[Samples] = field(default_factory=list)
    job_reports: list[JobReport] = field(default_factory=list)
    queried: dict[str, set[tuple[Scope, str]]] = field(default_factory=dict)
    """By source, the signals of its samples and job reports."""
    failing: dict[str, dict[str, str]] = field(default_factory=dict)
    """By source, the cause for each target that gave nothing."""
    targets: dict[str, int] = field(default_factory=dict)
    scrapes: dict[str, dict[str, float]] = field(default_factory=dict)
    """By Prometheus source, the interval of each scrape job."""
    views: dict[str, Sequence[NodeView]] = field(default_factory=dict)
    """Only of the schedulers that could be read."""
    holdings: dict[str, Mapping[str, Sequence[Allocation]]] = field(default_factory=dict)
    jobs_failed: dict[str, str] = field(default_factory=dict)
    controller: ControllerStatus | None = None
    merged: list[Report] = field(default_factory=list)
    """The controller's nodes, with what all their sources add up to."""
    senders: list[Sender] = field(default_factory=list)


class _Sink:
    def __init__(self, survey: Collected, name: str, targets: int) -> None:
        self._survey, self._name, self._left = survey, name, targets
        self.done = asyncio.Event()
        survey.targets[name] = targets
        self._queried = survey.queried.setdefault(name, set())

    def report(self, report: Report) -> None:
        self._survey.heard.append(Heard(self._name, report))

    def job_report(self, report: JobReport) -> None:
        self._survey.job_reports.append(report)
        self._queried.update((Scope.JOB, signal) for signal in report.signals)

    def samples(self, samples: Samples) -> None:
        self._survey.samples.append(samples)
        self._queried.add((samples.signal.scope, samples.signal.name))

    def health(self, target: str, cause: str | None) -> None:
        if cause:
            self._survey.failing.setdefault(self._name, {})[target] = cause
        self._left -= 1
        if not self._left:
            self.done.set()


class _Observer:
    def __init__(self, survey: Collected, name: str) -> None:
        self._survey, self._name = survey, name
        self.answered, self.jobs_answered = asyncio.Event(), asyncio.Event()
        self.cause: str | None = None

    def synced(self, views: Sequence[NodeView]) -> None:
        self._survey.views[self._name] = list(views)
        self.answered.set()

    def changed(self, view: NodeView) -> None:
        """The first list is enough."""

    def removed(self, name: str) -> None:
        """The first list is enough."""

    def failed(self, cause: str) -> None:
        self.cause = cause
        self.answered.set()

    def allocations(self, by_node: Mapping[str, Sequence[Allocation]], complete: bool) -> None:
        if complete:
            self._survey.holdings[self._name] = dict(by_node)
            self.jobs_answered.set()

    def pending_jobs(self, pending: Sequence[PendingJob]) -> None:
        """Waiting jobs have no signals."""

    def jobs_failed(self, cause: str) -> None:
        self._survey.jobs_failed[self._name] = cause
        self.jobs_answered.set()


async def _until(event: asyncio.Event, endless: Coroutine[Any, Any, None]) -> None:
    """Runs `endless` until the event is set, and raises what it raises."""
    tasks: list[asyncio.Task[Any]] = [asyncio.create_task(endless), asyncio.create_task(event.wait())]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def poll_source(survey: Collected, name: str, settings: SourceSettings, config: Config) -> None:
    once = settings.model_copy(update={"interval": _NEVER_AGAIN})
    source = once.build(_NEVER_AGAIN, config.file.stale_after, config.metrics)
    sink = _Sink(survey, name, settings.target_count)
    await _until(sink.done, source.run(sink))


async def read_scheduler(survey: Collected, name: str, settings: SchedulerSettings, interval: float) -> None:
    """Raises UserError."""
    scheduler, observer = await asyncio.to_thread(settings.build, interval), _Observer(survey, name)
    try:
        await _until(observer.answered, scheduler.watch(observer))
        if name not in survey.views:
            raise UserError(observer.cause or "it gave no list of nodes")
        if isinstance(scheduler, JobSource):
            await _until(observer.jobs_answered, scheduler.watch_jobs(observer))
    finally:
        await scheduler.close()


class Absent(UserError):
    """Nothing listens at the controller's address."""


class _Nodes(msgspec.Struct):
    nodes: list[msgspec.Raw]
    controller: ControllerStatus


class _Senders(msgspec.Struct):
    senders: list[Sender]


class _Listed(Report):
    events: list[Any] = []
    outcome: Any = None


def own_address(config: Config) -> str | None:
    """Where this configuration's controller would be found from its own machine."""
    host, port = split_address(config.file.listen)
    guarded = config.file.secret_file or config.file.service_accounts
    if host in ("0.0.0.0", "::") or not (guarded or is_loopback(host)):
        host = "::1" if host == "::" and guarded else "127.0.0.1"
    scheme = "https" if config.file.tls else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}" if port else None


async def ask_controller(
    survey: Collected, config: Config, url: str, token_file: Path | None, timeout: float, ca_file: Path | None = None
) -> None:
    """Raises UserError."""
    headers, base = {}, (url if "://" in url else f"http://{url}").strip().rstrip("/")
    if token_file is None and config.file.secret_file:
        token = Tokens.from_file(config.file.secret_file).issue(Role.VIEWER, "doctor", time.time() + timeout + 3600)
        headers = {"Authorization": SecretStr(f"Bearer {token}")}
    client = SourceClient(HttpAccess(token_file=token_file, headers=headers), _MAX_ANSWER, 0, {})
    own = config.file.tls if url == own_address(config) and ca_file is None else None
    if trusted := own.cert_file if own else ca_file:
        # The configuration's own certificate says who that controller is, and need not list its loopback address.
        client.tls = trusting(trusted)
        client.tls.check_hostname = own is None

    async def get(path: str) -> bytes | None:
        async with client:
            reply = await client.fetch(ServerUrl.parse(base + path), timeout)
        if reply.status not in (200, 404):
            raise UserError(f"HTTP {reply.status}" + (": it refuses the token" if reply.status in (401, 403) else ""))
        return reply.body if reply.status == 200 else None

    try:
        await _take_answers(survey, config, get)
    except FetchError as error:
        raise (Absent if str(error).startswith("cannot connect") else UserError)(str(error)) from None
    except msgspec.DecodeError:
        raise UserError("the answer is not a healthguard controller's") from None
    except ValueError as error:
        raise UserError(str(error)) from None


async def _take_answers(survey: Collected, config: Config, get: Callable[[str], Awaitable[bytes | None]]) -> None:
    answer = msgspec.json.decode(await get("/v1/nodes") or b"", type=_Nodes)
    if answer.controller.cluster != config.file.cluster:
        raise UserError(f"it guards the cluster '{answer.controller.cluster}', not '{config.file.cluster}'")
    listed = [msgspec.json.decode(node, type=_Listed) for node in answer.nodes]
    senders = msgspec.json.decode(await get("/v1/senders") or b'{"senders": []}', type=_Senders).senders
    survey.controller, survey.senders = answer.controller, senders
    for node in listed:
        if node.signals or any(part.signals for parts in (node.gpus, node.ports) for part in parts or ()):
            survey.merged.append(Report(node.node, None, None, "controller", {}, node.signals, node.ports, node.gpus))
    for sender in senders:
        if sender.age < config.file.stale_after:
            survey.heard.append(Heard(sender.source or "posted reports", sender.report or Report(sender.node)))
