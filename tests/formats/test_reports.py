import json
import re

import pytest

from healthguard.adapters.formats.reports import decode_report, parse_reports, read_lines
from healthguard.model.errors import InputError

ONE, TWO = {"node": "a", "events": [{"code": 79, "text": "x > y"}]}, {"node": "b"}


def test_unknown_keys_are_ignored():
    report = decode_report(b'{"node": "a", "new": 1, "gpus": [{"index": 0, "new": [], "jobs": []}, {"uuid": "u"}]}')
    assert [gpu.jobs for gpu in report.gpus] == [[], None]


@pytest.mark.parametrize("kind", ["XID", " xid ", "Xid.", "ｘｉｄ"])
def test_another_spelling_of_a_kind_is_still_that_kind(kind):
    assert decode_report(json.dumps({"node": "a", "events": [{"kind": kind}]})).events[0].kind == "xid"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("{}", "`node`"),
        ('{"node": "a b"}', "must be a host name"),
        ('{"node": "a", "gpus": [{}]}', "a GPU needs one of"),
        ('{"node": "a", "events": [{"code": "79"}]}', "$.events[0].code"),
        ('{"node": "a", "events": [{"kind": ""}]}', "`kind` is empty"),
        ('{"node": "a", "signals": {"x": NaN}}', "write null"),
        ('{"node": "a", "signals": {"x": -Infinity}}', "write null"),
        (b'{"node": "\xff"}', "not valid JSON"),
    ],
)
def test_a_refusal_names_its_cause(data, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        decode_report(data)


def test_lines_keep_their_numbers_past_what_pasting_adds():
    lines = ["```json", "me@host:~$ cat r.jsonl", "\ufeff" + json.dumps(ONE), "", "// note", json.dumps(TWO), "$ "]
    assert [(number, report.node) for number, report in read_lines(lines, "r")] == [(3, "a"), (6, "b")]


@pytest.mark.parametrize("line", [json.dumps(ONE)[12:], "> " + json.dumps(TWO), json.dumps([ONE])])
def test_a_damaged_report_is_not_skipped_as_a_prompt(line):
    with pytest.raises(InputError, match=r"^r:2: "):
        list(read_lines([json.dumps(TWO), line], "r"))


@pytest.mark.parametrize(
    "text",
    [f"{json.dumps(ONE)}\n{json.dumps(TWO)}", json.dumps([ONE, TWO]), json.dumps({"nodes": [ONE, TWO]}, indent=1)],
)
def test_several_reports_in_any_layout(text):
    assert [report.node for report in parse_reports(text, "r")] == ["a", "b"]


def test_a_mistake_in_a_document_is_placed():
    with pytest.raises(InputError, match=r"^r:4: not valid JSON"):
        parse_reports('$ cat r\n{\n "node": "a",\n oops\n}', "r")
    with pytest.raises(InputError, match=r"^r: entry 2: "):
        parse_reports(json.dumps([ONE, {}]), "r")


def test_a_controllers_status_is_not_judged_again_without_its_history():
    with pytest.raises(InputError, match="a controller's status"):
        parse_reports(json.dumps({"nodes": [ONE], "controller": {}}), "r")
