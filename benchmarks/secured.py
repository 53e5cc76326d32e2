"""The real controller with tokens on, and a real agent that reports to it."""

import contextlib
import http.client
import io
import json
import secrets
import ssl

from healthguard.controller.http.access.tokens import Role, Tokens
from tests.clusters.kubernetes import write_certificate
from tests.end_to_end.agent import Agent
from tests.end_to_end.running import Healthguard
from tests.standins.nvml import FakeNvml


class Secured(Healthguard):
    """Its own requests carry a viewer's token."""

    def __init__(self, folder, tls=False):
        super().__init__(folder)
        secret = self.folder / "secret"
        secret.write_text(secrets.token_hex(32))
        secret.chmod(0o600)
        self.config |= {"secret_file": str(secret), "interval": "10s"}
        self.tokens = Tokens.from_file(secret)
        self._viewer = self.tokens.issue(Role.VIEWER, "benchmark")
        self.certificate = self.folder / "tls.crt" if tls else None
        if tls:
            write_certificate(self.certificate, self.folder / "tls.key", "healthguard")
            self.config["tls"] = {"cert_file": "tls.crt", "key_file": "tls.key"}
            self.url = self.url.replace("http:", "https:")

    def request(self, method, path, body=None, token=None):
        if not self.certificate:
            return super().request(method, path, body, token or self._viewer)
        trust = ssl.create_default_context(cafile=self.certificate)
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", self.port, context=trust)) as connection:
            connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {self._viewer}"})
            response = connection.getresponse()
            return response.status, response.read()

    def total(self, metric):
        """The sum of a metric's series."""
        lines = self.request("GET", "/metrics")[1].decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{metric} ", f"{metric}{{")))


@contextlib.contextmanager
def reporting_agent(folder, guard, kmsg=True, node="gpu1"):
    """An agent with 8 GPUs, once the controller has its first reading."""
    nvml = FakeNvml(folder / "nvml", gpus=8)
    with Agent(folder / "agent", guard.url, node, nvml.env, kmsg) as agent:
        token = agent.folder / "token"
        token.write_text(guard.tokens.issue(Role.NODE, node))
        trust = {"ca_file": str(guard.certificate)} if guard.certificate else {}
        agent.start(interval="10s", token_file=str(token), **trust)
        agent.wait(lambda: len(guard.nodes().get(node, {}).get("gpus", ())) == 8, "the first reading")
        yield agent


@contextlib.contextmanager
def quietly():
    """Holds back the logs that the harness prints, unless something fails."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as logs:
            yield
    except BaseException:
        print(logs.getvalue()[-5000:])
        raise
