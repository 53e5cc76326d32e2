"""The `heartbeat` section. It names a dead man's switch: a service that alerts when our calls to it stop."""

from collections.abc import Awaitable, Callable
from typing import Annotated, ClassVar, Self

from pydantic import ConfigDict, Field, model_validator

from healthguard.adapters.notifiers import secrets
from healthguard.adapters.notifiers.base import Url
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.notifiers.probe import CONNECTION_ONLY, probe_connection
from healthguard.adapters.notifiers.secrets import VariableName, secret_url
from healthguard.model.checkup import DoctorProblem
from healthguard.yamlconf.fields import Duration, RelativePath, Section, at_least

TIMEOUT = 10.0


class HeartbeatSettings(Section):
    model_config = ConfigDict(hide_input_in_errors=True)
    PROBE_NOTE: ClassVar[str] = CONNECTION_ONLY

    url: Url | None = Field(default=None, repr=False)
    url_file: RelativePath | None = None
    """A file with the URL, for one that is a secret."""
    url_env: VariableName | None = None
    """Or the name of an environment variable that holds it."""
    interval: Annotated[Duration, at_least("100ms")] = 60.0
    ca_file: RelativePath | None = None
    """PEM certificates to trust in place of the system's."""

    @model_validator(mode="after")
    def _one_url(self) -> Self:
        if [self.url, self.url_file, self.url_env].count(None) != 2:
            raise ValueError("give exactly one of `url`, `url_file` and `url_env`")
        return self

    def address(self) -> str:
        return self.url or secret_url(self.url_file, self.url_env)

    async def probe(self, name: str) -> list[DoctorProblem]:
        return await probe_connection(name, self.address(), self.ca_file, TIMEOUT)

    def build(self) -> Callable[[], Awaitable[None]]:
        """Makes the function that calls the URL, which raises Retry or Refused. Raises UserError for a bad URL."""
        self.address()
        client = NotifierClient(TIMEOUT, self.ca_file)

        async def call() -> None:
            (await client.post(await secrets.reread(self.address, TIMEOUT), b"{}")).check()

        return call
