"""Prometheus's query API: its addresses, the quoting of PromQL, and the envelope of an answer."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping

import msgspec

from healthguard.adapters.http import HttpReply
from healthguard.adapters.sources.http import FetchError, ServerUrl, SourceClient, TransientFetchError, describe_status

BAD_SERIES = "the reply holds a series that is not in the query API's form"


class PromSeries(msgspec.Struct, gc=False):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []
    value: tuple[float, str] | None = None


decode_series = msgspec.json.Decoder(PromSeries).decode


class _Data(msgspec.Struct):
    result: list[msgspec.Raw] | None = None
    kind: str = msgspec.field(default="vector", name="resultType")


class QueryReply(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None

    @property
    def series(self) -> list[msgspec.Raw]:
        """The series, not yet decoded. Raises FetchError."""
        if self.data and self.data.kind in ("scalar", "string"):
            raise FetchError(f"the query gives a {self.data.kind}, which has no labels to say what it is about")
        return (self.data and self.data.result) or []


def endpoint(url: str, name: str) -> ServerUrl:
    """The URL of one endpoint of the API. Its `name` stays that of the server, for messages."""
    server = ServerUrl.parse(url)
    path = server.url.path.rstrip("/").removesuffix("/query").removesuffix("/api/v1") + "/api/v1/" + name
    return dataclasses.replace(server, url=server.url.with_path(path).with_query(server.url.query))


def _quoted(text: str) -> str:
    """JSON's escapes are all valid in a PromQL string."""
    return json.dumps(text, ensure_ascii=False)


def one_of(texts: Iterable[str]) -> str:
    """A quoted regular expression that matches exactly these texts."""
    return _quoted("|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in sorted(texts)))


def selector_of(labels: Mapping[str, str], *matchers: str) -> str:
    """A series selector such as `{job="gpu"}`, with any further matchers first. Empty if there is nothing to match."""
    every = [*matchers, *(f"{name}={_quoted(value)}" for name, value in labels.items())]
    return "{" + ",".join(every) + "}" if every else ""


def own_pods_query(jobs: Iterable[str], window: str) -> str:
    """A query for the pods that the exporters run in. On `up`, a `pod` label can only be the target's own."""
    return f'group by (namespace, pod) (count_over_time(up{{job=~{one_of(jobs)},pod!=""}}{window}))'


def pod_of(labels: Mapping[str, str]) -> str:
    return "/".join(filter(None, (labels.get("namespace"), labels.get("pod"))))


def parse_reply(reply: HttpReply, client: SourceClient, address: ServerUrl) -> QueryReply:
    """Raises FetchError unless the query succeeded."""
    try:
        answer = msgspec.json.decode(reply.body, type=QueryReply)
    except ValueError:
        answer = None
    if reply.status != 200 or answer is None or answer.status != "success":
        text = describe_status(reply.status)
        if answer and answer.error:
            text += f": {client.redact(answer.error, address)}"
        elif reply.status in (200, 404):
            text += ", but not from a Prometheus query API; check `url`"
        raise (TransientFetchError if reply.status in (500, 502, 503, 504) else FetchError)(text)
    return answer
