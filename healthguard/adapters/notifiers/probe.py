"""Finds out whether a notifier would work, without telling anyone anything.

Alertmanager and the ticket systems are read with the real credential. The others have no call that only reads, and
some hooks fire on any request at all, so they get a connection and its TLS handshake, and no request.
"""

import asyncio
import http.client
import socket
import ssl
import time
from base64 import b64encode
from pathlib import Path
from urllib.parse import unquote, urlsplit

from healthguard.adapters.http import proxy_for
from healthguard.adapters.notifiers import heartbeat
from healthguard.adapters.notifiers.alertmanager import ALERTNAME, AlertmanagerSettings, endpoint
from healthguard.adapters.notifiers.base import NotifierSettings, Refused, Retry
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.notifiers.pagerduty import PagerDutySettings
from healthguard.adapters.notifiers.slack import SlackSettings
from healthguard.adapters.notifiers.ticket_api import TicketSettings
from healthguard.adapters.notifiers.webhook import WebhookSettings
from healthguard.model.checkup import DoctorProblem, Level
from healthguard.model.durations import format_duration
from healthguard.model.errors import UserError

_NO_SUCH_TAG = "healthguard-doctor"
_KEY_LENGTH = 32

Probed = NotifierSettings | heartbeat.HeartbeatSettings


def tries_credential(settings: Probed) -> bool:
    return isinstance(settings, AlertmanagerSettings | TicketSettings)


async def probe(name: str, settings: Probed) -> list[DoctorProblem]:
    try:
        await asyncio.to_thread(settings.build)
    except UserError as error:
        fix = "mend the secret or its file; the controller does not start without it"
        return [DoctorProblem(Level.ERROR, "notifier.secret", f"{name}: {error}", fix)]
    if isinstance(settings, AlertmanagerSettings):
        return await _replicas(name, settings)
    troubles = []
    if isinstance(settings, PagerDutySettings) and len(settings.routing_key()) != _KEY_LENGTH:
        summary = f"{name}: the routing key does not have {_KEY_LENGTH} characters"
        fix = "use the integration key of an Events API v2 integration, not a REST API key"
        troubles.append(DoctorProblem(Level.WARNING, "notifier.secret", summary, fix))
    try:
        if isinstance(settings, TicketSettings):
            await settings.tracker(time.time, asyncio.sleep).find(_NO_SUCH_TAG)
        else:
            await asyncio.to_thread(_connect, *_destination(settings))
    except (Retry, Refused) as error:
        troubles.append(_failure(Level.ERROR, name, error.cause))
    return troubles


def _failure(level: Level, name: str, cause: str) -> DoctorProblem:
    if cause.startswith(("HTTP 401", "HTTP 403")):
        return DoctorProblem(
            level, "notifier.unauthorised", f"{name}: {cause}", "renew its credential, or give it access"
        )
    fix = "check its URL, `ca_file`, and the way there from this machine (firewall, HTTPS_PROXY)"
    return DoctorProblem(level, "notifier.unreachable", f"{name}: {cause}", fix)


async def _replicas(name: str, settings: AlertmanagerSettings) -> list[DoctorProblem]:
    client = NotifierClient(settings.timeout, settings.ca_file)

    async def cause_of(url: str) -> str | None:
        parts = urlsplit(endpoint(url))
        query = "&".join(filter(None, [parts.query, f"filter=alertname%3D{ALERTNAME}"]))
        try:
            reply = await client.request("GET", parts._replace(query=query).geturl(), None, settings.headers())
            reply.check()
        except (Retry, Refused) as error:
            return error.cause
        return None if reply.body.lstrip().startswith(b"[") else "the answer is not Alertmanager's"

    causes = await asyncio.gather(*map(cause_of, settings.url))
    level = Level.ERROR if all(causes) else Level.WARNING
    return [
        _failure(level, f"{name}, replica {number}" if len(causes) > 1 else name, cause)
        for number, cause in enumerate(causes, 1)
        if cause
    ]


def _destination(settings: Probed) -> tuple[str, Path | None, float]:
    match settings:
        case PagerDutySettings():
            return settings.url, None, settings.timeout
        case SlackSettings():
            return settings.address(), None, settings.timeout
        case WebhookSettings():
            return settings.request()[0], settings.ca_file, settings.timeout
        case heartbeat.HeartbeatSettings():
            return settings.address(), settings.ca_file, heartbeat.TIMEOUT
    raise UserError(f"there is no way to try a notifier of the type {settings.type}")


def _connect(url: str, ca_file: Path | None, timeout: float) -> None:
    """Raises Retry, with a cause that quotes no part of the URL."""
    target, proxy = urlsplit(url), proxy_for(url)
    first = urlsplit(proxy) if proxy else target
    host, port = first.hostname or "", first.port or (443 if first.scheme == "https" else 80)
    connection = http.client.HTTPConnection(host, port, timeout=timeout)
    if target.scheme == "https":
        trust = ssl.create_default_context(cafile=ca_file)
        connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=trust)
        if proxy:
            login = b64encode(unquote(f"{first.username}:{first.password or ''}").encode()).decode()
            headers = {"Proxy-Authorization": f"Basic {login}"} if first.username else {}
            connection.set_tunnel(target.hostname or "", target.port or 443, headers)
    try:
        connection.connect()
    except ssl.SSLCertVerificationError as error:
        raise Retry(f"the server's certificate is not trusted: {error.verify_message.partition(',')[0]}") from None
    except ssl.SSLError:
        raise Retry("the TLS handshake failed") from None
    except TimeoutError:
        raise Retry(f"no answer within {format_duration(timeout)}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        why = "the host name does not resolve" if isinstance(error, socket.gaierror) else getattr(error, "strerror", "")
        raise Retry(f"cannot connect{' through the proxy' if proxy else ''}: {why or 'it was refused'}") from None
    finally:
        connection.close()
