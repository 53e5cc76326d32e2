"""Starts a controller from a configuration, and stops it cleanly."""

import asyncio
import resource
import signal
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec
import structlog

from healthguard.adapters.schedulers.base import GuardsRepairs
from healthguard.adapters.schedulers.fenced import FencedScheduler
from healthguard.adapters.store.address import Address
from healthguard.adapters.store.errors import InUse
from healthguard.adapters.store.lease import Lease, Term
from healthguard.adapters.store.store import Store, StoreError
from healthguard.config.policies import fingerprint
from healthguard.config.settings import Config
from healthguard.controller.controller import Adapters, Controller, steady_clock
from healthguard.controller.dispatcher import resend_incidents
from healthguard.controller.election import Election
from healthguard.controller.heartbeat import keep_beating
from healthguard.controller.http.access.credentials import ServerCredentials
from healthguard.controller.http.listener import AppSwitch, Standby
from healthguard.controller.http.server import HttpServer
from healthguard.controller.reload import follow_policy
from healthguard.controller.self_alerts import DatabaseAlert, OpenPages
from healthguard.controller.supervisor import Supervisor
from healthguard.controller.tuning import collect_on_growth
from healthguard.core.core import Core
from healthguard.core.inputs import TookOver
from healthguard.core.options import Mode
from healthguard.model.errors import UserError
from healthguard.model.records import RecordKind
from healthguard.plugins import ignored_plugins

log = structlog.get_logger()

InstallFeatures = Callable[[Controller, Config, Mapping[RecordKind, Mapping[str, bytes]]], None]

STOP_TIMEOUT = 3.0
"""How long a stop waits for the writes and messages that are on their way. The next start takes up the rest."""


async def serve(config: Config, dry_run: bool, install_features: InstallFeatures) -> None:
    """Runs until SIGTERM or SIGINT. Marks stay on their nodes."""
    file, stop = config.file, asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, log.info, "SIGHUP is not needed: policy files are followed by themselves")
    for error in ignored_plugins():
        log.warning("a plug-in is ignored", cause=error)
    _allow_many_connections()
    service = _Service(config, dry_run, install_features)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(service.credentials.close)
        following = asyncio.create_task(Supervisor().keep_running("following the secrets", service.credentials.follow))
        stack.push_async_callback(_end, following)
        stack.push_async_callback(_end, asyncio.create_task(collect_on_growth()))
        if isinstance(file.state, Address):
            await service.run_with_election(file.state, stop)
        else:
            await service.lead(file.state, stop)
    log.info("stopped")


class _Service:
    """Owns what lasts as long as the process. Everything else is made again for each term, as at a restart."""

    def __init__(self, config: Config, dry_run: bool, install_features: InstallFeatures) -> None:
        file, self._install_features = config.file, install_features
        self._config, self._dry_run, self._options = config, dry_run, config.options(dry_run)
        self._loaded = fingerprint(file.policies, config.folder)
        self._policy = config.policy()
        self.credentials = ServerCredentials.open(config)
        self._app_switch = AppSwitch()
        self._fail_over: tuple[Election, Standby] | None = None

    async def run_with_election(self, address: Address, stop: asyncio.Event) -> None:
        file = self._config.file
        self._adapters()  # So that a standby shows errors in its configuration now, and not at the take-over.
        alert = DatabaseAlert(self._config, self._options)
        election = Election(Lease(address, file.cluster, file.lease), alert.set)
        standby = Standby(file.cluster, election.why_standby, lambda: election.error is None)
        self._fail_over = election, standby
        async with AsyncExitStack() as stack:
            stack.push_async_callback(election.close)
            await stack.enter_async_context(self._app_switch.serving(standby.application()))
            stack.callback((await self._listen()).close)
            if (leader := await election.join()) and self._dry_run:
                raise InUse(f"a controller on {leader} is using {address}; give a dry run a state of its own")
            paging = asyncio.create_task(Supervisor().keep_running("paging about the database", alert.run))
            stack.push_async_callback(_end, paging)
            await election.run(self.lead, stop)

    async def lead(self, state: Path | Term, stop: asyncio.Event) -> None:
        """Runs one term as the leader, until `stop` is set. If it is cancelled, it sends nothing more."""
        config, file = self._config, self._config.file
        if self._fail_over:
            await self._read_policy_again()
        adapters = self._adapters()
        heartbeat = file.heartbeat.build() if file.heartbeat else None
        async with AsyncExitStack() as stack:
            store = await Store.open(state)
            stack.push_async_callback(store.close)
            clock = steady_clock()
            try:
                snapshot = await store.load()
                core = Core(self._policy, self._options, clock(), snapshot)
                controller = Controller(core, store, adapters, clock, file.keep_history)
                self._install_features(controller, config, snapshot.records)
            except msgspec.DecodeError as error:
                afresh = "name an empty database" if self._fail_over else "move the folder aside"
                advice = f"restore a backup, or {afresh} to start afresh"
                raise StoreError(f"a record in {file.state} cannot be read ({error}); {advice}") from None
            controller.max_nodes = file.limits.max_nodes
            access_records = snapshot.records.get(RecordKind.ACCESS)
            server = HttpServer(controller, self.credentials, file.limits.reports_per_second, access_records)
            application = server.application()
            del snapshot  # It is large, and this function runs for the whole term.
            if self._fail_over and isinstance(state, Term):
                election, standby = self._fail_over
                core.apply(TookOver(), clock())
                application.middlewares.insert(0, standby.unless(state.holds))
                election.began(lambda: controller.committer.error)
            answering = await stack.enter_async_context(AsyncExitStack())
            await answering.enter_async_context(self._app_switch.serving(application))
            if not self._fail_over:
                # Before anything runs, so that a controller which cannot listen has changed nothing.
                answering.callback((await self._listen()).close)
            async with asyncio.TaskGroup() as group:
                work = [controller.run(), follow_policy(controller, config, self._loaded)]
                if controller.mode is not Mode.OBSERVE:
                    errors, firing = controller.stats.refresh_errors, lambda name: core.queries.firing(name, clock())
                    work.append(resend_incidents(adapters.notifiers, firing, errors, controller.supervisor))
                tasks = [group.create_task(one) for one in work]
                if heartbeat and file.heartbeat:
                    beat = partial(keep_beating, controller, heartbeat, file.heartbeat.interval)
                    tasks.append(group.create_task(controller.supervisor.keep_running("sending the heartbeat", beat)))
                await controller.ready.wait()
                log.info("started", cluster=file.cluster, mode=str(controller.mode), rules=len(self._policy.rules))
                await stop.wait()
                await answering.aclose()
                with suppress(TimeoutError, StoreError):
                    await asyncio.wait_for(controller.finish(), STOP_TIMEOUT)
                for task in tasks:
                    task.cancel()

    def _adapters(self) -> Adapters:
        config, file = self._config, self._config.file
        schedulers = {name: entry.build(file.interval) for name, entry in config.schedulers.items()}
        for scheduler in schedulers.values():
            if {"drain", "reservation"}.intersection(file.repair_despite) and isinstance(scheduler, GuardsRepairs):
                scheduler.allow_under_others(file.repair_despite)
        return Adapters(
            {name: FencedScheduler(scheduler) for name, scheduler in schedulers.items()},
            [entry.build(file.interval, file.stale_after, config.metrics) for entry in file.sources],
            {entry.channel: entry.build() for entry in file.notify},
            OpenPages.of(config),
            pages_for_store=self._fail_over is None,
        )

    async def _read_policy_again(self) -> None:
        """Bad policy files do not stop a take-over. It starts with the last good policy, and then reports them."""
        seen = await asyncio.to_thread(fingerprint, self._config.file.policies, self._config.folder)
        if seen != self._loaded:
            with suppress(UserError):
                self._policy, self._loaded = await asyncio.to_thread(self._config.policy), seen

    async def _listen(self) -> asyncio.Server:
        host, port = self.credentials.address(self._config.file.listen)
        tls = self.credentials.tls.context if self.credentials.tls else None
        try:
            server = await asyncio.get_running_loop().create_server(self._app_switch, host, port, backlog=4096, ssl=tls)
        except OSError as error:
            raise UserError(f"cannot listen on {host}:{port}: {error.strerror or error}") from None
        log.info("listening", host=host, port=server.sockets[0].getsockname()[1])
        return server


async def _end(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


def _allow_many_connections() -> None:
    """Each agent and exporter holds a connection, and the usual soft limit on open files is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
