"""The options of `policy replay`, its Markdown, and its page in a real browser."""

import json
import os
import pty
import re
import subprocess
import sys
from zoneinfo import ZoneInfo

import pytest
from markdown_it import MarkdownIt

from healthguard.adapters.sources.history import NO_XIDS
from healthguard.cli.replay_inputs import moment_of
from healthguard.model.errors import UserError
from healthguard.model.report import Gpu, Report
from healthguard.model.signals import Scope
from healthguard.vendors.metrics import XID_EVIDENCE
from tests.clusters.browser import chromium

START = 1_700_006_400
ODD = "<img/src=x>|`@all`\\|[a](b)</td>"
URL = "http://127.0.0.1:1"
TIGHTER = "rules: [{name: overheating, when: temperature > 80, for: 0s}]"


def recording(nodes=("gpu1", ODD), minutes=20):
    """Every node runs at 85 °C from the fifth minute, and the last has a fatal Xid at the end."""
    lines = [
        {"node": node, "time": START + 60 * n, "gpus": [{"index": 0, "signals": {"temperature": 85 if n > 4 else 60}}]}
        for n in range(minutes)
        for node in nodes
    ]
    lines.append({"node": nodes[-1], "time": START + 60 * minutes, "events": [{"code": 79, "index": 0}]})
    return "\n".join(map(json.dumps, lines))


@pytest.fixture
def change(write):
    write("r", recording())
    return "policy", "replay", "r", "--policy", "builtin", "--policy", write("p.yaml", TIGHTER), "--max-out", "2"


@pytest.fixture
def asked(monkeypatch):
    """What the command asks of the history's reader, which the end-to-end tests run against a real Prometheus."""
    calls = []

    def read(settings, wanted, start, end, step, progress, warn, *, extra, stale_after):
        calls.append({"settings": settings, "wanted": wanted, "span": (start, end, step), "stale_after": stale_after})
        warn("a store is down")
        yield Report("gpu1", time=start, gpus=[Gpu(index=0, last_xid=79)])
        yield Report("gpu1", time=end, gpus=[Gpu(index=0, last_xid=79)])

    monkeypatch.setattr("healthguard.adapters.sources.history.read_history", read)
    return calls


def test_the_text_has_scores_warnings_gaps_and_the_assumption(cli, change):
    out = cli(*change).out
    assert "1 fatal Xid: another rule had warned of 1, and had the node out for 1." in out
    assert "15m before  15m before  overheating" in out
    assert "correctable-ecc-rate, correctable-ecc-storm (lacks ecc_correctable)" in out
    assert "(--repair-after never)" in out
    assert "assumed 4h after" in cli(*change, "--repair-after", "4h").out


def test_against_is_markdown_in_which_a_name_stays_text(cli, change):
    result = cli(*change, "--against", "builtin")
    page = MarkdownIt("gfm-like", {"linkify": False}).render(result.out)
    assert "The change adds 2 findings, removes 0 and alters 0." in page
    assert "<td>changed: when, for</td>" in page
    assert "<td><code>&lt;img/src=x&gt;|`@all`\\ |[a](b)&lt;/td&gt;</code></td>" in page
    assert "<img" not in page
    assert "<a " not in page
    assert "--repair-after never" in page


def test_against_reads_standard_input_once_and_gives_json(cli, change):
    result = cli(*change[:2], *change[3:], "--against", "builtin", "--json", stdin=recording()).json
    assert [finding["rule"] for finding in result["against"]["added"]] == ["overheating"] * 2
    assert (result["against"]["totals"]["peak_nodes_out"], result["totals"]["peak_nodes_out"]) == (1, 2)
    assert "no difference" in cli(*change, "--against", "builtin", "--against", "p.yaml").out


def test_the_markdown_is_bounded(cli, change, write):
    write("r", recording([f"{'n' * 240}-{n}x" for n in range(300)], 6))
    out = cli(*change, "--against", "builtin").out
    assert len(out) < 60_001
    assert "... and 275 more" in out


def test_prometheus_needs_no_configuration(cli, write, asked):
    write("p.yaml", "rules: [{name: x, xid: [79], severity: page, action: cordon}]")
    write("old.yaml", "rules: [{name: hot, when: temperature > 80, severity: info}]")
    result = cli(
        *("policy", "replay", "--prometheus", URL, "--from", "2023-11-15", "--to", "2023-11-17T00:00Z", "--step", "5m"),
        *("--selector", 'cluster="a=b"', "--header", "X-Scope-OrgID: a:b", "--time-zone", "Europe/Berlin", "--json"),
        *("--policy", "p.yaml", "--against", "old.yaml"),
    ).json
    (call,) = asked
    assert (call["span"], call["stale_after"]) == ((START - 3600, START + 2 * 86400, 300), 900)
    assert call["settings"].selector == {"cluster": "a=b"}
    assert call["settings"].headers["X-Scope-OrgID"].get_secret_value() == "a:b"
    assert call["wanted"][Scope.GPU] == {"temperature", *XID_EVIDENCE}
    assert (result["assumptions"]["repair_after"], result["totals"]["gpu_hours_out"]) == (86400, 24)
    assert "a store is down" in result["assumptions"]["unknown"]


def test_a_history_without_xid_series_tests_no_rule_on_events(cli, monkeypatch):
    def read(settings, wanted, start, end, step, progress, warn, **_):
        yield Report("gpu1", time=start, gpus=[Gpu(index=0, signals={"temperature": 60})])
        warn(NO_XIDS)

    monkeypatch.setattr("healthguard.adapters.sources.history.read_history", read)
    rules = {one["rule"]: one for one in cli("policy", "replay", "--prometheus", URL, "--json").json["rules"]}
    assert (rules["fatal-xid"]["data"], rules["fatal-xid"]["missing_signals"]) == ("none", ["xid"])
    assert rules["overheating"]["data"] == "partial"


def test_a_servers_refusal_names_the_options(cli, monkeypatch):
    def read(*_, **__):
        raise UserError("HTTP 401; check `token_file` and `headers`, or `timeout`")

    monkeypatch.setattr("healthguard.adapters.sources.history.read_history", read)
    assert "check --token-file and --header, or `timeout`" in cli("policy", "replay", "--prometheus", URL).err


def test_a_configurations_credentials_go_only_to_its_own_server(cli, write, asked):
    source = f"{{type: prometheus, url: '{URL}', token_file: t, headers: {{K: v}}, selector: {{a: b}}, timeout: 2m}}"
    write("c.yaml", f"sources: [{source}]\nlimits: {{max_out: 7, per_group: [{{label: rack, max_out: 1}}]}}")
    command = "policy", "replay", "--config", "c.yaml", "--from", "1h", "--selector", "c=d", "--json"
    result = cli(*command).json
    assert cli(*command, "--prometheus", URL + "0").code == 0
    own, other = (call["settings"] for call in asked)
    assert (own.url, own.token_file.name, list(own.headers), own.timeout) == (URL, "t", ["K"], 120)
    assert (other.token_file, other.headers, other.selector) == (None, {}, {"a": "b", "c": "d"})
    assert result["limit"]["max_out"] == 7
    assert any("per_group" in line for line in result["assumptions"]["unknown"])


@pytest.mark.parametrize(
    ("text", "ago"),
    [("30d", 30 * 86400), ("now-1h", 3600), ("now", 0), (str(START - 5), 5), ("2023-11-15 08:00", 3600)],
)
def test_times(text, ago):
    assert moment_of("--from", text, START, ZoneInfo("Asia/Tokyo")) == START - ago


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["r", "--from", "1d"], "--from is for a Prometheus's history"),
        (["--from", "1d"], "give --prometheus URL"),
        (["--prometheus", "localhost:9090"], "--prometheus: a URL must start with http"),
        (["--prometheus", URL, "--from", "30"], "--from: '30' is not a time ago"),
        (["--prometheus", URL, "--from", "2023-13-01"], "--from: '2023-13-01' is not"),
        (["--prometheus", URL, "--from", "9999w"], "before 1970"),
        (["--prometheus", URL, "--from", "1d", "--to", "2d"], "at least one step before --to"),
        (["--prometheus", URL, "--step", "0"], "--step: it must be at least 1s"),
        (["--prometheus", URL, "--selector", "a=~b"], "--selector: write LABEL=VALUE"),
        (["--prometheus", URL, "--selector", "a-b=c"], "--selector: "),
        (["--prometheus", URL, "--header", "Bearer secret"], "--header: write"),
        (["--prometheus", URL, "--header", "A: secret\nB: c"], "--header: "),
        (["r", "--repair-after", "4"], "--repair-after: the duration '4' has no unit"),
        (["r", "--max-out", "many"], "--max-out: 'many' is neither"),
        (["r", "--night", "22-25"], "--night: '25:00' is not a time of day"),
        (["r", "--time-zone", "Berlin"], "did you mean 'Europe/Berlin'"),
        (["r", "--against", "absent.yaml"], "absent.yaml"),
        (["r", "--html", "absent/r.html"], "there is no folder absent"),
        (["r", "--html", "r"], "the replay reads that file"),
    ],
)
def test_a_bad_option_is_named(cli, change, asked, options, cause):
    result = cli("policy", "replay", *options)
    assert (result.code, result.out, asked) == (1, "", [])
    assert cause in result.err
    assert "secret" not in result.err


def test_progress_shows_only_on_a_terminal(cli, change):
    assert cli(*change).err == ""
    ours, theirs = pty.openpty()
    command, env = [sys.executable, "-m", "healthguard", *change, "--json"], os.environ | {"TERM": "xterm"}
    out = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=env, check=True).stdout
    os.close(theirs)
    shown = os.read(ours, 2**16)
    os.close(ours)
    assert b"Replaying" in shown
    assert json.loads(out)["nodes"] == 2


def test_a_page_can_be_made_of_one_report(cli, tmp_path):
    assert cli("policy", "replay", "--html", "r.html", stdin='{"node": "a", "time": 5}').code == 0
    assert "Replayed 1 report from 1 node" in (tmp_path / "r.html").read_text()


@pytest.mark.servers
async def test_the_page_in_a_browser(cli, change, tmp_path):
    assert cli(*change, "--against", "builtin", "--html", "r.html").code == 0
    async with chromium() as browser:
        page, requests, complaints = await browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        await page.goto((tmp_path / "r.html").as_uri())
        assert await page.locator("#xids td").nth(1).inner_text() == ODD
        assert await page.locator("img, script, a").count() == 0
        assert "--repair-after never" in await page.inner_text("#assumptions")
        assert "adds 2 findings" in await page.inner_text("#change")
        assert await page.locator("#rules svg rect").count() == 2
        assert await page.locator("#out svg .threshold").count() == 1

        card = page.locator("figure", has_text="temperature > 80")
        assert re.search(r"Holds for 7[456](\.\d)?% of", await card.inner_text())
        cool, line, hot = [
            await card.locator(kind).first.bounding_box() for kind in (".within", ".threshold", ".beyond")
        ]
        assert cool["x"] < line["x"] < hot["x"]
        assert 0 < cool["height"] < hot["height"]

        paper = "getComputedStyle(document.body).backgroundColor"
        light = await page.evaluate(paper)
        await page.emulate_media(color_scheme="dark")
        assert await page.evaluate(paper) != light
        await page.set_viewport_size({"width": 375, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (requests, complaints) == ([(tmp_path / "r.html").as_uri()], [])
