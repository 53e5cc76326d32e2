"""Finds the API server's address and our credentials, by way of the official Kubernetes client.

That client reads files and runs exec plugins, so after the first load it is only called in a thread. It has no
timeout for a plugin. While a plugin hangs, requests continue with the last credentials.
"""

import asyncio
import concurrent.futures
import os
import ssl
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import structlog
from kubernetes import config
from kubernetes.client.configuration import Configuration
from kubernetes.client.rest import should_bypass_proxies

from healthguard.model.errors import UserError
from healthguard.model.text import one_line

RENEW_EVERY = 30.0
"""How often to ask the client for the token. It renews one that expires within five minutes."""
RELOAD_AT_MOST_EVERY = 2.0
RELOAD_WAIT = 10.0

log = structlog.get_logger()


@dataclass(frozen=True, repr=False)
class ApiAccess:
    url: str
    authorization: str | None
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None


class Credentials:
    def __init__(self, kubeconfig: Path | None, context: str | None) -> None:
        """Blocks while it loads them. Raises UserError."""
        self._kubeconfig = _choose(kubeconfig, context)
        self._context = context
        self._configuration, self._access = self._load()
        self._renewed = time.monotonic()
        self._reloaded = float("-inf")
        self._updating: concurrent.futures.Future[None] | None = None

    def current(self) -> ApiAccess:
        """Never waits. If a renewal is due, it starts in the background, and later requests get its result."""
        if time.monotonic() - self._renewed >= RENEW_EVERY:
            self._update(reload=False)
        return self._access

    async def replace(self, refused: ApiAccess) -> bool:
        """Loads everything again, as files may have been rotated. Returns whether a second try is worth it."""
        if self._access is refused and time.monotonic() - self._reloaded >= RELOAD_AT_MOST_EVERY:
            self._update(reload=True)
        if self._access is refused and self._updating and not self._updating.done():
            await asyncio.wait([asyncio.wrap_future(self._updating)], timeout=RELOAD_WAIT)
        return self._access is not refused

    def _update(self, reload: bool) -> None:
        if self._updating and not self._updating.done():
            return
        self._renewed = time.monotonic()
        if reload:
            self._reloaded = self._renewed
        self._updating = concurrent.futures.Future()
        # A daemon thread, because the loop's own pool would make the process wait for a hung plugin at exit.
        threading.Thread(target=self._run_update, args=(reload, self._updating), daemon=True).start()

    def _run_update(self, reload: bool, done: concurrent.futures.Future[None]) -> None:
        try:
            if reload:
                self._configuration, self._access = self._load()
            elif (authorization := _authorization(self._configuration)) != self._access.authorization:
                self._access = replace(self._access, authorization=authorization)
        except Exception as error:
            log.warning("cannot renew the Kubernetes credentials", cause=_describe(error))
        finally:
            done.set_result(None)

    def _load(self) -> tuple[Any, ApiAccess]:
        configuration = Configuration()
        try:
            if self._kubeconfig is None:
                config.load_incluster_config(configuration)
            else:
                config.load_kube_config(self._kubeconfig, self._context, configuration, persist_config=False)
            return configuration, _access(configuration)
        except Exception as error:  # A malformed file makes the client raise nearly anything.
            source = f"the kubeconfig {self._kubeconfig}" if self._kubeconfig else "this pod's service account"
            raise UserError(f"cannot use {source}: {_describe(error)}") from None


def _choose(kubeconfig: Path | None, context: str | None) -> str | None:
    """The kubeconfig to read, or None for the pod's service account."""
    if kubeconfig is not None:
        if not os.path.isfile(kubeconfig):
            raise UserError(f"cannot use the kubeconfig {kubeconfig}: there is no such file")
        return str(kubeconfig)
    if context is None and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return None
    if paths := os.environ.get("KUBECONFIG"):
        return paths
    why = "healthguard is not running in a pod" if context is None else f"the context '{context}' needs a kubeconfig"
    raise UserError(f"no Kubernetes credentials: {why}; set `kubeconfig` on the scheduler, or KUBECONFIG")


def _access(configuration: Any) -> ApiAccess:
    url, authorization = configuration.host, _authorization(configuration)
    if url == Configuration().host or not url.startswith(("https://", "http://")):
        raise ValueError("its cluster needs a `server` that starts with https://")
    if url.startswith("https://") and not authorization and not configuration.cert_file:
        raise ValueError("its user has no token and no client certificate, or its exec plugin failed")
    proxy = None if should_bypass_proxies(url, no_proxy=configuration.no_proxy or "") else configuration.proxy
    if proxy and not proxy.startswith(("https://", "http://")):
        raise ValueError("only http:// and https:// proxies are supported")
    return ApiAccess(url, authorization, _tls(configuration), configuration.tls_server_name or None, proxy or None)


def _authorization(configuration: Any) -> str | None:
    """Asking makes the client renew a token that is due."""
    value = configuration.auth_settings().get("BearerToken", {}).get("value")
    return one_line(value, limit=len(value)) if value else None


def _tls(configuration: Any) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    # Many cluster authorities lack extensions that strict checking, the default from Python 3.13, demands.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not configuration.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    if configuration.cert_file:
        tls.load_cert_chain(configuration.cert_file, configuration.key_file, password="")
    return tls


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return f"a certificate or key in it cannot be read ({error})"
    if mark := getattr(error, "problem_mark", None):  # The full text quotes the line, which may hold a secret.
        return f"line {mark.line + 1} is not valid YAML"
    if isinstance(error, AttributeError | KeyError | TypeError):
        return "it does not have the form of a kubeconfig"
    return one_line(str(error))
