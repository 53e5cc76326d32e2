import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.adapters.formats.saved import parse_saved
from tests.cli.saved_texts import FAILED, csv, gathered, ibstat, labelled, links, query, xid
from tests.cli.support import scrape

NO_ROUTE = "ssh: connect to host gpu4 port 22: No route to host\n"
SICK = [csv(2), query(2), xid(79), xid(79, "").lstrip(), scrape("pod-x", ECC_DBE_VOL_TOTAL=1), FAILED]


def states(cli, text, *arguments):
    result = cli("check", "-", "--json", *arguments, stdin=text)
    return result.code, {node["node"]: node["state"] for node in result.json["nodes"]}


@pytest.mark.parametrize("sick", [*SICK, json.dumps({"node": "x", "events": [{"code": 79}]})])
def test_any_format_is_read_for_each_host(cli, sick):
    text = labelled("gpu1", query()) + labelled("gpu2", sick) + labelled("10.0.0.3", scrape("pod-y"))
    assert states(cli, text) == (2, {"gpu1": "healthy", "gpu2": "unhealthy", "10.0.0.3": "healthy"})


@given(st.lists(st.sampled_from([*SICK, csv(), links(2), ibstat()]), min_size=1, max_size=4), st.randoms())
@settings(max_examples=30)
def test_the_order_of_the_hosts_lines_changes_nothing(texts, random):
    def read(text, node):
        reports = parse_saved(text, node, "f", {}).reports
        return [(one.gpus, one.ports, one.signals, [event.code for event in one.events]) for one in reports], reports

    queues = [labelled(f"gpu{n}", text).splitlines(keepends=True) for n, text in enumerate(texts)]
    turns = [queue for queue in queues for _ in queue]
    random.shuffle(turns)
    values, reports = read("".join(queue.pop(0) for queue in turns), "unnamed")
    for n, text in enumerate(texts):
        assert [own for own, one in zip(values, reports, strict=True) if one.node == f"gpu{n}"] == read(text, "n")[0]


@pytest.mark.parametrize(
    "text",
    [
        "".join(labelled(f"gpu{n}", csv(n // 3)) for n in (1, 2, 3))
        + labelled("gpu4", NO_ROUTE)
        + "pdsh@login: gpu4: ssh exited with exit code 255\npdsh@login: gpu5: command timeout\n",
        labelled("gpu4", NO_ROUTE)
        + gathered("gpu[1-2] (2)", csv())
        + gathered("gpu3", csv(1))
        + "clush: gpu4: exited with exit code 255\nclush: gpu5: command timeout\n",
        gathered("gpu[1-2]", csv(), 16)
        + gathered("gpu3", csv(1), 16)
        + gathered("pdsh@login", "gpu4: ssh exited with exit code 255\ngpu5: connect: timed out\n", 16),
        labelled("gpu[1-3]", csv().rpartition("1, 47")[0])
        + "gpu[1-2]: 1, 47, 0\ngpu3: 1, 47, 1\nclush: gpu[4-5] (2): command timeout\n",
        "\x1b[94mgpu5: \x1b[0mbash: nvidia-smi: command not found\ngpu4: Last login: today\n"
        + labelled("gpu1,gpu2", "Warning: Permanently added 'gpu' to the list of known hosts.\n" + csv())
        + labelled("gpu3", csv(1)),
    ],
    ids=["pdsh", "clush -b", "dshbak -c", "clush -bL", "noise"],
)
def test_a_host_that_did_not_answer_is_unknown_and_hides_nothing(cli, text):
    expected = {"gpu1": "healthy", "gpu2": "healthy", "gpu3": "unhealthy", "gpu4": "unknown", "gpu5": "unknown"}
    assert states(cli, text) == (2, expected)
    assert states(cli, text, "--node", "gpu1") == (0, {"gpu1": "healthy"})
    assert states(cli, text, "--node", "gpu4") == (3, {"gpu4": "unknown"})


def test_the_cause_is_the_hosts_own_line(cli):
    text = labelled("gpu1", csv()) + labelled("gpu4", NO_ROUTE) + "pdsh@login: gpu4: ssh exited with exit code 255\n"
    result = cli("check", "-", "--json", stdin=text)
    assert result.code == 3
    assert result.json["nodes"][1]["unread"] == [{"file": "standard input", "line": 4, "cause": NO_ROUTE.strip()}]


def test_node_does_not_lend_one_hosts_verdict_to_a_silent_one(cli):
    text = labelled("gpu1", csv(1)) + "clush: gpu2: command timeout\n"
    assert states(cli, text, "--node", "gpu2") == (3, {"gpu2": "unknown"})


@pytest.mark.parametrize(
    ("error", "state"), [("ssh exited with exit code 1", "healthy"), ("command timeout", "unknown")]
)
def test_output_that_ended_early_is_not_healthy_but_greps_exit_code_is_no_error(cli, error, state):
    assert states(cli, labelled("gpu1", csv()) + f"pdsh@login: gpu1: {error}\n")[1] == {"gpu1": state}


def test_sruns_tasks_take_the_names_that_are_known(cli):
    text = labelled(" 0", csv()) + labelled(" 1", scrape("gpu8")) + labelled("10", FAILED)
    text += "srun: error: gpu9: task 10: Exited with exit code 9\n"
    assert states(cli, text) == (2, {"task-0": "healthy", "gpu8": "healthy", "gpu9": "unhealthy"})


def test_several_commands_for_the_same_hosts(cli):
    columns = "index,ecc.errors.uncorrected.volatile.total"
    text = f"me@login:~$ pdsh -w gpu[1-2] nvidia-smi --query-gpu={columns} --format=csv,noheader | dshbak -c\n"
    text += gathered("gpu1", "0, 0\n", 16) + gathered("gpu2", "0, 4\n", 16)
    text += "me@login:~$ pdsh -w gpu[1-3] dmesg\n" + labelled("gpu3", xid(92)) + "me@login:~$ \n"
    assert states(cli, text) == (2, {"gpu1": "healthy", "gpu2": "unhealthy", "gpu3": "degraded"})


@pytest.mark.parametrize(
    "text",
    [
        "NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n" + xid(79, "").lstrip(),
        "eth0: link up\nib0: link up\nata1: SATA link down\n" + xid(79, "").lstrip(),
        xid(79, "kernel:") * 2,
        "Error: " + FAILED + xid(79),
    ],
)
def test_a_word_before_a_colon_is_no_host(cli, text):
    assert states(cli, text) == (2, {"unnamed": "unhealthy"})


def test_a_hostlist_cannot_use_up_the_memory(cli):
    result = cli("check", "-", stdin=labelled("gpu[1-99999999]", csv()))
    assert (result.code, result.err) == (3, "standard input: it names more than 32,768 hosts\n")


def test_many_nodes_are_shown_worst_first_and_folded(cli):
    text = gathered("gpu[01-20] (20)", csv()) + gathered("gpu[21-22] (2)", csv(5))
    text += "".join(labelled(f"gpu{n}", NO_ROUTE.replace("gpu4", f"gpu{n}")) for n in (23, 24))
    text = text[text.index("gpu23: ") :] + text[: text.index("gpu23: ")]
    out = cli("check", "-", stdin=text).out
    assert out.split("\n\n")[0] == "24 nodes: 2 unhealthy, 2 unknown, 20 healthy"
    assert [line for line in out.split("\n\n")[1].split("\n") if not line.startswith(" ")] == [
        "gpu[21-22]: UNHEALTHY (2 GPUs)",
        "gpu[23-24]: UNKNOWN (no readings)",
        "gpu[01-20]: HEALTHY (2 GPUs)",
    ]
    assert out.count("What to do about") == out.count("Not shown") == out.count("No route") == 1


def test_commands_that_a_script_prints_stay_with_their_hosts(cli):
    text = "".join(gathered(f"gpu{n}", f"+ nvidia-smi -q\n{query(n)}+ ibstat\n{ibstat()}") for n in (1, 0))
    assert states(cli, text) == (2, {"gpu0": "healthy", "gpu1": "unhealthy"})


def test_letter_case_does_not_make_another_host(cli):
    assert states(cli, labelled("gpu1", csv(1)).replace("gpu1", "GPU1", 1)) == (2, {"GPU1": "unhealthy"})


def test_pdsh_through_a_head_node(cli):
    text = labelled("gpu2", labelled("gpu1", csv(1)) + labelled("gpu2", csv()))
    text += "pdsh@login: head2: command timeout\n"
    assert states(cli, text) == (2, {"gpu1": "unhealthy", "gpu2": "healthy", "head2": "unknown"})


@pytest.mark.parametrize(
    ("worked", "failed", "silent"),
    [
        ("{} | CHANGED | rc=0 >>", "{} | FAILED | rc=9 >>", '{} | UNREACHABLE! => {{\n    "msg": "No route"\n}}'),
        (
            "[1] 04:05:06 [SUCCESS] root@{}:22",
            "[2] 04:05:06 [FAILURE] {} Exited with error code 9",
            "[3] 04:05:36 [FAILURE] {} Timed out, Killed by signal 9",
        ),
    ],
    ids=["ansible", "pssh"],
)
@pytest.mark.parametrize("sick", SICK[:3])
def test_a_status_line_starts_each_hosts_output(cli, worked, failed, silent, sick):
    parts = [worked.format("a1"), sick, worked.format("a2"), csv(), failed.format("a3"), FAILED, silent.format("a4")]
    expected = {"a1": "unhealthy", "a2": "healthy", "a3": "unhealthy", "a4": "unknown"}
    assert states(cli, "\n".join(["[me@login ~]$ ./ask-all", *parts, "[me@login ~]$ "])) == (2, expected)
