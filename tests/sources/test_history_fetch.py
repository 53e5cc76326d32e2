"""Fetching history from a server that fails, is slow, or asks who is calling."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from healthguard.adapters.sources.history import fetch, read_history
from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.model.errors import UserError
from healthguard.model.frames import Frame
from tests.standins.exporter_history import START, TEMPERATURE, XID, History
from tests.standins.history_server import answer

HISTORY = History(2, 2, 6000, (TEMPERATURE, XID))
TOKEN = "s3cret-token"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(fetch, "BACKOFF", 0)


async def steps_read(trouble, warnings=None, **settings):
    """`trouble` gets each request and its form, and may give a response in place of the answer."""

    async def handle(request):
        form = await request.post()
        response = await trouble(request, form)
        return web.Response(body=answer(HISTORY, form)) if response is None else response

    app = web.Application()
    app.router.add_post("/prefix/api/v1/{kind}", handle)
    async with TestServer(app) as server:
        source = PrometheusSettings(type="prometheus", url=str(server.make_url("/prefix")), **settings)
        warn = [].append if warnings is None else warnings.append
        moments = await asyncio.to_thread(list, read_history(source, {}, START + 60, START + 6000, 60, warn=warn))
    return [(one.time - START) / 60 for one in moments if isinstance(one, Frame)]


def error(status, text):
    return web.json_response({"status": "error", "error": text}, status=status)


@pytest.mark.parametrize("status", [429, 502, 503])
async def test_a_passing_failure_loses_and_repeats_nothing(status):
    asked = []

    async def trouble(request, form):
        asked.append(form)
        return web.Response(status=status) if len(asked) in (1, 4, 5, 6) else None

    assert await steps_read(trouble) == list(range(1, 101))


@pytest.mark.parametrize(
    ("status", "text"),
    [(503, "query timed out in expression evaluation"), (400, "the query time range exceeds the limit"), (504, "")],
)
async def test_a_refused_length_is_not_tried_again(status, text):
    refused = []

    async def trouble(request, form):
        if "step" in form and float(form["end"]) - float(form["start"]) > 20 * 60:
            refused.append(form)
            return error(status, text)
        return None

    assert await steps_read(trouble) == list(range(1, 101))
    assert len(refused) == 1


async def test_a_reply_that_is_too_large_is_asked_for_in_pieces(monkeypatch):
    monkeypatch.setattr(fetch, "MAX_BYTES", 3500)
    assert await steps_read(lambda *_: asyncio.sleep(0)) == list(range(1, 101))


async def test_the_token_and_headers_are_sent_and_never_shown(tmp_path):
    async def guard(request, form):
        known = request.headers["Authorization"] == f"Bearer {TOKEN}" and request.headers.get("X-Scope-OrgID") == "lab"
        return None if known else error(403, f"limit: no access for {TOKEN}")

    (tmp_path / "token").write_text(TOKEN + "\n")
    assert len(await steps_read(guard, token_file=tmp_path / "token", headers={"X-Scope-OrgID": "lab"})) == 100
    with pytest.raises(UserError, match=r"HTTP 403; check `token_file` and `headers`: limit: no access for \*\*\*$"):
        await steps_read(guard, token_file=tmp_path / "token")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("<html>", "not from a Prometheus query API"),
        ('{"status":"success","data":{"result":[{"metric":{},"values":[[1,"x"]]}]}}', "not in the query API's form"),
        ('{"status":"success","data":{"result":[7]}}', "not in the query API's form"),
    ],
)
async def test_a_reply_that_is_no_answer_is_an_error(body, cause):
    with pytest.raises(UserError, match=cause):
        await steps_read(lambda *_: asyncio.sleep(0, web.Response(text=body)))


async def test_the_servers_warnings_are_passed_on_once():
    async def partial(request, form):
        return web.Response(body=answer(HISTORY, form)[:-1] + b',"warnings":["a store did not answer"]}')

    warnings = []
    await steps_read(partial, warnings)
    assert warnings.count("Prometheus warns: a store did not answer") == 1
