import tracemalloc

from aiohttp import web
from aiohttp.test_utils import TestServer

from healthguard.adapters.http import HttpClient


async def test_a_large_reply_is_held_in_memory_only_once():
    piece, pieces = bytes(1 << 16), 512

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(pieces):
            await response.write(piece)
        return response

    application = web.Application()
    application.router.add_get("/", answer)
    async with TestServer(application) as server:
        tracemalloc.start()
        try:
            reply = await HttpClient(60, max_bytes=1 << 30).request("GET", server.make_url("/"))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert len(reply.body) == pieces * len(piece)
    assert peak < 1.5 * len(reply.body)
