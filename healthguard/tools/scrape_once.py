"""Asks exporters once, for `healthguard check URL`."""

import asyncio
from collections.abc import Mapping, Sequence

from healthguard.adapters.formats.exporters import parse_scrape
from healthguard.adapters.formats.sections import Saved, Unread
from healthguard.adapters.sources.exporter import HEADERS, MAX_BYTES, ExporterSettings, expand_target, scrape_text
from healthguard.adapters.sources.http import FetchError, HttpSettings, ServerUrl, SourceClient
from healthguard.model.errors import InputError, Problem, UserError

AT_ONCE = 128
_OWN_HOST = ("localhost", "127.0.0.1", "::1")


def scrape(target: str, node: str, metrics: Mapping[str, str], sources: Sequence[object] = ()) -> Saved:
    """The host in `target` may be a hostlist. A configured source with the same URL lends its token, CA and timeout.

    `node` is for an exporter on this machine that names no host. Raises UserError for a URL that cannot be used.
    """
    try:
        addresses = expand_target(target)
    except ValueError as error:
        raise UserError(f"cannot use the URL: {error}") from None
    if "@" in addresses[0].name:
        # The part that was taken for a path may be the end of a password, so it must not be shown.
        raise UserError("cannot use the URL: write a `/` in its password as %2F, and an `@` in its path as %40")
    settings = next(
        (
            source
            for source in sources
            if isinstance(source, ExporterSettings)
            and any(addresses[0].url == known.url for one in source.targets for known in expand_target(one))
        ),
        ExporterSettings(type="exporter", targets=[target]),
    )
    return asyncio.run(_scrape_all(addresses, settings, node, metrics))


async def _scrape_all(
    addresses: list[ServerUrl], settings: HttpSettings, node: str, metrics: Mapping[str, str]
) -> Saved:
    turn = asyncio.Semaphore(AT_ONCE)

    async def one(address: ServerUrl) -> Saved:
        host = node if address.url.host in _OWN_HOST else address.url.host or node
        try:
            async with turn:
                reply = await client.fetch(address, settings.timeout)
            return Saved(parse_scrape(scrape_text(reply), host, address.name, metrics))
        except FetchError as error:
            problem = Problem(address.name, None, str(error))
        except InputError as error:
            problem = Problem(address.name, error.problems[0].line, client.redact(error.problems[0].cause, address))
        return Saved([], [Unread(host, problem)])

    saved = Saved()
    async with SourceClient(settings, MAX_BYTES, 0, HEADERS) as client:
        for found in await asyncio.gather(*map(one, addresses)):
            saved.add(found)
    return saved
