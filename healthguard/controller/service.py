"""Starts a controller from a configuration, and stops it cleanly."""

import asyncio
import ipaddress
import resource
import signal
from contextlib import AsyncExitStack, suppress
from functools import partial

import msgspec
import structlog
from aiohttp import web

from healthguard.config.policies import fingerprint
from healthguard.config.settings import Config, split_address
from healthguard.controller.api import Api
from healthguard.controller.controller import Adapters, Controller, steady_clock
from healthguard.controller.heartbeat import keep_beating
from healthguard.controller.recorder import Recorder
from healthguard.controller.reel import Reel
from healthguard.controller.refresher import Refresher
from healthguard.controller.reload import follow_policy
from healthguard.controller.tokens import Tokens
from healthguard.core.core import Core
from healthguard.model.errors import UserError
from healthguard.store.store import Store, StoreError

log = structlog.get_logger()

LAST_WORK = 3.0
"""How long a stop waits for the writes and messages that are on their way. The next start takes up the rest."""


async def serve(config: Config, dry_run: bool) -> None:
    """Runs until SIGTERM or SIGINT. Marks stay on their nodes."""
    file, stop = config.file, asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, log.info, "SIGHUP is not needed: policy files are followed by themselves")
    _allow_many_connections()
    loaded = fingerprint(file.policies, config.folder)
    policy = config.policy()
    tokens = Tokens.from_file(file.secret_file) if file.secret_file else None
    reel = Reel(file.record.folder, file.record.max_size, file.record.max_age) if file.record else None
    recorder = Recorder(reel, file.cluster, list(config.schedulers)) if reel else None
    adapters = Adapters(
        {name: entry.build(file.interval) for name, entry in config.schedulers.items()},
        [entry.build(file.interval, file.stale_after, config.metrics) for entry in file.sources],
        {entry.channel: entry.build() for entry in file.notify},
        recorder,
    )
    heartbeat = file.heartbeat.build() if file.heartbeat else None
    async with AsyncExitStack() as stack:
        store = await Store.open(file.state)
        stack.push_async_callback(store.close)
        clock = steady_clock()
        try:
            core = Core(policy, config.options(dry_run), clock(), await store.load())
        except msgspec.DecodeError as error:
            advice = "restore a backup, or move the folder aside to start afresh"
            raise StoreError(f"a record in {file.state} cannot be read ({error}); {advice}") from None
        controller = Controller(core, store, adapters, clock, file.keep_history)
        refresher = Refresher(controller, adapters.notifiers)
        api = Api(controller, tokens, file.limits.reports_per_second)
        runner = web.AppRunner(api.application(), access_log=None, shutdown_timeout=1)
        await runner.setup()
        # Before anything runs, so that a controller which cannot listen has changed nothing.
        await _listen(runner, file.listen, guarded=tokens is not None)
        if recorder:
            recorder.start()
            stack.callback(recorder.stop)
            stack.callback(lambda: recorder.tick(clock(), every=0))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(controller.run()), group.create_task(follow_policy(controller, config, loaded))]
            tasks.append(group.create_task(refresher.run()))
            if heartbeat and file.heartbeat:
                beat = partial(keep_beating, controller, heartbeat, file.heartbeat.interval)
                tasks.append(group.create_task(controller.guard.keep_running("sending the heartbeat", beat)))
            await controller.ready.wait()
            log.info("started", cluster=file.cluster, mode=str(controller.mode), rules=len(policy.rules))
            await stop.wait()
            await runner.cleanup()
            with suppress(TimeoutError, StoreError):
                await asyncio.wait_for(controller.finish(), LAST_WORK)
            for task in tasks:
                task.cancel()
    log.info("stopped")


def _allow_many_connections() -> None:
    """Each agent and exporter holds a connection, and the usual soft limit on open files is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _listen(runner: web.AppRunner, address: str, guarded: bool) -> None:
    host, port = split_address(address)
    if not guarded:
        host = host if _is_loopback(host) else "127.0.0.1"
        log.warning("there is no secret_file, so no token is asked for and the controller listens on loopback only")
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port}: {error.strerror or error}") from None
    log.info("listening", host=host, port=runner.addresses[0][1])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
