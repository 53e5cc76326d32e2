"""The few calls that healthguard makes to the Kubernetes API server.

Every failure is an ApiError whose text is safe to show. A call is repeated in only one case: once with new
credentials, after the server refused the old ones.
"""

import contextlib
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec

from healthguard.adapters.http import HttpClient, HttpError, HttpReply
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
"""Seconds. It is below the idle timeouts of the API server and of common load balancers."""
MAX_CONNECTIONS = 100
MAX_REPLY = 1 << 30

_NODES = "/api/v1/nodes"
_PODS = "/api/v1/pods"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_METHODS = {"patch": "PATCH", "create": "POST", "delete": "DELETE"}
_WRITER = {"fieldManager": MANAGER}

T = TypeVar("T")
L = TypeVar("L", NodeList, PodList)


class ApiError(Exception):
    def __init__(self, error: str, status: ApiStatus | None = None) -> None:
        super().__init__(error)
        self.code = status.code if status else None
        """The HTTP status, but only if the API server itself refused. A proxy's 404 does not mean a node is gone."""
        self.of_object = bool(status and status.details.name)
        """Whether the error is about one object, rather than about the whole resource."""
        self.causes = status.details.causes if status else ()
        self.retry_after = 0


@contextlib.contextmanager
def suppress_status(code: HTTPStatus) -> Iterator[None]:
    """Like `contextlib.suppress`, for an ApiError with this status."""
    try:
        yield
    except ApiError as error:
        if error.code != code:
            raise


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
    """Owns the connections to one API server. Nothing else in healthguard sends a request to Kubernetes."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._http = HttpClient(
            max_bytes=MAX_REPLY,
            headers={"User-Agent": MANAGER, "Accept": "application/json"},
            keep_alive=KEEP_ALIVE,
            max_connections=MAX_CONNECTIONS,
        )
        self._closed = False

    def node_pages(self) -> AsyncGenerator[NodeList]:
        return self._pages("nodes", _NODES, {}, NodeList)

    def pod_pages(self, namespace: str | None = None) -> AsyncGenerator[PodList]:
        """The pods that have not finished, in one namespace or in all."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods" if namespace else _PODS
        return self._pages("pods", path, {"fieldSelector": UNFINISHED}, PodList)

    async def _pages(self, resource: str, path: str, only: Mapping[str, str], shape: type[L]) -> AsyncGenerator[L]:
        query = {**only, "limit": str(PAGE_SIZE)}
        while True:
            page = decode(await self.call("list", resource, path, query, timeout=LIST_TIMEOUT), shape)
            yield page
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    def watch_nodes(self, version: int) -> AsyncGenerator[WatchEvent]:
        return self._watch("nodes", _NODES, version, {})

    def watch_pods(self, version: int) -> AsyncGenerator[WatchEvent]:
        """A pod that finishes arrives as a DELETED event."""
        return self._watch("pods", _PODS, version, {"fieldSelector": UNFINISHED})

    async def _watch(
        self, resource: str, path: str, version: int, only: Mapping[str, str]
    ) -> AsyncGenerator[WatchEvent]:
        query = {
            **only,
            "watch": "true",
            "resourceVersion": str(version),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        try:
            async with contextlib.AsyncExitStack() as stack:

                async def open_watch(url: str, **options: Any) -> aiohttp.ClientResponse:
                    stream = self._http.stream("GET", url, params=query, timeout=WATCH_TIMEOUT, **options)
                    response = await stack.enter_async_context(stream)
                    if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                        raise _http_error(
                            HttpReply(response.status, response.headers, await response.read()), "watch", resource
                        )
                    return response

                response = await self._send(open_watch, path, {})
                # aiohttp's own line reader has a size limit, which a large node exceeds.
                partial = b""
                async for chunk in response.content.iter_any():
                    *lines, partial = (partial + chunk).split(b"\n")
                    for line in filter(None, lines):
                        yield decode(line, WatchEvent)
        except HttpError as error:
            raise self._unreachable(error) from None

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
        """The node's unfinished pods. They are few, and paging would only slow down the server's search."""
        query = {"fieldSelector": f"spec.nodeName={node},{UNFINISHED}"}
        return decode(await self.call("list", "pods", _PODS, query), PodList).items or []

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
        await self._http.close()

    async def call(
        self,
        verb: str,
        resource: str,
        path: str,
        query: Mapping[str, str],
        body: tuple[str, Body] | None = None,
        timeout: aiohttp.ClientTimeout = CALL_TIMEOUT,
    ) -> bytes:
        """`verb` and `resource` are spelt as in RBAC, so that an error can name the missing permission."""

        async def request(url: str, **options: Any) -> bytes:
            data = msgspec.json.encode(body[1]) if body else None
            method = _METHODS.get(verb, "GET")
            reply = await self._http.request(method, url, params=query, data=data, timeout=timeout, **options)
            if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
                raise _http_error(reply, verb, resource)
            return reply.body

        try:
            return await self._send(request, path, {"Content-Type": body[0]} if body else {})
        except HttpError as error:
            raise self._unreachable(error) from None

    async def _send(self, request: Callable[..., Awaitable[T]], path: str, headers: dict[str, str]) -> T:
        """Makes the request with the current credentials. If they are refused, it reloads them and tries once more."""

        def attempt(access: ApiAccess) -> Awaitable[T]:
            if self._closed:
                raise ApiError("the connection to Kubernetes has been closed")
            return request(
                access.url + path,
                headers={**headers, "Authorization": access.authorization} if access.authorization else headers,
                ssl=access.tls,
                server_hostname=access.server_name,
                proxy=access.proxy,
            )

        access = self._credentials.current()
        try:
            return await attempt(access)
        except (ApiError, HttpError) as error:
            if not _refuses_credentials(error) or not await self._credentials.replace(access):
                raise
        return await attempt(self._credentials.current())

    def _unreachable(self, error: HttpError) -> ApiError:
        server = f"the Kubernetes API server at {self._credentials.current().url}"
        texts = {
            "timeout": f"{server} did not answer in time",
            "proxy": f"the proxy refused to connect to {server} ({error.detail})",
            "lost": f"lost the connection to {server}",
        }
        return ApiError(texts.get(error.kind, f"cannot reach {server}: {error}"))


def _path(name: str) -> str:
    return f"{_NODES}/{quote(name, safe='')}"


def _refuses_credentials(error: ApiError | HttpError) -> bool:
    if isinstance(error, HttpError):
        return error.kind in ("certificate", "handshake")
    return error.code == HTTPStatus.UNAUTHORIZED


def _http_error(reply: HttpReply, verb: str, resource: str) -> ApiError:
    try:
        error = status_error(decode(reply.body, ApiStatus), verb, resource)
    except ApiError:
        if reply.status == HTTPStatus.UNAUTHORIZED:
            return status_error(ApiStatus(reply.status), verb, resource)
        text = one_line(reply.body[:1000].decode(errors="replace"), 200)
        error = ApiError(f"the request to {verb} {resource} got HTTP {reply.status}: {text}")
    if re.fullmatch(r"[0-9]{1,9}", seconds := reply.headers.get("Retry-After", "")):
        error.retry_after = int(seconds)
    return error
