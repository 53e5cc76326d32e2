import gzip
import re
from itertools import permutations

import pytest

from tests.cli.saved_texts import BANNER, FAILED, bug_report, csv, ibstat, labelled, links, query, xid
from tests.cli.support import recording, scrape


def only_node(result):
    (node,) = result.json["nodes"]
    return node


def rules(node):
    return sorted(finding["rule"] for finding in node["findings"] + node["pending"])


@pytest.mark.parametrize("prompt", ["", "[root@gpu3 ~]# {}\n"])
@pytest.mark.parametrize("order", list(permutations(range(5)))[::40])
def test_each_commands_fault_is_found(cli, prompt, order):
    parts = [
        ("nvidia-smi --query-gpu=x --format=csv", "index, remapped_rows.failure\n0, No\n1, Yes\n"),
        ("nvidia-smi -q", query(1)),
        ("nvidia-smi nvlink -s", links(2)),
        ("ibstat", ibstat("Down")),
        ("dmesg", xid(92)),
    ]
    node = only_node(
        cli("check", "-", "--json", stdin="".join(prompt.format(parts[n][0]) + parts[n][1] for n in order))
    )
    assert (len(node["gpus"]), len(node["ports"]), node["unread"]) == (4, 1, [])
    assert rules(node) == ["degrading-xid", "nvlink-down", "port-down", "remap-failed", "uncorrectable-ecc"]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("$ ibstat\nbash: ibstat: command not found\n", "command not found"),
        ("$ dmesg\ndmesg: read kernel buffer failed: Operation not permitted\n", "not permitted"),
        ('$ curl localhost:9400/metrics\nDCGM_FI_DEV_GPU_TEMP{gpu="0"} hot\n', "hot"),
        ('$ cat reports.json\n{"node": "unnamed", "gpus": 3}\n', "not a report"),
    ],
)
@pytest.mark.parametrize(("errors", "code", "state"), [(0, 3, "unknown"), (1, 2, "unhealthy")])
def test_an_unreadable_part_is_named_and_hides_no_fault(cli, write, bad, cause, errors, code, state):
    write("paste", f"$ nvidia-smi --query-gpu=x --format=csv\n{csv(errors)}{bad}")
    result = cli("check", "paste", "--json")
    node = only_node(result)
    (problem,) = node["unread"]
    assert (result.code, node["state"], problem["file"]) == (code, state, "paste")
    assert problem["line"] in (5, 6)
    assert cause in problem["cause"]
    assert cause in result.err
    assert f"Not judged: paste:{problem['line']}: " in cli("check", "paste").out


@pytest.mark.parametrize(("log", "code"), [(xid(79), 2), (xid(92), 1), (BANNER, 3)])
@pytest.mark.parametrize("other", ["absent", "prose", "cut.gz"])
def test_an_unreadable_file_hides_no_fault_in_another(cli, write, other, log, code):
    write("prose", "Dear colleague,\n")
    write("cut.gz", gzip.compress(BANNER.encode())[:20])
    result = cli("check", other, write("log", log))
    assert result.code == code
    assert f"Not judged: {other}: " in result.out


def test_half_a_line_of_a_damaged_gzip_file_is_not_read(cli):
    packed = gzip.compress((xid(92) + xid(119)).encode(), compresslevel=0)
    node = only_node(cli("check", "-", "--json", stdin=packed[: packed.index(b"119") + 2]))
    assert ([event["code"] for event in node["events"]], node["unread"][0]["line"]) == ([92], 2)


@pytest.mark.parametrize(
    "text",
    [
        scrape(ECC_DBE_VOL_TOTAL=1) + 'DCGM_FI_DEV_POWER_USAGE{gpu="0\n',
        recording({"node": "gpu7", "events": [{"code": 79}]}, {"node": "gpu7"}) + '{"node": "gpu7", "gp\n',
    ],
)
def test_a_bad_line_hides_no_fault_in_the_others(cli, text):
    result = cli("check", "-", "--json", stdin=text)
    assert (result.code, [problem["line"] for problem in only_node(result)["unread"]]) == (2, [3])


@pytest.mark.parametrize("prompt", ["root@{}:~# ", "me@login:~$ ssh -o BatchMode=yes root@{} "])
def test_prompts_of_several_hosts_name_the_nodes(cli, prompt):
    text = "".join(f"{prompt.format(host)}nvidia-smi -q\n{query(errors)}" for host, errors in (("a1", 1), ("a2", 0)))
    nodes = cli("check", "-", "--json", stdin=text).json["nodes"]
    assert {node["node"]: node["state"] for node in nodes} == {"a1": "unhealthy", "a2": "healthy"}


def test_the_journal_of_an_earlier_boot_is_not_judged(cli):
    result = cli("check", "-", "--json", stdin=f"$ dmesg\n{BANNER}$ journalctl -k -b -1\n{xid(79)}")
    assert (result.code, [event["boot_id"] for event in only_node(result)["events"]]) == (0, ["boot -1"])


def test_a_log_beside_a_failure_of_nvidia_smi_is_read(cli):
    assert rules(only_node(cli("check", "-", "--json", stdin=FAILED + xid(79)))) == ["driver-failed", "fatal-xid"]


def test_colours_and_hard_spaces_change_nothing(cli):
    text = query(1).replace("    ", "\xa0" * 4).replace("Volatile", "\x1b[01;31mVolatile\x1b[m")
    assert rules(only_node(cli("check", "-", "--json", stdin=text))) == ["uncorrectable-ecc"]


def test_it_says_what_no_input_shows(cli, write):
    files = [write("query", query()), write("log", BANNER), write("links", links()), write("ports", ibstat())]
    gaps = [only_node(cli("check", *files[:count], "--json"))["not_shown"] for count in (1, 2, 4)]
    assert gaps[2] == ["remapped rows", "throttling"]
    assert gaps[1] == [*gaps[2], "links between GPUs", "network ports"]
    assert gaps[0] == ["Xids and other kernel messages", *gaps[1]]
    assert cli("check", "log").out.endswith("  Not shown by this input: GPU readings, network ports.\n")


@pytest.mark.parametrize(
    ("gpu", "word"),
    [
        ({"signals": {"throttle_power_brake": 1}}, "FAULT PENDING"),
        ({"signals": {"util": 0}, "jobs": [{"id": "7"}]}, "HEALTHY"),
    ],
)
def test_a_pending_fault_is_in_the_first_line_and_an_idle_job_is_not(cli, gpu, word):
    text = recording({"node": "gpu7", "gpus": [{"index": index, **gpu} for index in range(3)]})
    result = cli("check", "-", stdin=text)
    first, second = result.out.split("\n")[:2]
    assert (result.code, first) == (0, f"gpu7: {word} (3 GPUs)")
    assert second.startswith("  pending, if this lasts: ")
    assert ": GPUs 0, 1, 2: " in second
    assert only_node(cli("check", "-", "--json", stdin=text))["state"] == "healthy"


def test_ports_that_are_not_up_are_named(cli):
    out = cli("check", "-", stdin=ibstat("Down") + ibstat().replace("_4", "_5")).out
    assert out.startswith("unnamed: HEALTHY (2 ports, 1 of them not up)\n  Ports that are not up: mlx5_4/1\n")


def test_a_node_with_no_port_up_has_a_fault_pending(cli):
    node = only_node(cli("check", "-", "--json", stdin=ibstat("Down")))
    assert (rules(node), node["ports"][0]["signals"]) == (["port-down"], {"down": 1, "up": 0})


LIST = "".join(line for line in links().splitlines(keepends=True) if "Link" not in line)


@pytest.mark.parametrize(
    ("text", "first_line"),
    [
        (LIST, "HEALTHY (4 GPUs)"),
        (re.sub("GPU-[^)]+", "GPU-xxx", LIST), "HEALTHY (4 GPUs)"),
        (LIST + "Unable to determine the device handle for gpu 0000:18:00.0: Unknown Error\n", "UNHEALTHY (5 GPUs)"),
        (LIST + xid(79), "UNHEALTHY (4 GPUs, 1 kernel event)"),
        (re.sub(r"    Processes.*\n", "", query()), "HEALTHY (4 GPUs)"),
        ("$ nvidia-smi -q | grep -A1 Fabric\n    Fabric\n        State : In Progress\n", "FAULT PENDING (1 GPU)"),
    ],
)
def test_short_output_gets_a_verdict(cli, text, first_line):
    assert cli("check", "-", stdin=text).out.startswith(f"unnamed: {first_line}\n")


def table(*buses):
    row = "| {} Tesla T4 On | 00000000:{}:00.0 Off | 0 |\n| N/A 35C P8 9W / 70W | 0MiB / 15360MiB | 0% Default |\n"
    return "| NVIDIA-SMI 550.54 Driver Version: 550.54 |\n" + "".join(row.format(*one) for one in enumerate(buses))


@pytest.mark.parametrize(
    ("output", "code"), [(table("3B"), 3), ("Failed to initialize NVML: Unknown Error\n", 2)], ids=["fewer", "none"]
)
def test_what_a_container_does_not_see_is_no_fault_of_the_node(cli, output, code):
    commands = ("nvidia-smi", "docker run --gpus 1 ubuntu nvidia-smi")
    pastes = (f"{table('3B', '5E', '86')}ann@gpu3:~$ {command}\n{output}" for command in commands)
    assert [cli("check", "-", stdin=paste).code for paste in pastes] == [code, 0]


def test_each_fault_of_the_host_is_listed(cli):
    log = "[ 50.100000] EXT4-fs (md0): Remounting filesystem read-only\n"
    log += "[ 60.100000] EDAC MC1: 1 UE memory read error on DIMM_B2 (channel:1 slot:0)\n"
    out = cli("check", "-", stdin=log).out.partition("What to do")[0]
    assert "read-only" in out
    assert "memory" in out


def test_a_typing_error_or_a_command_that_worked_the_second_time_is_no_gap(cli):
    text = "$ dmseg\nbash: dmseg: command not found\n"
    text += "$ dmesg\ndmesg: read kernel buffer failed: Operation not permitted\n"
    assert cli("check", "-", stdin=f"{text}$ sudo dmesg\n{BANNER}").code == 0


@pytest.mark.parametrize(
    "wrap", [lambda log: bug_report(dmesg=BANNER + log), lambda log: labelled("gpu1", log), lambda log: query() + log]
)
def test_a_sites_own_kernel_message_is_found_in_any_input(cli, write, wrap):
    write("site.yaml", "kernel_messages: [{name: pump, pattern: 'pump: stopped', class: fatal, explanation: no water}]")
    result = cli(
        "check", "-", "--policy", "builtin", "--policy", "site.yaml", stdin=wrap("[ 5.000000] pump: stopped\n")
    )
    assert (result.code, "no water" in result.out) == (2, True)


def of_gpu(number, errors):
    return f"index, uuid, ecc.errors.uncorrected.volatile.total\n0, GPU-{number}, {errors}\n"


@pytest.mark.parametrize(
    ("first", "second", "states"),
    [
        (csv(2), csv(), {"gpu1": "unhealthy", "gpu2": "healthy"}),
        (table("3B").replace("| 0 |", "| 5 |"), table("3B"), {"gpu1": "unhealthy", "gpu2": "healthy"}),
        (of_gpu(1, 2), of_gpu(2, 0), {"gpu1": "unhealthy", "gpu2": "healthy"}),
        (of_gpu(1, 2), of_gpu(1, 0), {"unnamed": "healthy"}),
        (csv(2), "index, temperature.gpu, power.draw [W]\n0, 40, 70 W\n", {"unnamed": "unhealthy"}),
        (csv(), xid(79), {"unnamed": "unhealthy"}),
    ],
)
def test_a_file_for_each_node_hides_no_fault_of_an_earlier_one(cli, write, first, second, states):
    files = write("gpu1.txt", first), write("gpu2.txt", second)
    assert {node["node"]: node["state"] for node in cli("check", *files, "--json").json["nodes"]} == states
    assert only_node(cli("check", *files, "--json", "--node", "one"))["node"] == "one"


def test_the_xid_of_a_scrape_is_among_the_events(cli):
    node = only_node(cli("check", "-", "--json", stdin='DCGM_FI_DEV_XID_ERRORS{gpu="0"} 79\n'))
    assert [(event["kind"], event["code"]) for event in node["events"]] == [("xid", 79)]


def test_limits_alone_are_no_readings(cli):
    assert cli("check", "-", stdin='[{"gpu": 0, "limit": {"slowdown_edge_temperature": 100}}]').code == 3


@pytest.mark.parametrize(("word", "code"), [("fatal", 2), ("non-fatal", 0)])
def test_a_switch_error_that_is_called_fatal_is_never_benign(cli, word, code):
    line = f"[Feb 03 2026 04:05:06] [ERROR] [tid 7] detected NVSwitch {word} error 22013 on fid 0\n"
    assert cli("check", "-", stdin=line).code == code
