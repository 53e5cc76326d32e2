"""Just enough gRPC and protobuf for the kubelet: calls with an empty request, over a Unix socket, uncompressed.

grpcio would double the agent's memory and start threads of its own.
"""

import socket
import time
from collections import defaultdict
from urllib.parse import unquote

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ConnectionTerminated, DataReceived, ResponseReceived, StreamEnded, StreamReset, TrailersReceived
from h2.exceptions import H2Error

LARGEST_REPLY = 16 * 2**20
_PREFIX = 5
"""A byte for compression and four for the length come before each message."""
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


class CallError(Exception):
    pass


class UnimplementedError(CallError):
    pass


def call(path: str, method: str, deadline: float) -> bytes:
    """The reply's message. `deadline` is on the monotonic clock. Raises CallError."""
    try:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(_left(deadline))
            peer.connect(path)
            headers, body = _exchange(peer, method, deadline)
    except TimeoutError:
        raise CallError("it did not answer in time") from None
    except OSError as error:
        raise CallError(error.strerror or str(error)) from None
    except H2Error as error:
        raise CallError(f"it does not speak gRPC: {error}") from None
    if (status := headers.get(b"grpc-status", b"none")) != b"0":
        said = unquote(headers.get(b"grpc-message", b"").decode(errors="replace"))
        raise (UnimplementedError if status == b"12" else CallError)(
            f"status {status.decode(errors='replace')}: {said}"
        )
    if body[:1] != b"\0" or int.from_bytes(body[1:_PREFIX]) != len(body) - _PREFIX:
        raise CallError("its reply is not one whole, uncompressed message")
    return body[_PREFIX:]


def _exchange(peer: socket.socket, method: str, deadline: float) -> tuple[dict[bytes, bytes], bytes]:
    connection = H2Connection(H2Configuration(client_side=True))
    connection.initiate_connection()
    request = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    connection.send_headers(1, [*request.items(), ("content-type", "application/grpc"), ("te", "trailers")])
    connection.send_data(1, bytes(_PREFIX), end_stream=True)
    headers: dict[bytes, bytes] = {}
    body = bytearray()
    while len(body) <= LARGEST_REPLY:
        peer.settimeout(_left(deadline))
        peer.sendall(connection.data_to_send())
        if not (received := peer.recv(65536)):
            raise CallError("it closed the connection")
        for event in connection.receive_data(received):
            if isinstance(event, ResponseReceived | TrailersReceived):
                headers.update((name, value) for name, value in event.headers)
            elif isinstance(event, DataReceived):
                body += event.data
                connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, StreamEnded):
                return headers, bytes(body)
            elif isinstance(event, StreamReset | ConnectionTerminated):
                raise CallError("it broke off the call")
    raise CallError(f"its reply is over {LARGEST_REPLY // 2**20} MiB")


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def fields(message: bytes) -> defaultdict[int, list[bytes]]:
    """The strings and messages in a protobuf message, by field number. Numbers are skipped. Raises CallError."""
    found: defaultdict[int, list[bytes]] = defaultdict(list)
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if (form := tag & 7) == _VARINT:
            _, at = _varint(message, at)
        elif form == _BYTES:
            size, at = _varint(message, at)
            found[tag >> 3].append(message[at : at + size])
            at += size
        elif form in _FIXED_SIZES:
            at += _FIXED_SIZES[form]
        else:
            raise CallError("its reply is not protobuf")
    if at > len(message):
        raise CallError("its reply is cut short")
    return found


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise CallError("its reply is cut short")
