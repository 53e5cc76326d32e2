"""Each command, flag, key, route and metric of a release still exists. Additions are fine."""

import json
import re

import pytest

from tests.released import observe
from tests.released.product import read_json
from tests.released.schema import missing_paths

READERS = {
    "controller": "token --viewer bo --config",
    "agent": "agent --config",
    "policy": "policy lint",
    "policy-test": "policy test",
}


def test_json_keys_routes_metrics_and_rule_names_still_exist(product, release):
    today = observe.interface(product)
    lost = {name: missing_paths(paths, today[name]) for name, paths in read_json(release / "interface.json").items()}
    assert {name: paths for name, paths in lost.items() if paths} == {}


def test_commands_flags_and_variables_still_exist(product, release):
    released = read_json(release / "flags.json")
    today = observe.flags(product, list(released))
    assert [(command, flag) for command in released for flag in released[command] if flag not in today[command]] == []


@pytest.mark.parametrize("kind", READERS)
def test_each_key_of_a_file_is_still_known(product, release, kind):
    """The file has every key, with useless values. Each section has `no_such_key` too, to prove that it was read."""
    text = json.dumps(read_json(release / "keys.json")[kind], indent=1)
    (product.folder / "keys.test.yaml" if kind == "policy-test" else product.folder / "keys.yaml").write_text(text)
    done = product.run(*READERS[kind].split(), *[path.name for path in product.folder.glob("keys.*")])
    # A mapping with free keys has the key `x`, which may be refused.
    unknown = re.findall(r"unknown key '(\w\w+)'", done.stdout + done.stderr)
    assert unknown == ["no_such_key"] * text.count("no_such_key"), done.stdout + done.stderr
