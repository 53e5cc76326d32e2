"""A site's `kernel_messages`, and the rules that select kernel messages."""

import pytest

from healthguard.adapters.formats.kernel_log import log_events
from healthguard.catalogue import is_named
from healthguard.config.policies import lint, load_policy
from healthguard.model.errors import InputError
from healthguard.model.report import Event, Report
from tests.cli.conftest import cli, write  # noqa: F401
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import World, names

EVICTED = "LustreError: 167-0: fs1-OST0007: This client was evicted by fs1-OST0007; operations will fail."
READ_ONLY = "EXT4-fs (sdz1): Remounting filesystem read-only"
SITE = """\
kernel_messages:
  - name: evicted
    pattern: "LustreError: *This client was evicted by <server>;"
    class: fatal
    explanation: <server> evicted this node
"""
HOST_RULE = "rules: [{name: host, scope: node, kernel: fatal, severity: page, action: cordon}]"


@pytest.fixture
def load(tmp_path):
    def load(*texts):
        for number, text in enumerate(texts):
            (tmp_path / f"site{number}.yaml").write_text(text)
        return load_policy(["builtin", *(f"site{number}.yaml" for number in range(len(texts)))], tmp_path)

    return load


def rules_for(policy, line):
    return [rule.name for event in log_events(line, policy.messages) for rule in policy.rules_for(event)]


def test_a_new_message_is_judged_by_its_class_and_a_later_file_changes_it(load):
    assert rules_for(load(), EVICTED) == []
    assert rules_for(load(SITE), EVICTED) == ["host-fault"]
    assert rules_for(load(SITE, "kernel_messages: [{name: evicted, class: degrading}]"), EVICTED) == ["host-warning"]
    assert rules_for(load(SITE, "kernel_messages: [{name: evicted, enabled: false}]"), EVICTED) == []


def test_a_message_about_a_gpu_is_judged_like_an_xid(load):
    policy = load(
        "kernel_messages: [{name: hot, about: gpu, class: fatal, explanation: hot, pattern: 'sensor <pci>: too hot'}]"
    )
    assert rules_for(policy, line := "sensor 0000:4C:00.0:  too hot") == ["fatal-xid"]
    assert log_events(line, policy.messages)[0].pci == "0000:4c:00"


@pytest.mark.parametrize(
    ("entry", "rules"),
    [
        ("{name: filesystem-failed, class: degrading}", ["host-warning"]),
        ("{name: filesystem-failed, enabled: false}", []),
        ("{name: backup, class: benign, explanation: a backup, pattern: 'EXT4-fs (sdz1): Remounting'}", []),
        ("{name: filesystem-failed, pattern: 'ZFS pool <device> is suspended'}", ["host-fault"]),
    ],
)
def test_a_built_in_message_can_be_changed(load, entry, rules):
    assert rules_for(load(f"kernel_messages: [{entry}]"), READ_ONLY) == rules


@pytest.mark.parametrize(
    ("pattern", "line", "rules"),
    [
        ("amdgpu <pci>: GPU reset begin", "amdgpu 0000:4c:00.0: GPU reset begin!", []),
        ("NVRM: GPU <pci>: RmInitAdapter", "NVRM: GPU 0000:4c:00.0: RmInitAdapter failed! (0x22:0x56:776)", []),
        ("*has fallen off the bus", "NVRM: Xid (PCI:0000:4c:00): 79, GPU has fallen off the bus.", ["fatal-xid"]),
        ("*has fallen off the bus", "NVRM: GPU 0000:4c:00.0: GPU has fallen off the bus.", ["fatal-xid"]),
    ],
)
def test_a_pattern_comes_before_a_drivers_message_unless_that_has_a_code(load, pattern, line, rules):
    policy = load(f"kernel_messages: [{{name: known, class: benign, explanation: known, pattern: '{pattern}'}}]")
    assert rules_for(policy, line) == rules


def test_a_message_that_is_turned_off_is_not_selected_by_its_name(load):
    policy = load("kernel_messages: [{name: library-mismatch, enabled: false}]")
    assert rules_for(policy, "NVRM: API mismatch: the client") == []


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("*", "too many messages"),
        ("*error*", "too many messages"),
        ("<a|b> <word>", "too many messages"),
        ("<LustreError: evicted|>", "too many messages"),
        ("mlx5_core <pci>: *", "a healthy node logs"),
        ("(a+)+$", "not a regular expression"),
        ("LustreError: .* evicted", "not a regular expression"),
        (r"LustreError: \d", "not a regular expression"),
        ("LustreError: (evicted|lost)", "write a choice as <a|b>"),
        ("LustreError: <server", "a '<' starts a word"),
        ("LustreError: *<server>", "there must be text between"),
        ("LustreError" + "<a|b>" * 7, "more than 64 combinations"),
        ("[ 12.345678] LustreError: evicted", "after the time stamp"),
        ("NVRM: Xid (*): 61", "xid_classes"),
        ("x" * 201, "at most 200 characters"),
    ],
)
def test_a_bad_pattern_is_refused_with_its_line(load, pattern, cause):
    with pytest.raises(InputError) as refusal:
        load(SITE.replace('"LustreError: *This client was evicted by <server>;"', f"'{pattern}'"))
    [problem] = refusal.value.problems
    assert (problem.file.endswith("site0.yaml"), problem.line, cause in problem.cause) == (True, 3, True)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (SITE.replace("<server> evicted", "<host> evicted"), 5, "no pattern has that word"),
        (SITE.replace("    class: fatal\n", ""), 2, "needs 'class'"),
        (SITE.replace("class: fatal", "class: fattal"), 4, "did you mean 'fatal'"),
        (SITE.replace("name: evicted", "name: fatal"), 2, "not that of a class"),
        (SITE + "  - {name: evicted, class: benign}", 6, "duplicate message name"),
        ("kernel_messages: [{name: nvme-ded, class: benign}]", 1, "did you mean 'nvme-dead'"),
        ("kernel_messages: [{name: nvme-dead, about: gpu}]", 1, "cannot change"),
        ("kernel_messages: [{name: nvme-dead, pattern: [%s]}]" % ("'nvme is gone <a|b|c>'," * 67), 1, "at most 200"),
        ("rules: [{name: mine, kernel: nvme-ded, severity: page}]", 1, "did you mean 'nvme-dead'"),
        ("rules: [{name: mine, kernel: fatal, for: 5m, severity: page}]", 1, "'for' does not apply to 'kernel'"),
        ("rules: [{name: mine, kernel: fatal, scope: job, severity: page}]", 1, "needs the scope gpu or node"),
    ],
)
def test_other_mistakes(load, text, line, cause):
    with pytest.raises(InputError) as refusal:
        load(text)
    [problem] = refusal.value.problems
    assert (problem.line, cause in problem.cause) == (line, True)


def test_lint_says_when_a_fault_becomes_milder(tmp_path):
    (tmp_path / "site.yaml").write_text("kernel_messages: [{name: nvme-dead, enabled: false}]")
    [warning] = lint([str(tmp_path / "site.yaml")]).warnings
    assert "the kernel message nvme-dead becomes benign" in warning.cause


def test_check_and_policy_test_use_the_sites_patterns(cli, write):  # noqa: F811
    policy = "--policy", "builtin", "--policy", write("site.yaml", SITE)
    result = cli("check", "--json", *policy, write("log", EVICTED))
    assert (result.code, result.json["nodes"][0]["findings"][0]["summary"]) == (2, "fs1-OST0007 evicted this node")
    case = f"{{name: it, events: [{{at: 0, log: '{EVICTED}'}}], expect: [{{at: 0, findings: [{{rule: host-fault}}]}}]}}"
    tests = write("a.test.yaml", f"version: 1\npolicies: [builtin, site.yaml]\ntests: [{case}]")
    assert cli("policy", "test", tests).code == 0


def test_a_rule_for_fatal_xids_takes_no_fault_of_the_host_and_a_later_rule_finds_it():
    world = World(Cluster("slurm", names(4), drains=True))
    world.reload("rules: [{name: gpu, xid: [fatal], severity: page, action: cordon}]")
    world.apply(Report("gpu1", events=[Event("host.evicted", text=EVICTED), *log_events(READ_ONLY)]))
    world.settle()
    assert world.findings() == []
    world.reload(SITE + HOST_RULE)
    world.restart()
    assert [(finding.rule, finding.summary, finding.count) for finding in world.findings()] == [
        ("host", "fs1-OST0007 evicted this node", 2)
    ]
    world.reload(
        SITE.replace("fatal", "benign") + "  - {name: filesystem-failed, enabled: false}\n" + HOST_RULE,
    )
    world.wait(60)
    assert world.findings() == []


def test_the_directive_has_the_patterns_and_selects_messages_only_by_code():
    """An earlier agent applies a trigger's classes to Xids."""
    world = World(Cluster("slurm", names(4), drains=True), policy=SITE + HOST_RULE)
    directive = world.directive("gpu1")
    [trigger], [event] = directive.triggers, log_events(EVICTED, directive.kernel_messages)
    assert trigger.classes == ()
    assert is_named(event, "fatal", trigger.classes, trigger.codes)
    assert not is_named(Event(code=79), "fatal", trigger.classes, trigger.codes)


def test_a_message_that_no_rule_selects_is_warned_of(tmp_path):
    (tmp_path / "site.yaml").write_text(SITE + "rules: [{name: gpu, xid: [fatal], severity: page}]")
    [warning] = load_policy(["site.yaml"], tmp_path).warnings
    assert (warning.line, "no rule selects the kernel message evicted" in warning.cause) == (4, True)
    assert load_policy(["builtin", "site.yaml"], tmp_path).warnings == ()


def test_each_broken_disk_is_named(cli, write):  # noqa: F811
    log = "\n".join(READ_ONLY.replace("sdz1", device) for device in ("sdy1", "sdz1", "sdz1"))
    [finding] = cli("check", "--json", write("log", log)).json["nodes"][0]["findings"]
    assert [(tally["text"][9:13], tally["count"]) for tally in finding["evidence"]["events"]] == [
        ("sdy1", 1),
        ("sdz1", 1),
    ]


def test_a_driver_reload_in_maintenance_ends_a_mismatch_but_not_a_fault_of_the_host():
    world = World(policy=HOST_RULE.replace("kernel: fatal", "kernel: [fatal, library-mismatch]"))
    operate(world, "maintenance", "gpu[1-2]", seconds=600)
    for node, line in (("gpu1", READ_ONLY), ("gpu2", "NVRM: API mismatch: the client")):
        world.apply(Report(node, events=[*log_events(line), Event("driver_reload")]))
    world.wait(900)
    assert [finding.node for finding in world.findings()] == ["gpu1"]
