"""A release's recording replays to the same result."""

import gzip
import json

from tests.released import observe
from tests.released.product import read_json
from tests.released.schema import key_paths, missing_paths

KINDS = {"header", "listed", "unlisted", "jobs", "jobs-unread", "job", "query", "released", "maintenance", "tick", None}


def facts(result):
    return [[finding[key] for key in ("id", *observe.FACTS)] for finding in result["findings"]]


def test_a_recording_with_every_kind_of_line_replays_to_the_same_result(product, release):
    lines = [line for file in release.glob("recording/*") for line in gzip.decompress(file.read_bytes()).splitlines()]
    assert {json.loads(line).get("record") for line in lines} == KINDS

    today, released = observe.replay(product), read_json(release / "replay.json")
    assert facts(today) == facts(released)
    assert [{key: one[key] for key in released["out"][0]} for one in today["out"]] == released["out"]
    assert {key: today["totals"][key] for key in released["totals"]} == released["totals"]
    assert missing_paths(key_paths(released), key_paths(today)) == []
