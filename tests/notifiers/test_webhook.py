import base64
import ipaddress
import os
import socket
import ssl
from datetime import UTC, datetime, timedelta
from email.utils import formatdate

import msgspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from healthguard.adapters.http import proxy_for
from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.http import retry_after
from healthguard.adapters.notifiers.webhook import WebhookSettings
from healthguard.model.messages import Message
from tests.standins.webhook import Webhook
from tests.store.samples import message


@pytest.fixture
def desk():
    with Webhook() as running:
        yield running


def hook(**settings):
    return WebhookSettings(type="webhook", **settings).build()


async def failure(notifier, kind=Retry):
    with pytest.raises(kind) as caught:
        await notifier.send(message())
    assert "hunter2" not in str(caught.value)
    assert "127.0.0.1" not in str(caught.value)
    return caught.value


async def test_the_body_is_the_message(desk):
    await hook(url=desk.url, headers={"X-Team": "ops", "user-agent": "mine"}).send(message())
    assert msgspec.convert(desk.received, list[Message]) == [message()]
    assert desk.requests[0].headers["X-Team"] == "ops"
    assert desk.requests[0].headers.get_all("User-Agent") == ["mine"]


async def test_a_user_in_the_url_is_basic_authentication(desk):
    await hook(url=desk.url.replace("//", "//me:hunter2@")).send(message())
    assert desk.requests[0].headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}"


async def test_rotated_secrets_need_no_restart(desk, tmp_path):
    token, url = tmp_path / "token", tmp_path / "url"
    token.write_text("hunter2")
    url.write_text(f"{desk.url}/old\n")
    notifier = hook(url_file=url, token_file=token)
    desk.token = "new"
    assert str(await failure(notifier)) == "HTTP 401 Unauthorized"

    token.write_text("new\r\n", encoding="utf-16")
    url.write_text(f"{desk.url}/new\r\n", encoding="utf-8-sig")
    await notifier.send(message())
    assert [request.path for request in desk.requests] == ["/hook/old", "/hook/new"]


@pytest.mark.parametrize(
    ("status", "kind"),
    [(status, Refused) for status in (400, 413, 422)]
    + [(status, Retry) for status in (401, 403, 404, 405, 408, 409, 429, 500, 502, 503, 599)],
)
async def test_only_an_answer_that_blames_the_message_is_final(desk, status, kind):
    desk.fail(status, body=b"Cannot POST /hook/hunter2" * 1000)
    assert str(await failure(hook(url=f"{desk.url}/hunter2"), kind)).startswith(f"HTTP {status}")


async def test_any_2xx_is_a_delivery(desk):
    desk.fail(204)
    await hook(url=desk.url).send(message())
    assert len(desk.requests) == 1


@pytest.mark.parametrize("status", [301, 302, 307])
async def test_a_redirect_is_reported_and_not_followed(desk, status):
    desk.fail(status, times=1, headers={"Location": f"{desk.url}/hunter2"})
    assert "redirects are not followed" in str(await failure(hook(url=desk.url)))
    assert len(desk.requests) == 1


@pytest.mark.parametrize(("header", "after"), [(7, 7.0), (None, 1.0)])
async def test_a_429_says_how_long_to_wait(desk, header, after):
    desk.throttle(header)
    assert (await failure(hook(url=desk.url))).after == after


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("120", 120), (formatdate(1030, usegmt=True), 30), ("-5", 0), ("", None), ("soon", None), ("nan", None)],
)
def test_retry_after_is_seconds_or_a_date(header, seconds):
    assert retry_after(header, now=1000) == seconds


async def test_a_hung_service_times_out(desk):
    desk.hang()
    assert str(await failure(hook(url=f"{desk.url}/hunter2", timeout="200ms"))) == "no answer within 200ms"


async def test_a_closed_port_is_retried():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        error = await failure(hook(url=f"http://127.0.0.1:{unheard.getsockname()[1]}/hunter2"))
    assert str(error) == "cannot connect: Connection refused"


def self_signed(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "desk")])
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.pem", folder / "key.pem")
    return context


async def test_a_private_certificate_needs_its_ca_file(tmp_path):
    with Webhook(tls=self_signed(tmp_path)) as desk:
        assert "certificate is not trusted" in str(await failure(hook(url=desk.url)))
        await hook(url=desk.url, ca_file=tmp_path / "ca.pem").send(message())
        assert len(desk.received) == 1


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("https://desk.example/hook", "http://proxy.example:3128"),
        ("http://desk.example/hook", None),
        ("https://desk.inside.example/hook", None),
        ("https://127.0.0.1/hook", None),
        ("https://localhost/hook", None),
    ],
)
def test_the_environments_proxy_is_chosen_except_for_loopback(monkeypatch, url, proxy):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", ".inside.example")
    assert proxy_for(url) == proxy
