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
from healthguard.controller.http.access.keys import Keys
from healthguard.controller.http.listener import AppSwitch, Standby
from healthguard.controller.http.server import Api
from healthguard.controller.recording.files import RotatingWriter
from healthguard.controller.recording.recorder import Recorder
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

LAST_WORK = 3.0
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
        stack.push_async_callback(service.keys.close)
        following = asyncio.create_task(Supervisor().keep_running("following the secrets", service.keys.follow))
        stack.push_async_callback(_end, following)
        stack.push_async_callback(_end, asyncio.create_task(collect_on_growth()))
        if isinstance(file.state, Address):
            await service.take_turns(file.state, stop)
        else:
            await service.lead(file.state, stop)
    log.info("stopped")


class _Service:
    """What lasts as long as the process. All else is made anew for each term, as it is at a restart."""

    def __init__(self, config: Config, dry_run: bool, install_features: InstallFeatures) -> None:
        file, self._install_features = config.file, install_features
        self._config, self._dry_run, self._options = config, dry_run, config.options(dry_run)
        self._loaded = fingerprint(file.policies, config.folder)
        self._policy = config.policy()
        self.keys = Keys.open(config)
        self._front = AppSwitch()
        self._shared: tuple[Election, Standby] | None = None

    async def take_turns(self, address: Address, stop: asyncio.Event) -> None:
        file = self._config.file
        self._adapters()  # A standby shows the mistakes in its configuration now, and not when it is needed.
        alert = DatabaseAlert(self._config, self._options)
        election = Election(Lease(address, file.cluster, file.lease), alert.set)
        standby = Standby(file.cluster, election.why_standby, lambda: election.error is None)
        self._shared = election, standby
        async with AsyncExitStack() as stack:
            stack.push_async_callback(election.close)
            await stack.enter_async_context(self._front.serving(standby.application()))
            stack.callback((await self._listen()).close)
            if (leader := await election.join()) and self._dry_run:
                raise InUse(f"a controller on {leader} is using {address}; give a dry run a state of its own")
            paging = asyncio.create_task(Supervisor().keep_running("paging about the database", alert.run))
            stack.push_async_callback(_end, paging)
            await election.run(self.lead, stop)

    async def lead(self, state: Path | Term, stop: asyncio.Event) -> None:
        """Until `stop`, or until it is cancelled, after which it sends nothing more."""
        config, file = self._config, self._config.file
        if self._shared:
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
                afresh = "name an empty database" if self._shared else "move the folder aside"
                advice = f"restore a backup, or {afresh} to start afresh"
                raise StoreError(f"a record in {file.state} cannot be read ({error}); {advice}") from None
            controller.max_nodes = file.limits.max_nodes
            access_records = snapshot.records.get(RecordKind.ACCESS)
            application = Api(controller, self.keys, file.limits.reports_per_second, access_records).application()
            del snapshot  # It is large, and this function runs for the whole term.
            if self._shared and isinstance(state, Term):
                election, standby = self._shared
                core.apply(TookOver(), clock())
                application.middlewares.insert(0, standby.unless(state.holds))
                election.began(lambda: controller.committer.error)
            answering = await stack.enter_async_context(AsyncExitStack())
            await answering.enter_async_context(self._front.serving(application))
            if not self._shared:
                # Before anything runs, so that a controller which cannot listen has changed nothing.
                answering.callback((await self._listen()).close)
            if recorder := adapters.recorder:
                recorder.start()
                stack.callback(recorder.stop)
                stack.callback(lambda: recorder.tick(clock(), every=0))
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
                    await asyncio.wait_for(controller.finish(), LAST_WORK)
                for task in tasks:
                    task.cancel()

    def _adapters(self) -> Adapters:
        config, file = self._config, self._config.file
        reel = RotatingWriter(file.record.folder, file.record.max_size, file.record.max_age) if file.record else None
        return Adapters(
            {name: FencedScheduler(entry.build(file.interval)) for name, entry in config.schedulers.items()},
            [entry.build(file.interval, file.stale_after, config.metrics) for entry in file.sources],
            {entry.channel: entry.build() for entry in file.notify},
            Recorder(reel, file.cluster, list(config.schedulers)) if reel else None,
            OpenPages.of(config),
            pages_for_store=self._shared is None,
        )

    async def _read_policy_again(self) -> None:
        """Bad files do not hold up a take-over: it starts on the last good policy, and then complains of them."""
        seen = await asyncio.to_thread(fingerprint, self._config.file.policies, self._config.folder)
        if seen != self._loaded:
            with suppress(UserError):
                self._policy, self._loaded = await asyncio.to_thread(self._config.policy), seen

    async def _listen(self) -> asyncio.Server:
        host, port = self.keys.address(self._config.file.listen)
        tls = self.keys.tls.context if self.keys.tls else None
        try:
            server = await asyncio.get_running_loop().create_server(self._front, host, port, backlog=4096, ssl=tls)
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
