"""The few API calls that healthguard makes, over plain HTTP. Every failure is an ApiError with a cause fit to show.

Nothing is retried here, except once with fresh credentials after they were refused.
"""

import contextlib
import re
from collections.abc import AsyncGenerator, Iterator, Mapping
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import quote

import aiohttp
import msgspec

from healthguard.adapters import fencing
from healthguard.adapters.schedulers.kubernetes.credentials import ApiAccess, Credentials
from healthguard.adapters.schedulers.kubernetes.names import MANAGER
from healthguard.adapters.schedulers.kubernetes.objects import ApiStatus, NodeList, NodeObject, WatchEvent
from healthguard.adapters.schedulers.kubernetes.patches import EVENT_NAMESPACE, Body
from healthguard.adapters.schedulers.kubernetes.pods import Pod, PodList
from healthguard.model.text import one_line

PAGE_SIZE = 250
WATCH_SECONDS = 30
"""The server ends each watch after this long, so a connection that stays silent for longer is dead."""
WATCH_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=WATCH_SECONDS + 15)
LIST_TIMEOUT = aiohttp.ClientTimeout(connect=10, total=65)
CALL_TIMEOUT = aiohttp.ClientTimeout(total=15)
KEEP_ALIVE = 50
"""Below the idle time-outs of the API server and of common load balancers."""

_NODES = "/api/v1/nodes"
_PODS = "/api/v1/pods"
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_WRITER = {"fieldManager": MANAGER}

T = TypeVar("T")


class ApiError(Exception):
    def __init__(self, cause: str, status: ApiStatus | None = None) -> None:
        super().__init__(cause)
        self.code = status.code if status else None
        """None unless the API server itself refused: a proxy's 404 does not mean that a node is gone."""
        self.of_object = bool(status and status.details.name)
        """Whether the refusal is about one object, rather than about its whole kind."""
        self.causes = status.details.causes if status else ()
        self.retry_after = 0


def decode(data: bytes | msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape, strict=False)  # Not strict: resourceVersion is a quoted number.
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"cannot read the reply of the Kubernetes API server: {error}") from None


def status_error(status: ApiStatus, verb: str, resource: str) -> ApiError:
    message = one_line(status.message, 300)
    if status.code == HTTPStatus.UNAUTHORIZED:
        return ApiError("the Kubernetes API server does not accept our credentials (401)", status)
    if status.code == HTTPStatus.FORBIDDEN and f"cannot {verb} resource" in message:
        return ApiError(f"RBAC must grant the verb '{verb}' on '{resource}': {message}", status)
    return ApiError(f"Kubernetes refused to {verb} {resource} ({status.code}): {message}", status)


class KubernetesApi:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._session: aiohttp.ClientSession | None = None
        self._closed = False

    async def list_nodes(self, page: str) -> NodeList:
        query = {"limit": str(PAGE_SIZE), "continue": page}
        return decode(await self.call("list", "nodes", _NODES, query, timeout=LIST_TIMEOUT), NodeList)

    def watch_nodes(self, after: int) -> AsyncGenerator[WatchEvent]:
        return self._watch("nodes", _NODES, after, {})

    def watch_pods(self, after: int) -> AsyncGenerator[WatchEvent]:
        """A pod that finishes comes as deleted."""
        return self._watch("pods", _PODS, after, {"fieldSelector": _UNFINISHED})

    async def _watch(self, resource: str, path: str, after: int, only: Mapping[str, str]) -> AsyncGenerator[WatchEvent]:
        query = {
            **only,
            "watch": "true",
            "resourceVersion": str(after),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        with self._transport_errors():
            async with await self._open("watch", resource, path, query, None, WATCH_TIMEOUT) as response:
                # aiohttp's own line reader has a limit that a large node exceeds.
                partial = b""
                async for chunk in response.content.iter_any():
                    *lines, partial = (partial + chunk).split(b"\n")
                    for line in filter(None, lines):
                        yield decode(line, WatchEvent)

    async def get_node(self, name: str) -> NodeObject:
        return decode(await self.call("get", "nodes", _path(name), {}), NodeObject)

    async def patch_node(self, name: str, patch: Body) -> NodeObject:
        body = ("application/merge-patch+json", patch)
        return decode(await self.call("patch", "nodes", _path(name), _WRITER, body), NodeObject)

    async def patch_status(self, name: str, patch: Body) -> NodeObject:
        body = ("application/strategic-merge-patch+json", patch)
        return decode(await self.call("patch", "nodes/status", f"{_path(name)}/status", _WRITER, body), NodeObject)

    async def create_event(self, event: Body) -> None:
        path = f"/api/v1/namespaces/{EVENT_NAMESPACE}/events"
        await self.call("create", "events", path, _WRITER, ("application/json", event))

    async def list_pods(self, node: str) -> list[Pod]:
        """Those that have not finished. One node's pods are few, and paging would only slow the server's search."""
        query = {"fieldSelector": f"spec.nodeName={node},{_UNFINISHED}"}
        return decode(await self.call("list", "pods", _PODS, query), PodList).items or []

    async def pod_pages(self, namespace: str | None = None) -> AsyncGenerator[PodList]:
        """Those that have not finished, in one namespace or in all."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods" if namespace else _PODS
        query = {"fieldSelector": _UNFINISHED, "limit": str(PAGE_SIZE)}
        while True:
            page = decode(await self.call("list", "pods", path, query, timeout=LIST_TIMEOUT), PodList)
            yield page
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    async def evict(self, pod: Pod) -> None:
        namespace, name = pod.metadata.namespace, pod.metadata.name
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}/eviction"
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},
        }
        await self.call("create", "pods/eviction", path, {}, ("application/json", eviction))

    async def close(self) -> None:
        self._closed = True
        if self._session:
            await self._session.close()

    async def call(
        self,
        verb: str,
        resource: str,
        path: str,
        query: Mapping[str, str],
        body: tuple[str, Body] | None = None,
        timeout: aiohttp.ClientTimeout = CALL_TIMEOUT,
    ) -> bytes:
        with self._transport_errors():
            async with await self._open(verb, resource, path, query, body, timeout) as response:
                return await response.read()

    async def _open(
        self,
        verb: str,
        resource: str,
        path: str,
        query: Mapping[str, str],
        body: tuple[str, Body] | None,
        timeout: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        async def send(access: ApiAccess) -> aiohttp.ClientResponse:
            headers = {"Authorization": access.authorization} if access.authorization else {}
            if body:
                headers["Content-Type"] = body[0]
            response = await self._connections().request(
                {"patch": "PATCH", "create": "POST", "delete": "DELETE"}.get(verb, "GET"),
                access.url + path,
                params=query,
                data=msgspec.json.encode(body[1]) if body else None,
                headers=headers,
                ssl=access.tls,
                server_hostname=access.server_name,
                proxy=access.proxy,
                timeout=timeout,
                allow_redirects=False,
            )
            if response.status < HTTPStatus.MULTIPLE_CHOICES:
                return response
            async with response:
                failure = _failure(response.status, await response.read(), verb, resource)
                if re.fullmatch(r"[0-9]{1,9}", pause := response.headers.get("Retry-After", "")):
                    failure.retry_after = int(pause)
                raise failure

        access = self._credentials.current()
        try:
            return await send(access)
        except (ApiError, aiohttp.ClientSSLError) as error:
            refused = not isinstance(error, ApiError) or error.code == HTTPStatus.UNAUTHORIZED
            if not refused or not await self._credentials.replace(access):
                raise
        return await send(self._credentials.current())

    def _connections(self) -> aiohttp.ClientSession:
        if self._closed:
            raise ApiError("the connection to Kubernetes has been closed")
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(keepalive_timeout=KEEP_ALIVE),
                headers={"User-Agent": MANAGER, "Accept": "application/json"},
                cookie_jar=aiohttp.DummyCookieJar(),
                trace_configs=fencing.for_http(),
            )
        return self._session

    @contextlib.contextmanager
    def _transport_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            server = f"the Kubernetes API server at {self._credentials.current().url}"
            if isinstance(error, TimeoutError):
                raise ApiError(f"{server} did not answer in time") from None
            if isinstance(error, aiohttp.ClientHttpProxyError):  # Its text holds the proxy's URL, with any password.
                raise ApiError(f"the proxy refused to connect to {server} ({error.status})") from None
            if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
                raise ApiError(f"lost the connection to {server}") from None
            cause = re.sub(r" ssl:(<[^>]*>|\w+)", "", str(error))
            raise ApiError(f"cannot reach {server}: {one_line(cause, 300)}") from None


def _path(name: str) -> str:
    return f"{_NODES}/{quote(name, safe='')}"


def _failure(code: int, data: bytes, verb: str, resource: str) -> ApiError:
    try:
        return status_error(decode(data, ApiStatus), verb, resource)
    except ApiError:
        text = one_line(data[:1000].decode(errors="replace"), 200)
        if code == HTTPStatus.UNAUTHORIZED:
            return status_error(ApiStatus(code), verb, resource)
        return ApiError(f"the request to {verb} {resource} got HTTP {code}: {text}")
