"""Agents that prove their node with a ServiceAccount token, which only the API server can check.

An accepted token is served from memory. If the API server is down, it stays valid until it expires. A token that does
not even claim the right account is rejected without a request. An address that sent a rejected token is a *suspect*:
it gets only a few further reviews, from a budget of its own, so that it cannot delay other agents.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple, Protocol

import jwt

from healthguard.adapters.schedulers.kubernetes.identity import TokenIdentity
from healthguard.config.sections import ServiceAccountsSection
from healthguard.controller.http.access.tokens import Principal, Role, token_id
from healthguard.controller.http.rate_limiter import RateLimiter
from healthguard.model.errors import UserError
from healthguard.model.hosts import HostSet

RECHECK_AFTER = 30.0
RECHECKS_PER_SECOND = 50
"""In a large fleet each token is checked less often than RECHECK_AFTER, to stay below this rate."""
RECHECK_WAIT = 1.0
FIRST_WAIT = 5.0
AT_ONCE = 16
REVIEWS_PER_SECOND = 100
SUSPECTS_PER_SECOND = 5
SUSPECT_FOR = 60.0
REFUSED_FOR = 10.0
MAX_PENDING = 2048
_PRUNE_EVERY = 60.0
_PREFIX = "system:serviceaccount:"


class AccountReviewer(Protocol):
    async def review(self, token: str, audience: str) -> TokenIdentity:
        """Raises UserError if the API server cannot be asked."""

    async def close(self) -> None: ...


class TokenRejectedError(Exception):
    """The token is not valid."""


class ReviewUnavailableError(Exception):
    """The token may be valid, but it cannot be checked now."""


class _Claims(NamedTuple):
    """What a token says. It cannot be trusted until the API server has accepted the token."""

    pod: str
    issued: float
    expires: float


@dataclass(slots=True)
class _Accepted:
    principal: Principal
    pod: str
    due: float


def is_from_kubernetes(token: str) -> bool:
    try:
        return "kubernetes.io" in jwt.decode(token, options={"verify_signature": False})
    except (jwt.InvalidTokenError, ValueError, RecursionError):
        return False


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


class ServiceAccounts:
    """Owns the accepted and the rejected tokens. `Authenticator` calls `principal` for each report."""

    def __init__(
        self, settings: ServiceAccountsSection, reviewer: AccountReviewer, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.error: str | None = None
        """Why the latest review got no answer."""
        self._reviewer, self._clock, self._audience = reviewer, clock, settings.audience
        self._users = {_PREFIX + account.replace("/", ":") for account in settings.agents}
        self._accepted: dict[str, _Accepted] = {}
        self._accepted_ids: set[str] = set()
        self._pods: set[str] = set()
        self._refused: dict[bytes, tuple[float, str]] = {}
        self._suspects: dict[str, float] = {}
        self._pending: dict[str, asyncio.Task[Exception | None]] = {}
        self._slots, self._recheck_slots = asyncio.Semaphore(AT_ONCE), asyncio.Semaphore(AT_ONCE)
        self._all, self._all_suspects = RateLimiter(REVIEWS_PER_SECOND), RateLimiter(SUSPECTS_PER_SECOND)
        self._each_suspect = RateLimiter(1)
        self._pruned = clock()

    def knows(self, token: str) -> bool:
        return token in self._accepted

    async def principal(self, token: str, address: str) -> Principal:
        """Raises TokenRejectedError or ReviewUnavailableError."""
        now = self._clock()
        if accepted := self._accepted.get(token):
            if now >= accepted.due:
                accepted.due = now + self._period()
                with suppress(ReviewUnavailableError):
                    await self._await_review(token, None, RECHECK_WAIT)
            return accepted.principal
        if now - self._pruned >= _PRUNE_EVERY:
            self._prune(now)
        pod = self._claims(token).pod
        until, reason = self._refused.get(_digest(token), (0.0, ""))
        if now < until:
            raise TokenRejectedError(reason)
        if token_id(token) in self._accepted_ids:
            raise TokenRejectedError("the token's signature is wrong")
        # A known pod with a renewed token is not made a suspect by other senders behind the same address.
        sender = f"{address} {pod}" if pod in self._pods else address
        if token not in self._pending and len(self._pending) >= MAX_PENDING:
            raise ReviewUnavailableError("too many tokens wait for their review")
        await self._await_review(token, sender, FIRST_WAIT)
        return self._accepted[token].principal

    async def close(self) -> None:
        for task in self._pending.values():
            task.cancel()
        await self._reviewer.close()

    def _period(self) -> float:
        return max(RECHECK_AFTER, len(self._accepted) / RECHECKS_PER_SECOND)

    def _claims(self, token: str) -> _Claims:
        try:
            claims = jwt.decode(token, options={"verify_signature": False})
            bound, audiences = claims["kubernetes.io"], claims["aud"]
            if claims["sub"] not in self._users:
                raise TokenRejectedError("this ServiceAccount is not among `service_accounts.agents`")
            if self._audience not in ([audiences] if isinstance(audiences, str) else audiences):
                raise TokenRejectedError(f"the token must be a projected one with the audience '{self._audience}'")
            if "node" not in bound:
                raise TokenRejectedError(
                    "the token names no node: it must be a scheduled pod's, from Kubernetes 1.30 or later"
                )
            if (expires := float(claims.get("exp", math.inf))) <= time.time():
                raise TokenRejectedError("the token has expired")
            return _Claims(str(bound.get("pod", {}).get("uid")), float(claims.get("iat", 0)), expires)
        except (jwt.InvalidTokenError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            raise TokenRejectedError("this is not a ServiceAccount token") from None

    async def _await_review(self, token: str, sender: str | None, timeout: float) -> None:
        """All requests with the same token share one review. It continues after they time out."""
        if token not in self._pending:
            self._pending[token] = asyncio.create_task(self._run_review(token, sender))
        task = self._pending[token]
        await asyncio.wait([task], timeout=timeout)
        if not task.done() or task.cancelled():
            raise ReviewUnavailableError("the Kubernetes API server is slow to review it")
        if failure := task.result():
            raise failure

    async def _run_review(self, token: str, sender: str | None) -> Exception | None:
        try:
            if sender is None:
                async with self._recheck_slots:
                    await self._review(token)
            else:
                await self._first_review(token, sender)
        except TokenRejectedError as error:
            now = self._clock()
            self._refused[_digest(token)] = now + REFUSED_FOR, str(error)
            if sender is not None:
                self._suspects[sender] = now + SUSPECT_FOR
            if accepted := self._accepted.pop(token, None):
                self._accepted_ids.discard(accepted.principal.token)
            return error
        except ReviewUnavailableError as error:
            return error
        finally:
            del self._pending[token]
        return None

    async def _first_review(self, token: str, sender: str) -> None:
        if charged := self._is_suspect(sender):
            self._charge(sender)
        async with self._slots:
            # Charge only now, because an earlier token of this sender may have been rejected during the wait.
            if not charged:
                self._charge(sender)
            await self._review(token)

    def _is_suspect(self, sender: str) -> bool:
        return self._clock() < self._suspects.get(sender, -math.inf)

    def _charge(self, sender: str) -> None:
        now = self._clock()
        if not self._is_suspect(sender):
            if not self._all.allow("", now):
                raise ReviewUnavailableError("too many new tokens at once")
        elif not (self._each_suspect.allow(sender, now) and self._all_suspects.allow("", now)):
            raise ReviewUnavailableError("too many bad tokens have come from this address")

    async def _review(self, token: str) -> None:
        claims = self._claims(token)
        try:
            verdict = await self._reviewer.review(token, self._audience)
        except UserError as error:
            self.error = str(error)
            raise ReviewUnavailableError(
                "the Kubernetes API server cannot be asked; the controller's log says why"
            ) from None
        self.error = None
        if verdict.user not in self._users or not verdict.node:
            raise TokenRejectedError("Kubernetes does not accept the token as that of an agent's pod on a node")
        name, nodes = verdict.node, HostSet(verdict.node)
        principal = Principal(
            Role.NODE, name, nodes, token_id(token), claims.issued, claims.expires, from_kubernetes=True
        )
        self._accepted[token] = _Accepted(principal, claims.pod, self._clock() + self._period())
        self._accepted_ids.add(principal.token)
        self._pods.add(claims.pod)

    def _prune(self, now: float) -> None:
        self._pruned, wall_time = now, time.time()
        self._accepted = {
            token: accepted for token, accepted in self._accepted.items() if accepted.principal.expires > wall_time
        }
        self._accepted_ids = {accepted.principal.token for accepted in self._accepted.values()}
        self._pods = {accepted.pod for accepted in self._accepted.values()}
        self._refused = {key: entry for key, entry in self._refused.items() if entry[0] > now}
        self._suspects = {sender: until for sender, until in self._suspects.items() if until > now}
