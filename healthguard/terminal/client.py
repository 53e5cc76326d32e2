"""Asks a running controller."""

import http.client
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec

from healthguard.config.files import read_text
from healthguard.config.trust import describe_request_error, plain_text_warning, tls_context
from healthguard.model.controllers import STANDBY_HEADER, controller_urls
from healthguard.model.errors import UserError
from healthguard.model.text import one_line
from healthguard.terminal.options import Remote

T = TypeVar("T")

TIMEOUT = 60.0
PROBE_TIMEOUTS = (2.0, 10.0)
"""If there are several controllers, each is first asked whether it leads, so that a frozen one causes no long wait."""

_last_leader: list[str] = []
"""The controller that answered last, if any has."""


class _NotTheLeader(UserError):
    """Nothing was changed, so another controller may be asked."""


def ask(
    controller: str | Sequence[str],
    token_file: Path | None,
    path: str,
    posted: bytes | None = None,
    ca_file: Path | None = None,
) -> bytes:
    """A GET, or with `posted` a POST of that JSON. A POST that may have been carried out is never sent again."""
    urls = controller_urls(controller)
    if any("@" in url for url in urls):
        raise UserError("the controller's URL must not hold a user or password; pass a token with --token-file")
    bases = sorted(map(_base, urls or [""]), key=lambda base: base not in _last_leader)
    if len(bases) == 1:
        return _request(bases[0], token_file, path, posted, ca_file)
    errors: dict[str, str] = {}
    for timeout in PROBE_TIMEOUTS:
        for base in bases:
            try:
                _probe(base, ca_file, timeout)
                body = _request(base, token_file, path, posted, ca_file)
            except _NotTheLeader as error:
                errors[base] = str(error)
            else:
                _last_leader[:] = [base]
                return body
    raise UserError(f"no controller leads: {'; '.join(errors.values())}")


def ask_for(kind: type[T], remote: Remote, path: str, posted: object = None) -> tuple[T, bytes]:
    """Like `ask`, but it encodes `posted` and decodes the answer. It also returns the answer as it was sent.

    `--json` prints the answer as it was sent, so that it keeps the keys which only a newer controller has.
    """
    controller, token_file, ca_file = remote
    try:
        request = None if posted is None else msgspec.json.encode(posted)
    except UnicodeEncodeError:
        raise UserError("the arguments are not valid UTF-8") from None
    body = ask(controller, token_file, path, request, ca_file)
    try:
        return msgspec.json.decode(body, type=kind), body
    except msgspec.DecodeError as error:
        raise UserError(f"the answer from {', '.join(controller)} is not a healthguard controller's: {error}") from None


def path_segment(name: str, what: str) -> str:
    """A name that a person typed, quoted for a URL's path."""
    if not name.strip(". "):
        raise UserError(f"name a {what}")
    return quote(name.strip(), safe="", errors="replace")


def _base(url: str) -> str:
    base = (url if "://" in url else f"http://{url}").rstrip("/")
    if not base.lower().startswith(("http://", "https://")):
        raise UserError(f"'{url}' is not an http or https URL")
    return base


def _opener(base: str, ca_file: Path | None) -> urllib.request.OpenerDirector:
    tls = urllib.request.HTTPSHandler(context=tls_context(ca_file) if _secure(base) else None)
    # The controller is on the site's own network, and an outbound proxy would see the token.
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)


def _secure(base: str) -> bool:
    return base.lower().startswith("https://")


def _probe(base: str, ca_file: Path | None, timeout: float) -> None:
    """Raises _NotTheLeader. A leader that is not ready passes, because the real request will say what is wrong."""
    try:
        _opener(base, ca_file).open(f"{base}/readyz", timeout=timeout).close()
    except urllib.error.HTTPError as error:
        with error:
            if STANDBY_HEADER in error.headers:
                raise _NotTheLeader(f"{base} is a standby") from None
            if error.code in (502, 504):
                raise _NotTheLeader(f"{base} answered {error.code}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _NotTheLeader(_unreachable(base, error)) from None


def _request(base: str, token_file: Path | None, path: str, posted: bytes | None, ca_file: Path | None) -> bytes:
    try:
        request = urllib.request.Request(base + path, posted, {"Content-Type": "application/json"} if posted else {})
        if token_file:
            _warn_once(base)
            request.add_unredirected_header("Authorization", f"Bearer {_token(token_file)}")
        with _opener(base, ca_file).open(request, timeout=TIMEOUT) as response:
            body: bytes = response.read()
            return body
    except urllib.error.HTTPError as error:
        hint = "; pass it with --token-file or HEALTHGUARD_TOKEN_FILE" if error.code == 401 and not token_file else ""
        kind = _NotTheLeader if STANDBY_HEADER in error.headers else UserError
        raise kind(f"the controller at {base} answered {error.code}: {_error_text(error)}{hint}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise (_NotTheLeader if posted is None else UserError)(_unreachable(base, error)) from None


def _unreachable(base: str, error: BaseException) -> str:
    reason = describe_request_error(error.reason if isinstance(error, urllib.error.URLError) else error, _secure(base))
    return f"cannot reach the controller at {base}: {reason}"


@cache
def _warn_once(url: str) -> None:
    if warning := plain_text_warning(url):
        print(f"warning: {warning}", file=sys.stderr)


def _token(path: Path) -> str:
    token = read_text(path).strip()
    if not token or not token.isascii() or len(token.split()) > 1:
        raise UserError(f"{path}: it must hold one token, as `healthguard token` prints it")
    return token


def _error_text(error: urllib.error.HTTPError) -> str:
    try:
        return one_line(str(json.loads(error.read(65536))["error"]))
    except (ValueError, KeyError, TypeError, OSError):
        return one_line(error.reason)
