"""Answers the two queries of a replay from a generated history, for fleets too large to back-fill in good time.

It reads no PromQL beyond the metrics' names and the window, and needs steps as long as the history's scrape interval.
"""

import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl

from tests.standins.exporter_history import START


def answer(history, form):
    """The body of the reply."""
    names, window = re.search(r'__name__=~"([^"]*)".*\[(\d+)ms\]', form["query"]).groups()
    since, until = (round(float(form.get(key) or form["time"])) - START for key in ("start", "end"))
    assert float(form.get("step", history.every)) == history.every
    result, shared, template = [], None, ""
    for labels, times, values in history.series(since - int(window) // 1000, until, names.split("|")):
        if times is not shared:
            stamps = times + -times % history.every if "step" in form else times
            shared, template = times, ",".join(f'[{time},"%s"]' for time in stamps.tolist())
        whole = values.astype(int)
        samples = template % tuple((whole if (whole == values).all() else values).tolist())
        result.append(f'{{"metric":{json.dumps(labels)},"values":[{samples}]}}')
    return f'{{"status":"success","data":{{"resultType":"matrix","result":[{",".join(result)}]}}}}'.encode()


def server_of(history):
    """On loopback, and not yet serving."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = answer(history, dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return HTTPServer(("127.0.0.1", 0), Handler)
