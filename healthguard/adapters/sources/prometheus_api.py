"""Prometheus's query API: its addresses, the quoting of PromQL, and the envelope of an answer."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping

import msgspec

from healthguard.adapters.http import HttpReply
from healthguard.adapters.sources.http import Address, FetchError, SourceClient, Transient, refusal


class _Data(msgspec.Struct):
    result: list[msgspec.Raw] | None = None
    kind: str = msgspec.field(default="vector", name="resultType")


class Answer(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None

    @property
    def series(self) -> list[msgspec.Raw]:
        """Not yet decoded. Raises FetchError."""
        if self.data and self.data.kind in ("scalar", "string"):
            raise FetchError(f"the query gives a {self.data.kind}, which has no labels to say what it is about")
        return (self.data and self.data.result) or []


def endpoint(url: str, name: str) -> Address:
    """It keeps the server's own name, for messages."""
    server = Address.parse(url)
    path = server.url.path.rstrip("/").removesuffix("/query").removesuffix("/api/v1") + "/api/v1/" + name
    return dataclasses.replace(server, url=server.url.with_path(path).with_query(server.url.query))


def _quoted(text: str) -> str:
    """JSON's escapes are all valid in a PromQL string."""
    return json.dumps(text, ensure_ascii=False)


def one_of(texts: Iterable[str]) -> str:
    return _quoted("|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in sorted(texts)))


def matchers_of(selector: Mapping[str, str]) -> list[str]:
    return [f"{name}={_quoted(value)}" for name, value in selector.items()]


def own_pods_query(jobs: Iterable[str], window: str) -> str:
    """The exporters' own pods. `up` has a target's labels and none of the exporter's, which settles it."""
    return f'group by (namespace, pod) (count_over_time(up{{job=~{one_of(jobs)},pod!=""}}{window}))'


def pod_of(labels: Mapping[str, str]) -> str:
    return "/".join(filter(None, (labels.get("namespace"), labels.get("pod"))))


def answer_of(reply: HttpReply, client: SourceClient, address: Address) -> Answer:
    """Raises FetchError unless the query succeeded."""
    try:
        answer = msgspec.json.decode(reply.body, type=Answer)
    except ValueError:
        answer = None
    if reply.status != 200 or answer is None or answer.status != "success":
        cause = refusal(reply.status)
        if answer and answer.error:
            cause += f": {client.redact(answer.error, address)}"
        elif reply.status in (200, 404):
            cause += ", but not from a Prometheus query API; check `url`"
        raise (Transient if reply.status in (500, 502, 503, 504) else FetchError)(cause)
    return answer
