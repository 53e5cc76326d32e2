"""Checks a ServiceAccount token with a TokenReview. Importing this module loads no HTTP or Kubernetes client."""

from typing import NamedTuple

from msgspec import Struct, field

from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from healthguard.model.errors import UserError

_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_NODE_NAME = "authentication.kubernetes.io/node-name"


class TokenIdentity(NamedTuple):
    user: str | None = None
    """None if the token is not accepted."""
    node: str | None = None


class _User(Struct):
    username: str = ""
    extra: dict[str, list[str]] = {}


class _Status(Struct):
    authenticated: bool = False
    audiences: list[str] = []
    user: _User = field(default_factory=_User)


class _Review(Struct):
    status: _Status


class TokenReviewer:
    """It has connections of its own, so that reviews never hold up a cordon."""

    def __init__(self, settings: KubernetesSettings) -> None:
        """Blocks while it loads the credentials. Raises UserError."""
        self._api = settings.api()

    async def review(self, token: str, audience: str) -> TokenIdentity:
        """Raises UserError if the API server cannot be asked."""
        from healthguard.adapters.schedulers.kubernetes.api import ApiError, decode

        spec = {"token": token, "audiences": [audience]}
        body = "application/json", {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec}
        try:
            status = decode(await self._api.call("create", "tokenreviews", _REVIEWS, {}, body), _Review).status
        except ApiError as error:
            raise UserError(str(error)) from None
        # An authenticator that knows nothing of audiences accepts a token that was meant for another service.
        if not status.authenticated or audience not in status.audiences:
            return TokenIdentity()
        return TokenIdentity(status.user.username, next(iter(status.user.extra.get(_NODE_NAME, ())), None))

    async def close(self) -> None:
        await self._api.close()
