"""A POST of the message, as JSON, to any URL.

A message can arrive twice, so the receiver should go by its `key` and `status`. The receiver's answer is never
quoted, because many servers echo the path or the headers in an error page. A signature covers the
time and the body, not the URL or the other headers.
"""

import hmac
import re
import time
from typing import Literal, Self
from urllib.parse import urlsplit

import msgspec
from pydantic import Field, field_validator, model_validator

from healthguard.adapters.notifiers import secrets
from healthguard.adapters.notifiers.base import Notifier, NotifierSettings, Url
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.notifiers.probe import CONNECTION_ONLY, probe_connection
from healthguard.adapters.notifiers.secrets import VariableName, secret_url
from healthguard.model.checkup import DoctorProblem
from healthguard.model.errors import UserError
from healthguard.model.messages import Message
from healthguard.yamlconf.fields import RelativePath

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
TIMESTAMP = "X-Healthguard-Timestamp"
SIGNATURE = "X-Healthguard-Signature"


class WebhookSettings(NotifierSettings):
    DESTINATION = ("url", "url_file")
    PROBE_NOTE = CONNECTION_ONLY

    type: Literal["webhook"]
    url: Url | None = Field(default=None, repr=False)
    url_file: RelativePath | None = None
    """A file with the URL, for one that is a secret."""
    headers: dict[str, str] = Field(default={}, repr=False)
    """Sent with every request."""
    token_file: RelativePath | None = None
    """A file with a bearer token."""
    secret_file: RelativePath | None = None
    """A file with the secret that signs each request."""
    secret_env: VariableName | None = None
    """Or the name of an environment variable that holds it."""
    ca_file: RelativePath | None = None
    """PEM certificates to trust in place of the system's."""

    @field_validator("headers")
    @classmethod
    def _sendable(cls, headers: dict[str, str]) -> dict[str, str]:
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError("a header's name is one word, such as X-Team, with no colon")
            if name.lower() in ("content-length", "transfer-encoding", TIMESTAMP.lower(), SIGNATURE.lower()):
                raise ValueError(f"the header {name} follows from the message, and cannot be set")
            if not value.isprintable():
                raise ValueError(f"the value of the header {name} must be one line")
        return headers

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("give exactly one of `url` and `url_file`")
        if self.secret_file and self.secret_env:
            raise ValueError("give only one of `secret_file` and `secret_env`")
        self._check_credentials(self.url or "")
        return self

    def _check_credentials(self, url: str) -> None:
        header = any(name.lower() == "authorization" for name in self.headers)
        if header + (self.token_file is not None) + ("@" in urlsplit(url).netloc) > 1:
            raise ValueError("give only one of `token_file`, an Authorization header and a user in the URL")

    def request(self) -> tuple[str, dict[str, str]]:
        """The URL and the headers. Their secrets are read anew at each call."""
        url = self.url or ""
        if self.url_file:
            url = secret_url(self.url_file, None)
            try:
                self._check_credentials(url)
            except ValueError as error:
                raise UserError(f"url_file {self.url_file}: {error}") from None
        if self.token_file:
            return url, self.headers | {"Authorization": f"Bearer {secrets.from_file('token_file', self.token_file)}"}
        return url, self.headers

    def secret(self) -> str | None:
        if self.secret_file:
            return secrets.from_file("secret_file", self.secret_file)
        return secrets.from_environment("secret_env", self.secret_env) if self.secret_env else None

    async def probe(self, name: str) -> list[DoctorProblem]:
        return await probe_connection(name, self.request()[0], self.ca_file, self.timeout)

    def build(self) -> Notifier:
        self.request()
        self.secret()
        return Webhook(self, NotifierClient(self.timeout, self.ca_file))


class Webhook:
    def __init__(self, settings: WebhookSettings, client: NotifierClient) -> None:
        self._settings = settings
        self._client = client

    async def send(self, message: Message) -> None:
        url, headers = await secrets.reread(self._settings.request, self._client.timeout)
        body = msgspec.json.encode(message)
        if secret := await secrets.reread(self._settings.secret, self._client.timeout):
            headers = headers | _signed(secret, body)
        reply = await self._client.post(url, body, headers)
        reply.check()


def _signed(secret: str, body: bytes) -> dict[str, str]:
    """Each attempt is signed anew, so a message that waited out an outage does not look like a replay."""
    timestamp = str(int(time.time()))
    digest = hmac.new(secret.encode(), f"{timestamp}.".encode() + body, "sha256").hexdigest()
    return {TIMESTAMP: timestamp, SIGNATURE: f"sha256={digest}"}
