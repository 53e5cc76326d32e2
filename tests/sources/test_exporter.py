import asyncio
import base64
import datetime
import ipaddress
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import ValidationError

from healthguard.adapters.sources import exporter as module
from healthguard.adapters.sources.exporter import ExporterSettings, expand_target
from healthguard.model.errors import UserError
from tests.clusters.processes import free_port
from tests.sources.polling import Recorder, running
from tests.standins.exporter import Exporter, render


def settings(*targets, **keys):
    return ExporterSettings.model_validate({"type": "exporter", "targets": list(targets), **keys})


@pytest.fixture
def exporter():
    with Exporter("a", "b") as served:
        yield served


@pytest.mark.parametrize(
    ("target", "urls"),
    [
        ("http://gpu[08-09],x:9400/m", ["http://gpu08:9400/m", "http://gpu09:9400/m", "http://x:9400/m"]),
        ("https://u:p@n[1-2].site", ["https://n1.site/metrics", "https://n2.site/metrics"]),
        ("http://10.0.0.[1-2]:1/m?k=v", ["http://10.0.0.1:1/m?k=v", "http://10.0.0.2:1/m?k=v"]),
        ("http://[::1]:[9400-9401]/m", ["http://[::1]:9400/m", "http://[::1]:9401/m"]),
    ],
)
def test_targets_expand(target, urls):
    assert [str(address.url) for address in expand_target(target)] == urls


@pytest.mark.parametrize(
    "keys",
    [
        {"targets": []},
        {"targets": ["gpu1:9400"]},
        {"targets": ["ftp://u:hunter2@gpu1"]},
        {"targets": ["http://u:hunter2@gpu[1-:9400"]},
        {"targets": ["http://u:hunter2@gpu1:99999"]},
        {"targets": ["http://gpu[1-9999]:[1-9999]"]},
        {"timeout": 0},
        {"interval": 5},
        {"headers": {"X-Key": "hunter2\n"}},
        {"headers": {"X-Key: hunter2": "x"}},
    ],
)
def test_bad_settings_are_refused_without_their_secrets(keys):
    with pytest.raises(ValidationError) as raised:
        ExporterSettings.model_validate({"type": "exporter", "targets": ["http://gpu1"], **keys})
    assert "hunter2" not in str(raised.value)


async def test_scrapes_follow_the_exporter(exporter):
    exporter["a"].set(FAN_SPEED=30)
    async with running(settings(*exporter.urls), extra={"DCGM_FI_DEV_FAN_SPEED": "fan"}) as sink:
        first = await sink.next("a")
        assert (first.source, first.gpus[0].signals["fan"], first.gpus[1].last_xid) == ("exporter", 30, 0)
        exporter["b"].gpus[1].xid = 79
        report = await sink.next("b", lambda report: report.gpus[1].last_xid == 79)
        assert report.gpus[1].uuid == exporter["b"].gpus[1].uuid
        assert sink.causes == dict.fromkeys(exporter.urls)


async def test_the_first_round_does_not_wait_for_the_interval(exporter):
    async with running(settings(*exporter.urls, interval="1d")) as sink:
        await sink.polls(2)
        assert sorted(report.node for report in sink.reports) == ["a", "b"]


@pytest.mark.parametrize(("label", "node_from"), [(None, "label"), ("3f9c2ab1", "target")])
async def test_the_urls_host_can_name_the_node(exporter, label, node_from):
    exporter["a"].host_label = label
    async with running(settings(exporter.url("a"), node_from=node_from)) as sink:
        await sink.polls(1)
        assert sink.reports[0].node == "127.0.0.1"


async def test_hung_targets_do_not_starve_a_healthy_one(monkeypatch):
    monkeypatch.setattr(module, "FAST_TIMEOUT", 0.5)
    hung = [f"hung{number}" for number in range(6)]
    with Exporter(*hung, "well") as exporter:
        for name in hung:
            exporter[name].hang = True
        async with running(settings(*exporter.urls, concurrency=2, timeout="1d")) as sink:
            await sink.until(lambda: len(sink.of("well")) >= 5)
            assert {report.node for report in sink.reports} == {"well"}
            assert sum(len(exporter[name].requests) for name in hung) <= len(hung) + 2
            for name in hung:
                exporter[name].hang = False
            await sink.until(lambda: all(map(sink.of, hung)))


@pytest.mark.parametrize(
    ("fault", "value", "cause"),
    [
        ("hang", True, "no whole reply within 500ms"),
        ("fail", 500, "HTTP 500"),
        ("fail", 302, "redirects are not followed"),
        ("body", b"<html>", "no GPU series"),
        ("body", b'\xff\nDCGM_FI_DEV_GPU_TEMP{gpu="0"} hot\n', "line 2: DCGM_FI_DEV_GPU_TEMP: 'hot' is not a number"),
        pytest.param("body", b"#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
async def test_a_broken_target_gives_a_cause_and_no_report(exporter, monkeypatch, fault, value, cause):
    monkeypatch.setattr(module, "MAX_BYTES", 1 << 20)
    setattr(exporter["a"], fault, value)
    async with running(settings(exporter.url("a"), timeout="500ms")) as sink:
        await sink.failure(cause)
        assert sink.reports == []
        setattr(exporter["a"], fault, None)
        await sink.next("a")
        assert sink.causes == {exporter.url("a"): None}


@pytest.mark.parametrize("header", [b"", b"Content-Length: 99999\r\n"])
async def test_a_reply_that_is_cut_off_gives_no_value(exporter, header):
    exporter["a"].gpus[1].xid = 119

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n" + header + b"\r\n" + render([exporter["a"]]).encode()[:-2])
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with running(settings(url)) as sink:
            await sink.failure("broke" if header else "middle of a line")
            assert sink.reports == []


async def test_an_error_in_the_sink_does_not_end_the_polling(exporter):
    class Choosy(Recorder):
        def report(self, report):
            super().report(report)
            assert len(self.reports) > 1

    async with running(settings(exporter.url("a")), sink=Choosy()) as sink:
        await sink.polls(2)
        assert [cause for _, cause in sink.outcomes[:2]] == ["internal error (AssertionError); see the log", None]


async def test_credentials_are_sent_and_never_shown(exporter):
    url = exporter.url("a").replace("//", "//ada:hunter2@") + "?key=hunter3"
    closed = f"http://ada:hunter2@127.0.0.1:{free_port()}/metrics"
    exporter["a"].fail = 401
    given = settings(url, closed, headers={"X-Key": "hunter4"})
    async with running(given) as sink:
        await sink.until(lambda: len(sink.causes) == 2)
    assert sorted(sink.causes.values()) == [
        "HTTP 401; check `token_file` and `headers`",
        "cannot connect: Connection refused",
    ]
    assert "hunter" not in repr(sink.outcomes) + repr(given)
    sent = exporter["a"].requests[0]
    assert (sent["Authorization"], sent["X-Key"]) == ("Basic " + base64.b64encode(b"ada:hunter2").decode(), "hunter4")


async def test_the_token_file_is_read_for_each_request(exporter, tmp_path):
    keys = {"type": "exporter", "targets": [exporter.url("a")], "token_file": "token"}
    async with running(ExporterSettings.model_validate(keys, context={"folder": tmp_path})) as sink:
        await sink.failure("cannot read the token_file")
        for token in ("first", "second"):
            (tmp_path / "token").write_text(token + "\n")
            await sink.polls(2)
            assert exporter["a"].requests[-1]["Authorization"] == f"Bearer {token}"


def self_signed(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=exporter")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


async def test_tls_is_verified(tmp_path):
    with Exporter("a", tls=self_signed(tmp_path / "ca.pem")) as exporter:
        async with running(settings(exporter.url())) as sink:
            await sink.failure("certificate is not trusted")
            assert sink.reports == []
        async with running(settings(exporter.url(), ca_file=tmp_path / "ca.pem")) as sink:
            assert (await sink.next("a")).gpus
        with pytest.raises(UserError, match=r"ca_file .*missing\.pem: No such file"):
            settings(exporter.url(), ca_file=tmp_path / "missing.pem").build(10, 300, {})
