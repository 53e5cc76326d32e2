"""A TCP proxy on loopback between the controller and one server, which can go down or be slow, and counts requests."""

import asyncio
import re
import threading
from contextlib import suppress

from tests.clusters.processes import free_port

_WATCH = re.compile(rb"GET /api/v1/nodes\?\S*watch")


class Proxy:
    """With `tls` it takes plain HTTP and speaks TLS to the server, so it sees each request of a connection."""

    def __init__(self, target, tls=None):
        self.port = free_port()
        self.requests = 0
        """Connections, and each further turn of a client on one."""
        self.on_traffic = lambda: None
        """Called before anything is passed on, in either direction."""
        self.stale_watches = 0
        """So many watches of the nodes are to ask for a version that the server has long forgotten."""
        self._target, self._tls, self._down, self._delay = target, tls, False, 0.0
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", self.port))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def down(self):
        """Drops every connection, and each new one at once."""
        self._down = True
        self.cut()

    def slow(self, seconds):
        """Requests and answers each take this much longer."""
        self._delay = seconds

    def back(self):
        self._down, self._delay = False, 0.0

    def cut(self):
        self._run(self._cut())

    def close(self):
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _close(self):
        self._server.close()
        self._down = True
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await self._cut()
            await asyncio.wait(tasks, timeout=0.1)

    async def _serve(self, from_client, to_client):
        self.requests += 1
        writers, answered = {to_client}, False

        async def pump(reader, writer):
            nonlocal answered
            with suppress(OSError):
                while data := await reader.read(2**20):
                    if reader is from_client:
                        self.requests += answered
                        data = self._age(data)
                    answered = reader is not from_client
                    self.on_traffic()
                    await asyncio.sleep(self._delay)
                    writer.write(data)
                    await writer.drain()
            writer.close()

        with suppress(OSError):
            if not self._down:
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target, ssl=self._tls)
                writers.add(to_server)
                self._writers |= writers
                if not self._down:
                    await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))
        self._writers -= writers
        for writer in writers:
            writer.close()

    def _age(self, data):
        if not (self.stale_watches and _WATCH.match(data)):
            return data
        self.stale_watches -= 1
        return re.sub(rb"resourceVersion=\d+", b"resourceVersion=1", data, count=1)
