"""The limits on requests, against a controller in this process. test_under_a_memory_cap.py runs it."""

import asyncio
import gzip
import zlib

import pytest

from healthguard.adapters.formats.reports import MAX_VALUES
from healthguard.controller.http import body_reader, report_limits
from healthguard.controller.http.body_reader import LARGE, LARGE_AT_ONCE_EACH, MAX_BODY
from healthguard.core.inputs import NodeChanged
from healthguard.core.rules.ingest.identity import MAX_GPUS
from healthguard.core.rules.ingest.reports import MAX_PORTS
from healthguard.model.report import Report
from tests.controller.rig import NAMES, running, until
from tests.end_to_end.running import xid
from tests.limits.support import padded, post, xids

GZIP = {"Content-Encoding": "gzip"}
COUNTED = {
    "GPUs": (MAX_GPUS, lambda n: {"gpus": [{"index": i} for i in range(n)]}),
    "ports": (MAX_PORTS, lambda n: {"ports": [{"name": str(i)} for i in range(n)]}),
    "events": (report_limits.MAX_EVENTS, lambda n: {"events": xids(n)}),
    "jobs": (report_limits.MAX_JOBS, lambda n: {"gpus": [{"index": 0, "jobs": [{"id": str(i)} for i in range(n)]}]}),
    "signals": (report_limits.MAX_SIGNALS, lambda n: {"signals": {f"check.{i}": 0 for i in range(n)}}),
    "values": (MAX_VALUES, lambda n: {"later": [0] * (n - 1)}),
}


@pytest.fixture
async def rig(tmp_path):
    async with running(tmp_path) as rig:
        yield rig
        assert rig.controller.supervisor.caught == 0


async def begin(rig, text):
    reader, writer = await asyncio.open_connection(rig.client.host, rig.client.port)
    writer.write(text)
    return reader, writer


def head(length):
    return b"POST /v1/reports HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length


async def test_what_a_report_holds(rig):
    for what, (limit, make) in COUNTED.items():
        status, cause = await post(rig, {"node": "gpu1", **make(limit + 1)})
        assert status == 413 and f"at most {limit:,} {what}" in cause
        assert await post(rig, {"node": "gpu1", **make(limit)}) == (200, "")
        rig.clock.now += 10
    assert rig.controller.reports == len(COUNTED)


async def test_a_body_of_a_million_empty_events_is_never_built(rig):
    assert "values" in (await post(rig, b'{"node": "gpu1", "events": [' + b"{}," * 1_300_000 + b"{}]}"))[1]


@pytest.mark.parametrize(
    ("encoding", "pack"), [("identity", bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)]
)
async def test_body_size(rig, encoding, pack):
    headers = {"Content-Encoding": encoding}
    assert await post(rig, pack(padded("gpu1", MAX_BODY)), **headers) == (200, "")
    status, cause = await post(rig, pack(padded("gpu1", MAX_BODY + 1)), **headers)
    assert status == 413 and str(MAX_BODY) in cause


async def test_a_body_that_unpacks_to_more_than_the_memory_there_is(rig):
    packer = zlib.compressobj(wbits=31)
    first, more = (packer.compress(b" " * 2**20) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    assert (await post(rig, first + more * 3000, **GZIP))[0] == 413


async def test_a_damaged_or_unknown_encoding(rig):
    whole = gzip.compress(padded("gpu1", 100))
    assert [(await post(rig, body, **GZIP))[0] for body in (whole[:-9], whole + whole, b"")] == [400, 400, 400]
    assert (await post(rig, whole, **{"Content-Encoding": "br"}))[0] == 415


async def test_a_body_of_no_stated_length(rig):
    async def chunks():
        for _ in range(MAX_BODY // 2**16 + 1):
            yield b" " * 2**16

    async with rig.client.post("/v1/reports", data=chunks()) as reply:
        assert reply.status == 413


async def test_a_stated_length_is_refused_before_the_body_comes(rig):
    reader, writer = await begin(rig, head(10**12))
    assert b" 413 " in await reader.readline()
    writer.close()


async def test_slow_and_idle_connections_are_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(body_reader, "BODY_TIMEOUT", 0.1)
    monkeypatch.setattr(body_reader, "IDLE_TIMEOUT", 0.5)
    async with running(tmp_path) as rig:
        connections = [await begin(rig, text) for text in (head(99) + b"{", b"", b"POST /v1/rep")]
        assert b" 408 " in await connections[0][0].readline()
        assert [await reader.read() for reader, _ in connections[1:]] == [b"", b""]
        for _, writer in connections:
            writer.close()


async def test_large_bodies_that_hang_hold_up_only_their_senders_large_ones(rig):
    hanging = [await begin(rig, head(MAX_BODY) + b" " * (LARGE + 1)) for _ in range(LARGE_AT_ONCE_EACH + 1)]
    waits = [asyncio.create_task(reader.readline()) for reader, _ in hanging]
    assert b" 429 " in await next(asyncio.as_completed(waits))
    assert await post(rig, xid("gpu2")) == (200, "")
    assert await post(rig, padded("gpu2", 2 * LARGE), Authorization="another") == (200, "")
    assert sum(wait.done() for wait in waits) == 1
    for _, writer in hanging:
        writer.close()
    await asyncio.wait(waits)


async def test_a_full_fleet_takes_no_new_node_but_from_a_scheduler(rig):
    controller, nodes = rig.controller, rig.controller.core._engine.fleet.nodes
    controller.max_nodes = len(NAMES) + 1
    assert await post(rig, {"node": "last"}) == (200, "")
    status, cause = await post(rig, {"node": "extra"})
    assert status == 429 and "limits.max_nodes" in cause
    controller.report(Report("scraped"))
    assert set(nodes) == {*NAMES, "last"}
    assert await post(rig, xid("gpu1")) == await post(rig, {"node": "last"}) == (200, "")
    assert await until(rig.scheduler.out) == ["gpu1"]
    joined = type(view := rig.scheduler.views["gpu2"])(name="extra", gpus=view.gpus)
    controller.core.apply(NodeChanged("fake", joined), rig.clock())
    assert await post(rig, {"node": "extra"}) == (200, "")
