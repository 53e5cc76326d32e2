import json
import socket

import pytest

from tests.cli.conftest import cli  # noqa: F401


class Result:
    def __init__(self, done):
        self.code, self.json, self.text = done.code, done.json, done.out + done.err
        self.rules = {rule["rule"]: rule for rule in self.json["rules"]}
        self.errors = [one["check"] for one in self.json["problems"] if one["severity"] == "error"]
        assert self.code == bool(self.errors) == (not self.json["ok"])
        assert all(one["fix"] for one in self.json["problems"])

    def all(self, check, words=""):
        return [one for one in self.json["problems"] if one["check"] == check and words in one["summary"]]

    def one(self, check, words=""):
        found = self.all(check, words)
        assert len(found) == 1, self.text
        return found[0]


@pytest.fixture
def nobody():
    """An address of our own at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def configure(tmp_path, nobody):
    def configure(rules=(), **config):
        (tmp_path / "site.yaml").write_text(json.dumps({"version": 1, "rules": list(rules)}))
        usual = {"listen": nobody, "state": "state", "policies": ["builtin", *(["site.yaml"] if rules else [])]}
        (tmp_path / "config.yaml").write_text(json.dumps(usual | config))
        return str(tmp_path / "config.yaml")

    return configure


@pytest.fixture
def doctor(cli, configure):  # noqa: F811
    def doctor(*flags, file=None, **config):
        return Result(cli("doctor", "--config", str(file or configure(**config)), "--json", *flags))

    return doctor
