"""Lifts healthguard's marks from every scheduler in a configuration. The marks themselves say what to undo."""

import asyncio
import fcntl
import socket
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from healthguard.adapters.schedulers.base import MarkCleaner, MarkedNode
from healthguard.adapters.store.address import Address
from healthguard.agent.client import checked_urls, split_url
from healthguard.agent.gate.standalone import CLUSTER as HEALTHCHECK
from healthguard.config.settings import Config, split_address
from healthguard.model.errors import UserError
from healthguard.model.text import one_line

SETTLE = 3.0
"""How long a controller that could not be seen gets to give itself away, by marking a node again."""
CONNECT_SECONDS = 3.0


class Entry(Struct, omit_defaults=True):
    scheduler: str
    node: str
    marks: tuple[str, ...]
    cause: str | None = None


class Outcome(Struct):
    dry_run: bool
    lifted: list[Entry] = []
    """In a dry run, what would be."""
    kept: list[Entry] = []
    """Another cluster's."""
    failed: list[Entry] = []
    errors: list[str] = []
    running: list[str] = []
    """The signs of a running controller."""


async def uninstall(
    config: Config, controllers: Sequence[str], dry_run: bool, force: bool, any_cluster: bool
) -> Outcome:
    """A scheduler that fails does not hold up the others. Raises UserError."""
    if not config.schedulers:
        raise UserError("the configuration has no 'schedulers', so there is nowhere to look for marks")
    outcome = Outcome(dry_run)
    ours = None if any_cluster else {None, config.file.cluster, HEALTHCHECK}
    async with AsyncExitStack() as stack:
        outcome.running += stack.enter_context(_state_held(config.file.state, hold=not dry_run))
        outcome.running += _listening(config.file.listen, controllers)
        sweepers: dict[str, MarkCleaner] = {}
        for name, settings in config.schedulers.items():
            with _noting(outcome, name):
                sweeper = settings.cleaner()
                stack.push_async_callback(sweeper.close)
                outcome.running += await sweeper.controllers()
                sweepers[name] = sweeper
        if outcome.running and not dry_run and not force:
            raise UserError(
                f"a controller seems to be running, and would mark nodes again: {'; '.join(outcome.running)}\n"
                "Stop it first. If that is not this cluster's controller, add --force."
            )
        for name, sweeper in sweepers.items():
            with _noting(outcome, name):
                await _sweep(name, sweeper, ours, outcome)
    return outcome


async def _sweep(name: str, sweeper: MarkCleaner, ours: set[str | None] | None, outcome: Outcome) -> None:
    def mine(found: list[MarkedNode]) -> dict[str, MarkedNode]:
        return {one.node: one for one in found if ours is None or one.cluster in ours}

    found = await sweeper.find()
    due = mine(found)
    outcome.kept += [
        Entry(name, one.node, one.marks, f"marked for the cluster '{one.cluster}'; --any-cluster lifts it")
        for one in found
        if one.node not in due
    ]
    causes: dict[str, str] = {}
    left: dict[str, MarkedNode] = {}
    if due and not outcome.dry_run:
        causes = await sweeper.lift(list(due))
        await asyncio.sleep(SETTLE)
        left = mine(await sweeper.find())
    again = "it is marked again: a controller, an agent's hook or the health check is still at work"
    outcome.lifted += [Entry(name, node, one.marks) for node, one in sorted(due.items()) if node not in left]
    outcome.failed += [Entry(name, node, one.marks, causes.get(node, again)) for node, one in sorted(left.items())]


@contextmanager
def _noting(outcome: Outcome, scheduler: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        outcome.errors.append(f"{scheduler}: {str(error).removeprefix(f'{scheduler}: ')}")


@contextmanager
def _state_held(state: Path | Address, hold: bool) -> Iterator[list[str]]:
    """Takes the lock of a state folder, if there is one, so that no controller starts on it meanwhile."""
    signs = []
    with ExitStack() as held:
        if isinstance(state, Path):
            try:
                fcntl.flock(held.enter_context((state / "lock").open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                signs.append(f"the state folder {state} is in use")
            except OSError:
                pass
        else:
            from healthguard.adapters.store.leading import leader

            if host := leader(state):
                signs.append(f"{one_line(host)} holds the lease in {state}")
        if not hold:
            held.close()
        yield signs


def _listening(listen: str, controllers: Sequence[str]) -> list[str]:
    """A connection is enough: it needs no token or certificate, and a frozen controller or a standby counts too."""
    host, port = split_address(listen)
    addresses = [({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)] if port else []
    try:
        urls = [split_url(url) for url in checked_urls(controllers).split(",")] if controllers else []
    except ValueError as error:
        raise UserError(str(error)) from None
    addresses += [(url.hostname or "", url.port or (443 if url.scheme == "https" else 80)) for url in urls]
    signs = []
    for host, port in dict.fromkeys(addresses):
        with suppress(OSError, UnicodeError), socket.create_connection((host, port), CONNECT_SECONDS):
            signs.append(f"something listens on {host}:{port}")
    return signs
