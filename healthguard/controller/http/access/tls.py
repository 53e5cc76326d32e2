"""The server's certificate, which can be replaced while it listens."""

import asyncio
import ssl
from contextlib import suppress

from healthguard.config.files import read_bytes
from healthguard.config.sections import TlsSection
from healthguard.model.errors import UserError

READ_BUFFER = 17 * 1024
"""Room for one TLS record. asyncio would set aside 256 KiB for each connection, and every agent keeps one open."""
_NOT_YET_VALID, _EXPIRED = 9, 10
"""OpenSSL's verify codes."""


class Certificate:
    """A certificate and its key, both checked. Raises UserError."""

    def __init__(self, files: TlsSection) -> None:
        cert, key = files.cert_file, files.key_file
        if b"CERTIFICATE-----" not in read_bytes(cert):
            raise UserError(f"{cert}: it holds no PEM certificate")
        if b"PRIVATE KEY-----" not in (private := read_bytes(key)):
            raise UserError(f"{key}: it holds no PEM private key")
        if b"ENCRYPTED" in private:
            raise UserError(f"{key}: the key has a passphrase; remove it with `openssl pkey`")
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.minimum_version = ssl.TLSVersion.TLSv1_2
        self.expires: float | None = None
        self.out_of_date: str | None = None
        """Set if the certificate has expired, or is not valid yet."""
        try:
            self.context.load_cert_chain(cert, key, password="")
            self._try_out(files)
        except OSError as error:
            if getattr(error, "reason", None) in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise UserError(f"{key} is not the key of the certificate in {cert}") from None
            raise UserError(f"cannot use the certificate {cert} with the key {key}: {error}") from None

    def _try_out(self, files: TlsSection) -> None:
        """The standard library reads a certificate's dates only in a handshake, so this does one in memory."""
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname = False
        trusting.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        trusting.load_verify_locations(files.cert_file)
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client, server = trusting.wrap_bio(back, there), self.context.wrap_bio(there, back, server_side=True)
        try:
            for side in (client, server) * 3:
                with suppress(ssl.SSLWantReadError):
                    side.do_handshake()
        except ssl.SSLCertVerificationError as error:
            if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
                self.out_of_date = f"{files.cert_file}: {error.verify_message}"
        else:
            self.expires = ssl.cert_time_to_seconds(str((client.getpeercert() or {})["notAfter"]))


def _shrink_buffers() -> None:
    """asyncio has no public setting for this. On a Python that lacks the private one, connections take more memory."""
    protocol = getattr(getattr(asyncio, "sslproto", None), "SSLProtocol", None)
    if protocol and isinstance(getattr(protocol, "max_size", None), int):
        protocol.max_size = READ_BUFFER


class ServerTls:
    def __init__(self, files: TlsSection) -> None:
        _shrink_buffers()
        self._files = files
        self.certificate = Certificate(files)
        self.context = self.certificate.context
        """The context to listen with. It hands each new connection to the latest certificate."""
        self.context.sni_callback = self._choose

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, context: object) -> None:
        connection.context = self.certificate.context

    def renew(self) -> None:
        """Loads the files again. If they are bad, it raises UserError and keeps the old certificate."""
        certificate = Certificate(self._files)
        if certificate.out_of_date:
            raise UserError(certificate.out_of_date)
        self.certificate = certificate
