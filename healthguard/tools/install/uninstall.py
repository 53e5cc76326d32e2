"""Lifts healthguard's marks from every scheduler in a configuration. It needs no stored state."""

import asyncio
import fcntl
import socket
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from healthguard.adapters.schedulers.base import MarkCleaner, MarkedNode
from healthguard.adapters.store.address import Address
from healthguard.agent.client import checked_urls, split_url
from healthguard.agent.gate.standalone import CLUSTER as HEALTHCHECK
from healthguard.config.settings import Config, split_address
from healthguard.model.errors import UserError
from healthguard.model.text import one_line

SETTLE = 3.0
"""Seconds to wait before the nodes are checked. A controller that was not detected marks them again in this time."""
CONNECT_SECONDS = 3.0


class NodeMarks(Struct, omit_defaults=True):
    scheduler: str
    node: str
    marks: tuple[str, ...]
    error: str | None = field(default=None, name="cause")
    """Why the marks were not lifted."""


class UninstallResult(Struct):
    dry_run: bool
    lifted: list[NodeMarks] = []
    """In a dry run, the marks that would be lifted."""
    kept: list[NodeMarks] = []
    """The marks of another cluster's controller."""
    failed: list[NodeMarks] = []
    errors: list[str] = []
    running: list[str] = []
    """The signs of a running controller."""


async def uninstall(
    config: Config, controllers: Sequence[str], dry_run: bool, force: bool, any_cluster: bool
) -> UninstallResult:
    """A scheduler that fails does not hold up the others. Raises UserError."""
    if not config.schedulers:
        raise UserError("the configuration has no 'schedulers', so there is nowhere to look for marks")
    result = UninstallResult(dry_run)
    ours = None if any_cluster else {None, config.file.cluster, HEALTHCHECK}
    async with AsyncExitStack() as stack:
        result.running += stack.enter_context(_lock_state(config.file.state, hold=not dry_run))
        result.running += _listening(config.file.listen, controllers)
        cleaners: dict[str, MarkCleaner] = {}
        for name, settings in config.schedulers.items():
            with _recording_errors(result, name):
                cleaner = settings.cleaner()
                stack.push_async_callback(cleaner.close)
                result.running += await cleaner.controllers()
                cleaners[name] = cleaner
        if result.running and not dry_run and not force:
            raise UserError(
                f"a controller seems to be running, and would mark nodes again: {'; '.join(result.running)}\n"
                "Stop it first. If that is not this cluster's controller, add --force."
            )
        for name, cleaner in cleaners.items():
            with _recording_errors(result, name):
                await _clean(name, cleaner, ours, result)
    return result


async def _clean(name: str, cleaner: MarkCleaner, ours: set[str | None] | None, result: UninstallResult) -> None:
    def of_our_cluster(found: list[MarkedNode]) -> dict[str, MarkedNode]:
        return {one.node: one for one in found if ours is None or one.cluster in ours}

    found = await cleaner.find()
    due = of_our_cluster(found)
    result.kept += [
        NodeMarks(name, one.node, one.marks, f"marked for the cluster '{one.cluster}'; --any-cluster lifts it")
        for one in found
        if one.node not in due
    ]
    errors: dict[str, str] = {}
    left: dict[str, MarkedNode] = {}
    if due and not result.dry_run:
        errors = await cleaner.lift(list(due))
        await asyncio.sleep(SETTLE)
        left = of_our_cluster(await cleaner.find())
    again = "it is marked again: a controller, an agent's hook or the health check is still at work"
    result.lifted += [NodeMarks(name, node, one.marks) for node, one in sorted(due.items()) if node not in left]
    result.failed += [NodeMarks(name, node, one.marks, errors.get(node, again)) for node, one in sorted(left.items())]


@contextmanager
def _recording_errors(result: UninstallResult, scheduler: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        result.errors.append(f"{scheduler}: {str(error).removeprefix(f'{scheduler}: ')}")


@contextmanager
def _lock_state(state: Path | Address, hold: bool) -> Iterator[list[str]]:
    """Gives the signs that a controller uses the state. With `hold`, it locks a state folder so that none starts."""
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
            from healthguard.adapters.store.lease import leader

            if host := leader(state):
                signs.append(f"{one_line(host)} holds the lease in {state}")
        if not hold:
            held.close()
        yield signs


def _listening(listen: str, controllers: Sequence[str]) -> list[str]:
    """Names each of the controller's addresses at which something listens.

    It only connects. That needs no token or certificate, and also detects a frozen controller or a standby.
    """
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
