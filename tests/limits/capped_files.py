"""The limits on files and scrapes. test_under_a_memory_cap.py runs it."""

import gzip
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from healthguard.adapters.formats.saved import parse_saved
from healthguard.adapters.sources import exporter
from healthguard.adapters.sources.http import FetchError, HttpAccess, ServerUrl, SourceClient
from healthguard.cli.inputs import MAX_SAVED, read_saved
from healthguard.config.files import MAX_BYTES, read_text
from healthguard.features.recording.reader import MAX_LINE, _read_file
from healthguard.model import hosts
from healthguard.model.errors import InputError
from healthguard.model.signals import Registry, Scope
from healthguard.policy.compiler import MAX_WINDOWS, compile_layers, parse_policy
from healthguard.policy.conditions import MAX_DEPTH, compile_condition
from healthguard.policy.grammar import MAX_LENGTH, ExpressionError
from healthguard.policy.layers import MAX_RULES, read_layer
from healthguard.tools.policy_test.run import run_tests
from healthguard.yamlconf import tree


def refused(text, words):
    with pytest.raises(InputError, match=words):
        tree.parse(text, "file")


def test_file_size(tmp_path):
    (tmp_path / "a").write_bytes(b"#" * MAX_BYTES)
    assert len(read_text(tmp_path / "a")) == MAX_BYTES
    with pytest.raises(InputError, match="too large"):
        read_text(Path("/dev/zero"))
    text = "a: 1\n".ljust(tree.MAX_CHARACTERS)
    assert "a" in tree.parse(text, "file")[0].entries
    refused(text + " ", "too large")


def test_yaml_nesting():
    assert tree.parse("a: " + "[" * tree.MAX_DEPTH + "]" * tree.MAX_DEPTH, "file")
    for depth in (tree.MAX_DEPTH + 1, 1_000_000):
        refused("a: " + "[" * depth + "]" * depth, "nested")


def test_yaml_aliases():
    def copies(count):
        return f"a: &a [{'x,' * 999}]\nb: [{'*a,' * count}]"

    assert tree.parse(copies(tree.MAX_VALUES // 1000 - 2), "file")
    refused(copies(tree.MAX_VALUES // 1000), "aliases")
    refused("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)), "aliases")
    refused(f"a: &a {'x' * 10_000}\nb: [{'*a,' * 100_000}]", "aliases")


def test_rules_and_windows():
    """All the rules share 16,384 nodes and a runbook through an anchor."""
    shared = f"severity: info, xid: 13, match: {{nodes: 'gpu[1-16384]'}}, runbook: {'x' * 2000}"
    rules = [f"- {{<<: *a, name: w{n}, when: 'avg(util[{604800 - n}s]) > 0'}}" for n in range(MAX_WINDOWS)]
    rules += [f"- {{<<: *a, name: r{n}}}" for n in range(MAX_RULES - MAX_WINDOWS - 1)]
    full = read_layer("\n".join(["rules:", f"- &a {{name: a, {shared}}}", *rules]), "full")
    more = compile_layers([full, read_layer("rules: [{name: b, xid: 1}]", "more")], Registry())
    assert len(more.policy.rules) == MAX_RULES
    assert [str(error) for error in more.errors] == [
        "more:1: rule 'b': a policy may have at most 5,000 rules, in all of its files"
    ]
    (error,) = compile_layers(
        [full, read_layer("rules: [{name: a, when: 'avg(util[1s]) > 0'}]", "")], Registry()
    ).errors
    assert "4,096 different windows" in error.cause
    with pytest.raises(InputError, match="5,000 rules"):
        parse_policy(f"rules: [&a {{}}, {'*a,' * MAX_RULES}]")


@pytest.mark.parametrize(
    ("fits", "past", "words"),
    [
        ("lost".ljust(MAX_LENGTH), "lost".ljust(MAX_LENGTH + 1), "longer than"),
        ("not " * MAX_DEPTH + "lost", "not " * (MAX_DEPTH + 1) + "lost", "nested"),
        ("(" * 990 + "lost" + ")" * 990, "-" * 1900 + "util > 0", "nested"),
        ("avg(util[7d]) > 0", "avg(util[7d1s]) > 0", "1s to 7d"),
    ],
    ids=["length", "depth", "brackets and signs", "window"],
)
def test_expressions(fits, past, words):
    assert compile_condition(fits, Scope.GPU, Registry())
    with pytest.raises(ExpressionError, match=words):
        compile_condition(past, Scope.GPU, Registry())


def test_hostlists():
    assert len(hosts.expand(f"n[1-{hosts.MAX_HOSTS}]")) == hosts.MAX_HOSTS
    many = ",".join(f"{'a' * size}[1-200000]" for size in range(1, 200))
    for text in (f"n[0-{hosts.MAX_HOSTS}]", "r[1-999]n[1-999]", many, "n" * 100_000 + "[1-200000]"):
        with pytest.raises(ValueError, match="hostlist") as refusal:
            hosts.expand(text)
        assert len(str(refusal.value)) < 400
    lists = [f"{name}: {name}[1-{hosts.MAX_HOSTS}]\n" for name in "abcde"]
    assert tree.parse("".join(lists[:4]), "file")
    refused("".join(lists), "hosts in all")


def test_xml_entities(tmp_path):
    def document(entities, name):
        gpu = f'<gpu id="0000:3B:00.0"><product_name>{name}</product_name></gpu>'
        return f"<!DOCTYPE nvidia_smi_log [{entities}]>\n<nvidia_smi_log>{gpu}</nvidia_smi_log>"

    (tmp_path / "other").write_text("text")
    growing = '<!ENTITY e0 "x">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    assert parse_saved(document(growing, "A&amp;B"), "n1", "file", {}).reports[0].gpus[0].model == "A&B"
    for entities in (growing, f'<!ENTITY e12 SYSTEM "{(tmp_path / "other").as_uri()}">'):
        assert parse_saved(document(entities, "&e12;"), "n1", "file", {}).reports[0].gpus[0].model == "&e12;"


def test_saved_files_and_recordings(tmp_path):
    (bomb := tmp_path / "bomb.gz").write_bytes(gzip.compress(b"x" * 2**20) * (4 * MAX_SAVED // 2**20))
    with pytest.raises(InputError, match="larger than 512 MiB"):
        read_saved(str(bomb))
    with pytest.raises(InputError, match=":1: the line is longer than 16 MiB"):
        list(_read_file(str(bomb)))
    (long := tmp_path / "long").write_text('{"node": "n1", "time": 1}'.ljust(MAX_LINE - 1) + "\n")
    assert [entry.node for _, entry in _read_file(str(long))] == ["n1"]


async def test_scrape_size():
    async def scrape(request):
        size = int(request.match_info["size"])
        body = gzip.compress(b" " * size, 1) if request.query else b" " * size
        return web.Response(body=body, headers={"Content-Encoding": "gzip"} if request.query else {})

    application = web.Application()
    application.router.add_get("/{size}", scrape)
    client = SourceClient(HttpAccess(), exporter.MAX_BYTES, 0, {})
    async with TestServer(application) as server, client:
        for packed in ("", "?packed=1"):
            fits, past = (ServerUrl.parse(str(server.make_url(f"/{exporter.MAX_BYTES + n}{packed}"))) for n in (0, 1))
            assert len((await client.fetch(fits, 60)).body) == exporter.MAX_BYTES
            with pytest.raises(FetchError, match="larger than 16 MiB"):
                await client.fetch(past, 60)


@pytest.mark.parametrize(
    ("body", "at", "words"),
    [
        ("nodes: [{gpus: [{index: 0-255, signals: {util: 1}}]}]", "1m", None),
        ("nodes: [{name: 'n[1-1024]', signals: {check.a: 0}}]", "10s", None),
        ("nodes: [{gpus: [{index: 0-256}]}]", "1m", "up to 256"),
        ("nodes: [{name: 'n[0-1024]'}]", "1m", "1,024 nodes"),
        ("nodes: [{}]", "500w", "100,000"),
        ("nodes: [{name: 'n[1-1000]', gpus: [{index: 0-7, signals: {util: 0+1x9999}}]}]", "1d", "samples"),
    ],
)
def test_policy_tests(tmp_path, body, at, words):
    (tmp_path / "p.yaml").write_text("rules: [{name: r, xid: 79, severity: info}]")
    test = f"{{name: t, {body}, expect: [{{at: {at}, findings: []}}]}}"
    (tmp_path / "a.test.yaml").write_text(f"version: 1\npolicies: p.yaml\ntests: [{test}]")
    result = run_tests([str(tmp_path / "a.test.yaml")])
    assert words in result.errors[0].cause if words else result.ok, result.errors
