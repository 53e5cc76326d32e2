import gzip
import json

import pytest

from tests.cli.support import FINDING_KEYS, PCI, recording, scrape, xid_line


@pytest.mark.parametrize(
    ("text", "code", "state"),
    [
        (scrape(), 0, "healthy"),
        ("[ 1.000000] usb 1-1: new high-speed USB device\n", 0, "healthy"),
        (xid_line(13), 0, "healthy"),
        (xid_line(92), 1, "degraded"),
        (xid_line(79), 2, "unhealthy"),
        (scrape(XID_ERRORS=79), 2, "unhealthy"),
        (scrape(ECC_DBE_VOL_TOTAL=1), 2, "unhealthy"),
        ('{"node": "gpu7"}', 3, "unknown"),
        ('{"node": "gpu7", "gpus": [{"index": 0, "signals": {"util": null}}]}', 3, "unknown"),
        (scrape(GPU_TEMP=2147483632), 3, "unknown"),
    ],
)
def test_the_exit_code_is_the_verdict(cli, text, code, state):
    result = cli("check", "-", "--json", stdin=text)
    assert (result.code, result.json["nodes"][0]["state"]) == (code, state)
    result = cli("check", "-", stdin=text)
    assert result.code == code
    assert state.upper() in result.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--bogus"], "No such option"),
        (["log", "--node"], "requires an argument"),
        (["log", "--node", ""], "--node takes a host name"),
        (["absent"], "absent: cannot read it: no such file"),
        (["."], "is a directory"),
        (["-"], "standard input: it is empty"),
        (["prose"], "prose: its format is not"),
        (["cut.gz"], "cut.gz: cannot read it"),
        (["log", "--policy", "bad.yaml"], "did you mean 'temperature'"),
        (["log", "--policy", "absent.yaml"], "no such file"),
        (["log", "--config", "bad.yaml"], "bad.yaml:1: unknown key 'rules'"),
    ],
)
def test_a_failure_is_never_taken_for_a_verdict(cli, write, arguments, cause):
    write("log", xid_line(79))
    write("prose", "Dear colleague,\n")
    write("cut.gz", gzip.compress(xid_line(79).encode())[:-12])
    write("bad.yaml", "rules: [{name: hot, when: temprature > 80, severity: page}]")
    result = cli("check", *arguments)
    assert (result.code, result.out) == (3, "")
    assert cause in result.err


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: data.decode().replace("\n", "\r\n").encode("utf-16")])
def test_packed_files_are_read(cli, write, pack):
    data = pack(xid_line(79).encode())
    assert cli("check", write("kern.log.2", data)).code == cli("check", "-", stdin=data).code == 2


@pytest.mark.parametrize("host", [None, "gpu7", "GPU7.example.org"])
def test_a_log_and_a_scrape_join_in_one_finding(cli, write, host):
    result = cli("check", write("log", xid_line(79, host)), write("scrape", scrape(XID_ERRORS=79)), "--json")
    (node,) = result.json["nodes"]
    (finding,) = node["findings"]
    assert finding.keys() >= FINDING_KEYS
    assert [finding[key] for key in ("rule", "scope", "subject", "cleared")] == ["fatal-xid", "gpu", "GPU-gpu7", None]
    assert [(event["kind"], event["code"], event["pci"]) for event in node["events"]] == [("xid", 79, PCI)]
    assert node["gpus"] == [{"uuid": "GPU-gpu7", "index": 0, "pci": PCI, "signals": {"temperature": 40}}]


@pytest.mark.parametrize("name", ["gpu7", "pod-abc", "other"])
def test_node_joins_a_scrape_and_a_log_that_call_it_differently(cli, write, name):
    files = write("log", xid_line(92, "gpu7")), write("scrape", scrape("pod-abc", ECC_DBE_VOL_TOTAL=1))
    (node,) = cli("check", *files, "--node", name, "--json").json["nodes"]
    assert node["node"] == name
    assert [finding["rule"] for finding in node["findings"]] == ["uncorrectable-ecc", "degrading-xid"]


@pytest.mark.parametrize("files", [["both"], ["one", "two"]])
def test_of_several_hosts_the_worst_decides_and_node_picks_one(cli, write, files):
    sick, well = scrape("gpu1", XID_ERRORS=79), scrape("gpu2")
    for name, text in {"one": sick, "two": well, "both": sick + well}.items():
        write(name, text)
    result = cli("check", *files, "--json")
    assert result.code == 2
    assert {node["node"]: node["state"] for node in result.json["nodes"]} == {"gpu1": "unhealthy", "gpu2": "healthy"}
    assert cli("check", *files, "--node", "GPU2").code == 0
    refused = cli("check", *files, "--node", "gpu01")
    assert refused.code == 3
    assert "several hosts (gpu[1-2])" in refused.err


def test_a_rule_that_needs_time_is_pending(cli):
    result = cli("check", "-", "--json", stdin=scrape(GPU_TEMP=99))
    (node,) = result.json["nodes"]
    (pending,) = node["pending"]
    assert (result.code, node["findings"], pending["rule"]) == (0, [], "overheating")
    assert pending.keys() >= FINDING_KEYS
    assert "pending, if this lasts: overheating" in cli("check", "-", stdin=scrape(GPU_TEMP=99)).out


def test_a_fault_before_the_last_boot_is_counted_but_not_judged(cli):
    result = cli("check", "-", stdin=xid_line(79, "gpu7") + "-- Reboot --\nMar  3 11:00:00 gpu7 kernel: ACPI: up\n")
    assert result.code == 0
    assert result.out.startswith("gpu7: HEALTHY (1 kernel event, 1 of them from before the last boot)\n")
    assert "Before the last boot, so not judged: Xid 79: " in result.out


def test_its_own_json_gives_the_same_verdict(cli):
    saved = cli("check", "-", "--json", stdin=scrape() + xid_line(79)).out
    assert cli("check", "-", stdin=saved).code == 2


def test_a_configuration_brings_its_signals_and_policy_goes_before_its_policies(cli, write):
    write("site.yaml", "rules: [{name: fan, when: fan < 5, severity: ticket}]")
    write("c.yaml", "policies: site.yaml\nsignals: [{name: fan, metric: DCGM_FI_DEV_FAN_SPEED}]")
    write("scrape", scrape(FAN_SPEED=0))
    assert cli("check", "scrape", "--config", "c.yaml").code == 1
    assert cli("check", "scrape", "--config", "c.yaml", "--policy", "builtin").code == 0


def test_escape_codes_never_reach_the_terminal(cli):
    nasty = "\x1b]0;title\x07\x9b2J"
    report = {"node": "gpu\x9b7", "events": [{"code": 79, "uuid": nasty, "text": nasty}]}
    verdict, failure = cli("check", "-", stdin=recording(report)), cli("check", nasty)
    assert (verdict.code, failure.code) == (2, 3)
    assert (verdict.out + failure.err).replace("\n", "").isprintable()
    assert json.loads(cli("check", "-", "--json", stdin=recording(report)).out)["nodes"][0]["node"] == "gpu\x9b7"
