import re
from pathlib import Path

import pytest

from healthguard.config.sections import LimitsSection, SignalSection
from healthguard.config.settings import ConfigFile, load_config, split_address
from healthguard.model.errors import InputError
from healthguard.model.selector import Facts
from healthguard.model.signals import Scope

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
FULL = """\
version: 1
cluster: lab
mode: notify
enforce_on: {nodes: "n[01-04]"}
policies: [builtin, rules/]
state: /srv/state
listen: 0.0.0.0:9000
secret_file: keys/secret
interval: 15s
boot_grace: 0
stale_after: 1m30s
resolve_after: 2m
soak: 1h
sources:
  - {type: exporter, targets: ["http://n[01-32]:9400/metrics"]}
  - {type: prometheus, url: "http://metrics:9090", selector: {site: lab}, token_file: t, ca_file: ca, headers: {A: b}}
schedulers:
  - {type: kubernetes, kubeconfig: kube}
  - {type: slurm, via: scontrol}
  - {type: kubernetes, match: {labels: {pool: b}}}
limits: {max_out: 25%, max_disrupting: 1}
notify:
  - {type: pagerduty, severity: [page], routing_key_file: keys/pd}
  - {type: webhook, severity: [ticket, page], url: "http://tickets.example/new"}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.yaml").write_text(text)
        return load_config(tmp_path / "c.yaml")

    return load


def test_a_full_configuration(load):
    config = load(FULL)
    options = config.options()
    timing, terms = options.timing, options.planner
    assert (timing.interval, timing.boot_grace, timing.stale_after, timing.soak) == (15, 0, 90, 3600)
    assert (terms.cluster, terms.mode, terms.max_out.of(32), options.resolve_after) == ("lab", "notify", 8, 120)
    assert [terms.enforce_on.covers(Facts(node)) for node in ("n04", "n05")] == [True, False]
    assert list(terms.schedulers) == ["kubernetes", "slurm", "kubernetes-2"]
    assert [route.severities for route in options.channels.values()] == [{"page"}, {"ticket", "page"}]
    assert config.options(dry_run=True).planner.mode == "observe"


def test_relative_paths_start_at_the_file(load, tmp_path):
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules" / "a.yaml").write_text("rules: [{name: mine, xid: [13], severity: info}]")
    config = load(FULL)
    file = config.file
    paths = file.secret_file, file.schedulers[0].kubeconfig, file.sources[1].ca_file, file.notify[0].routing_key_file
    assert paths == tuple(tmp_path / name for name in ("keys/secret", "kube", "ca", "keys/pd"))
    assert (file.state, load("state: here").file.state) == (Path("/srv/state"), tmp_path / "here")
    assert {"fatal-xid", "mine"} <= {rule.name for rule in config.policy().rules}


@pytest.mark.parametrize(("text", "nodes"), [("4", 4), ("0", 0), ('"4"', 4), ("10%", 3), ("2.5 %", 1), ("100%", 21)])
def test_max_out(load, text, nodes):
    assert load(f"limits:\n  max_out: {text}").options().planner.max_out.of(21) == nodes


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("interval: 30s", 300),
        ("interval: 10m", 1800),
        ("sources: [{type: prometheus, url: 'http://metrics', interval: 5m}]", 900),
        ("interval: 10m\nstale_after: 11m", 660),
    ],
)
def test_stale_after_follows_a_long_interval_unless_it_is_given(load, text, seconds):
    config = load(text)
    assert config.file.stale_after == config.options().timing.stale_after == seconds


@pytest.mark.parametrize(("text", "address"), [(":80", ("0.0.0.0", 80)), ("[::1]:0", ("::1", 0)), ("a:1", ("a", 1))])
def test_listen(text, address):
    assert split_address(text) == address


def test_signals(load):
    config = load("signals: [{name: fan, unit: ratio, metric: fan_speed}, {name: inlet, scope: node}]")
    assert config.metrics == {"fan_speed": "fan"}
    assert config.registry.find(Scope.GPU, "fan").unit == "ratio"
    assert config.registry.find(Scope.NODE, "inlet").unit == "number"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("intervall: 5s", 2, "did you mean 'interval'"),
        ("cluster: b", 2, "duplicate key 'cluster'"),
        ("version: 3", 2, "version"),
        ("mode: enforse", 2, "did you mean 'enforce'"),
        ("interval: 10", 2, "has no unit"),
        ("interval: 0s", 2, "at least 10ms"),
        ("soak: -5m", 2, "not a duration"),
        ("interval: 1m\nstale_after: 60s", 3, "longer than 'interval' (1m)"),
        ("stale_after: 1m\nsources: [{type: prometheus, url: 'http://m', interval: 2m}]", 2, "(2m)"),
        ("listen: 9470", 2, "a host and a port"),
        ("listen: a:70000", 2, "a host and a port"),
        ("secret_file:", 2, "has no value"),
        ("enforce_on:", 2, "has no value"),
        ("enforce_on: {model: H100}", 2, "takes nodes, labels"),
        ("policies: []", 2, "empty"),
        ("limits:\n  max_out: 0.1", 3, "neither a count"),
        ("limits:\n  max_out: 101%", 3, "neither a count"),
        ("limits:\n  max_out: -1", 3, "neither a count"),
        ("limits:\n  maxout: 1", 3, "did you mean 'max_out'"),
        ("limits:\n  max_disrupting: -1", 3, "at least 0"),
        ("schedulers:\n  - type: slurn", 3, "did you mean 'slurm'"),
        ("schedulers:\n  - type: kubernetes\n    kubeconf: a", 4, "did you mean 'kubeconfig'"),
        ("sources:\n  - type: exporter", 3, "'targets' is missing"),
        ("signals: [{name: util}]", 2, "already"),
        ("signals: [{name: Fan}]", 2, "lower-case"),
        ("signals: [{name: a, scope: node, metric: m}]", 2, "only a gpu signal"),
        ("signals: [{name: a, metric: m}, {name: b, metric: m}]", 2, "two signals"),
        ("notify: [{type: webhook, url: 'http://a'}, {type: webhook, url: 'http://a'}]", 2, "two notifiers"),
        ("limits:\n\tmax_out: 1", 3, "tab"),
    ],
)
def test_a_mistake_has_its_file_line_and_cause(load, tmp_path, text, line, cause):
    with pytest.raises(InputError) as caught:
        load(f"cluster: a\n{text}\n")
    (problem,) = caught.value.problems
    assert (problem.file, problem.line) == (str(tmp_path / "c.yaml"), line)
    assert cause in problem.cause


@pytest.mark.parametrize(
    "text",
    [
        "state: mysql://me:hunter2@db/state",
        "state: postgresql://me:hunter2/x@db/state",
        "state: postgresql://me:x@hunter2@db/state",
        "state: postgresql://me:hunter2%zz@db/state",
        "secret: hunter2",
        "notify: [{type: pagerduty, routing_key: hunter2}]",
        "notify: [{type: webhook, url: 'ftp://host/hunter2'}]",
        "notify: [{type: webhook, url: 'http://a', headers: 'Authorization: hunter2'}]",
        "sources: [{type: prometheus, url: 'me:hunter2@host'}]",
        "sources: [{type: exporter, targets: ['http://me:hunter2@gpu[1-/metrics']}]",
    ],
)
def test_a_mistake_shows_no_secret(load, text):
    with pytest.raises(InputError) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("example", re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL))
def test_the_manuals_examples_load(load, example):
    assert load(example).file != load("version: 1").file


@pytest.mark.parametrize(
    ("heading", "model", "path", "template"),
    [
        ("Keys", ConfigFile, lambda file: file, "%s"),
        ("Limits", LimitsSection, lambda file: file.limits, "limits:\n  %s"),
        ("Signals", SignalSection, lambda file: file.signals[0], "signals:\n- name: a\n  %s"),
    ],
)
def test_the_manual_has_every_key_with_its_default(load, heading, model, path, template):
    section = MANUAL.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.MULTILINE))
    assert rows.keys() == model.model_fields.keys()
    for key, text in rows.items():
        field = model.model_fields[key]
        if text.startswith("`"):
            assert getattr(path(load(template % f"{key}: {text.strip('`')}").file), key) == field.default, key
        else:
            assert text == ("required" if field.is_required() else "none"), key
            assert field.is_required() or not field.default, key
