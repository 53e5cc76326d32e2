"""Agents that prove their node with a ServiceAccount token, which only the API server can check.

A token that was proven is served from memory, and through an outage until it expires. One that does not even claim
the right account costs no request. An address whose token was turned down gets few further reviews, out of a budget
that the others do not share.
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
"""A large fleet's tokens are rechecked less often, to keep to this."""
RECHECK_WAIT = 1.0
FIRST_WAIT = 5.0
AT_ONCE = 16
REVIEWS_PER_SECOND = 100
SUSPECTS_PER_SECOND = 5
SUSPECT_FOR = 60.0
REFUSED_FOR = 10.0
MAX_PENDING = 2048
_TIDY_EVERY = 60.0
_PREFIX = "system:serviceaccount:"


class Reviewer(Protocol):
    async def review(self, token: str, audience: str) -> TokenIdentity:
        """Raises UserError if the API server cannot be asked."""

    async def close(self) -> None: ...


class Unproven(Exception):
    """The token is no good."""


class CannotTell(Exception):
    """The token may be good."""


class _Claims(NamedTuple):
    """As the token has them, so nobody's word until it is proven."""

    pod: str
    issued: float
    expires: float


@dataclass(slots=True)
class _Proof:
    holder: Principal
    pod: str
    due: float


def is_from_kubernetes(token: str) -> bool:
    try:
        return "kubernetes.io" in jwt.decode(token, options={"verify_signature": False})
    except (jwt.InvalidTokenError, ValueError, RecursionError):
        return False


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def _spend(budget: RateLimiter, key: str, now: float) -> bool:
    if allowed := not budget.wait(key, now):
        budget.charge(key, now)
    return allowed


class Accounts:
    def __init__(
        self, settings: ServiceAccountsSection, reviewer: Reviewer, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.error: str | None = None
        """Why the latest review got no answer."""
        self._reviewer, self._clock, self._audience = reviewer, clock, settings.audience
        self._users = {_PREFIX + account.replace("/", ":") for account in settings.agents}
        self._proven: dict[str, _Proof] = {}
        self._proven_ids: set[str] = set()
        self._pods: set[str] = set()
        self._refused: dict[bytes, tuple[float, str]] = {}
        self._suspects: dict[str, float] = {}
        self._pending: dict[str, asyncio.Task[Exception | None]] = {}
        self._turns, self._recheck_turns = asyncio.Semaphore(AT_ONCE), asyncio.Semaphore(AT_ONCE)
        self._all, self._all_suspects = RateLimiter(REVIEWS_PER_SECOND), RateLimiter(SUSPECTS_PER_SECOND)
        self._each_suspect = RateLimiter(1)
        self._tidied = clock()

    def knows(self, token: str) -> bool:
        return token in self._proven

    async def holder(self, token: str, address: str) -> Principal:
        """Raises Unproven or CannotTell."""
        now = self._clock()
        if proof := self._proven.get(token):
            if now >= proof.due:
                proof.due = now + self._period()
                with suppress(CannotTell):
                    await self._join(token, None, RECHECK_WAIT)
            return proof.holder
        if now - self._tidied >= _TIDY_EVERY:
            self._tidy(now)
        pod = self._claims(token).pod
        until, cause = self._refused.get(_digest(token), (0.0, ""))
        if now < until:
            raise Unproven(cause)
        if token_id(token) in self._proven_ids:
            raise Unproven("the token's signature is wrong")
        # A known pod that brings its renewed token does not answer for others behind the same address.
        asker = f"{address} {pod}" if pod in self._pods else address
        if token not in self._pending and len(self._pending) >= MAX_PENDING:
            raise CannotTell("too many tokens wait for their review")
        await self._join(token, asker, FIRST_WAIT)
        return self._proven[token].holder

    async def close(self) -> None:
        for task in self._pending.values():
            task.cancel()
        await self._reviewer.close()

    def _period(self) -> float:
        return max(RECHECK_AFTER, len(self._proven) / RECHECKS_PER_SECOND)

    def _claims(self, token: str) -> _Claims:
        try:
            claims = jwt.decode(token, options={"verify_signature": False})
            bound, audiences = claims["kubernetes.io"], claims["aud"]
            if claims["sub"] not in self._users:
                raise Unproven("this ServiceAccount is not among `service_accounts.agents`")
            if self._audience not in ([audiences] if isinstance(audiences, str) else audiences):
                raise Unproven(f"the token must be a projected one with the audience '{self._audience}'")
            if "node" not in bound:
                raise Unproven("the token names no node: it must be a scheduled pod's, from Kubernetes 1.30 or later")
            if (expires := float(claims.get("exp", math.inf))) <= time.time():
                raise Unproven("the token has expired")
            return _Claims(str(bound.get("pod", {}).get("uid")), float(claims.get("iat", 0)), expires)
        except (jwt.InvalidTokenError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            raise Unproven("this is not a ServiceAccount token") from None

    async def _join(self, token: str, asker: str | None, patience: float) -> None:
        """One review serves all who wait for it, and goes on when they give up."""
        if token not in self._pending:
            self._pending[token] = asyncio.create_task(self._settle(token, asker))
        task = self._pending[token]
        await asyncio.wait([task], timeout=patience)
        if not task.done() or task.cancelled():
            raise CannotTell("the Kubernetes API server is slow to review it")
        if failure := task.result():
            raise failure

    async def _settle(self, token: str, asker: str | None) -> Exception | None:
        try:
            if asker is None:
                async with self._recheck_turns:
                    await self._review(token)
            else:
                await self._first_review(token, asker)
        except Unproven as error:
            now = self._clock()
            self._refused[_digest(token)] = now + REFUSED_FOR, str(error)
            if asker is not None:
                self._suspects[asker] = now + SUSPECT_FOR
            if proof := self._proven.pop(token, None):
                self._proven_ids.discard(proof.holder.token)
            return error
        except CannotTell as error:
            return error
        finally:
            del self._pending[token]
        return None

    async def _first_review(self, token: str, asker: str) -> None:
        if paid := self._is_suspect(asker):
            self._pay(asker)
        async with self._turns:
            # While it waited, an earlier token from there may have been turned down.
            if not paid:
                self._pay(asker)
            await self._review(token)

    def _is_suspect(self, asker: str) -> bool:
        return self._clock() < self._suspects.get(asker, -math.inf)

    def _pay(self, asker: str) -> None:
        now = self._clock()
        if not self._is_suspect(asker):
            if not _spend(self._all, "", now):
                raise CannotTell("too many new tokens at once")
        elif not (_spend(self._each_suspect, asker, now) and _spend(self._all_suspects, "", now)):
            raise CannotTell("too many bad tokens have come from this address")

    async def _review(self, token: str) -> None:
        claims = self._claims(token)
        try:
            verdict = await self._reviewer.review(token, self._audience)
        except UserError as error:
            self.error = str(error)
            raise CannotTell("the Kubernetes API server cannot be asked; the controller's log says why") from None
        self.error = None
        if verdict.user not in self._users or not verdict.node:
            raise Unproven("Kubernetes does not accept the token as that of an agent's pod on a node")
        name, nodes = verdict.node, HostSet(verdict.node)
        holder = Principal(Role.NODE, name, nodes, token_id(token), claims.issued, claims.expires, from_kubernetes=True)
        self._proven[token] = _Proof(holder, claims.pod, self._clock() + self._period())
        self._proven_ids.add(holder.token)
        self._pods.add(claims.pod)

    def _tidy(self, now: float) -> None:
        self._tidied, today = now, time.time()
        self._proven = {token: proof for token, proof in self._proven.items() if proof.holder.expires > today}
        self._proven_ids = {proof.holder.token for proof in self._proven.values()}
        self._pods = {proof.pod for proof in self._proven.values()}
        self._refused = {key: refusal for key, refusal in self._refused.items() if refusal[0] > now}
        self._suspects = {asker: until for asker, until in self._suspects.items() if until > now}
