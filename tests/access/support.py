"""A controller whose keys come from files, and certificates for it."""

import asyncio
import datetime
import ipaddress
import json

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs

from healthguard.cli.main import invoke
from healthguard.config.settings import load_config
from healthguard.controller.http.access.credentials import ServerCredentials
from healthguard.controller.http.access.tokens import Tokens

SECRET = "the first secret"
TOKENS = Tokens(SECRET.encode())
FILES = {"secret_file": "secret", "old_secret_file": "old", "revoked_file": "revoked"}


def open_keys(folder, **config):
    """From `healthguard.yaml`, which it writes."""
    if not (folder / "secret").exists():
        (folder / "secret").write_text(SECRET)
    (folder / "healthguard.yaml").write_text(json.dumps(config or FILES))
    return ServerCredentials.open(load_config(folder / "healthguard.yaml"))


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


async def looks(rig, token):
    return await rig.status_of("/v1/session", headers=bearer(token))


async def reports(rig, token, node, **more):
    return await rig.post({"node": node, **more}, headers=bearer(token))


async def metric(rig, name, **labels):
    samples = [one for family in text_string_to_metric_families(await rig.get("/metrics")) for one in family.samples]
    (value,) = [s.value for s in samples if s.name == f"healthguard_{name}" and labels.items() <= s.labels.items()]
    return value


async def command(capsys, *arguments):
    """The exit code, the output and the complaints."""
    capsys.readouterr()
    with capture_logs():  # The controller in this process logs to the same stream.
        code = await asyncio.to_thread(invoke, [str(word) for word in arguments])
    return code, *capsys.readouterr()


class Authority:
    def __init__(self, file):
        self.file, self._key = file, ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, file.name)])
        file.write_bytes(self._sign(self._name, self._key, x509.BasicConstraints(True, None), 30))

    def _sign(self, name, key, extension, days):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(self._name, name, key.public_key(), serial, now - 9 * day, now + days * day)
        signed = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    def issue(self, folder, host="127.0.0.1", days=30):
        """Writes `tls.crt` and `tls.key`."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "controller")])
        listed = x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
        (folder / "tls.crt").write_bytes(self._sign(name, key, x509.SubjectAlternativeName([listed]), days))
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / "tls.key").write_bytes(key.private_bytes(*form))
