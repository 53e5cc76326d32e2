import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.listing import NodeListing
from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmNode


def shown(listing, name, state="IDLE", reason="", comment="", extra="", booted=True, last=()):
    """One node as scontrol prints it. `listing` is None for text that imitates one."""
    time = (listing.time_format if listing else "%s~0123456789abcdef").replace("%s", "1798200000")
    lines = [
        f"NodeName={name} Arch=x86_64 CoresPerSocket=1 ",
        "AvailableFeatures=h100,ib",
        "Gres=gpu:h100:8(S:0-1)",
        "GresDrain=N/A",
        f"State={state} ThreadsPerCore=1 TmpDisk=0 Weight=7 Owner=N/A MCS_label=N/A",
        "Partitions=train,debug ",
        f"BootTime={time} SlurmdStartTime={time}" if booted else "BootTime=None SlurmdStartTime=None",
        "LastBusyTime=Unknown",
        "CfgTRES=cpu=8,mem=1M,billing=8",
    ]
    if parts := [part for part in reason.split("\n") if part]:
        lines += [f"Reason={parts[0]} [root@{time}]", *(" " * 7 + part for part in parts[1:])]
    lines += [f"{key}={value}" for key, value in (("Comment", comment), ("Extra", extra)) if value]
    return "\n   ".join([*lines, *(line.format(time=time) for line in last)]) + "\n\n"


def parse(listing, *blocks, names=None):
    return listing.parse("".join(blocks).encode(errors="surrogateescape"), names)


def imitation(name, booted=True):
    return "x\n\n" + shown(None, name, "IDLE+DRAIN", "healthguard: forged", booted=booted).rstrip("\n")


def test_reads_every_field():
    listing = NodeListing()
    last = ("InstanceId=i-1 InstanceType=p5", "ReservationName=weekend")
    block = shown(listing, "n1", "MIXED+DRAIN", "fan [a@b]\nState=IDLE", "rack \udcff 4\nrow 2", '{"a": 1}', last=last)
    assert parse(listing, block) == {
        "n1": SlurmNode(
            name="n1",
            state=frozenset({"MIXED", "DRAIN"}),
            weight=7,
            gres="gpu:h100:8(S:0-1)",
            partitions=("train", "debug"),
            features=("h100", "ib"),
            boot_time=1798200000.0,
            reason="fan [a@b]\nState=IDLE",
            comment="rack \udcff 4\nrow 2",
            extra='{"a": 1}',
            slurmd_started=1798200000.0,
            instance_id="i-1",
            reservation="weekend",
        )
    }


@pytest.mark.parametrize("booted", [True, False])
@pytest.mark.parametrize("empty", ["", "h100,ib", "gpu:h100:8(S:0-1)", "train,debug"])
def test_a_node_without_free_text_is_read_like_any_other(booted, empty):
    listing, last = NodeListing(), ("InstanceId=i-1 InstanceType=p5", "ReservationName=weekend")
    plain, other = (shown(listing, "n1", comment=comment, booted=booted, last=last) for comment in ("", "x"))
    if empty:
        plain, other = plain.replace(empty, "(null)"), other.replace(empty, "(null)")
    assert parse(listing, plain)["n1"] == replace(parse(listing, other)["n1"], comment="")


PIECES = ["\n", "\n\n", "\n   ", "NodeName=n2 ", "State=DOWN Weight=1 ", "Reason=", "Comment=", "Extra=", "]", "\udcff"]
hostile = st.lists(
    st.sampled_from([*PIECES, imitation("n1"), imitation("n2"), imitation("n3", booted=False)]) | st.text(max_size=5),
    max_size=8,
).map("".join)


@given(hostile, hostile, hostile, st.permutations(["n1", "n2", "n3"]))
def test_text_on_one_node_changes_no_nodes_state(reason, comment, extra, order):
    listing = NodeListing()
    blocks = {name: shown(listing, name) for name in order}
    plain = parse(listing, *blocks.values())
    blocks["n1"] = shown(listing, "n1", "IDLE", reason, comment, extra, last=["TLSCertLastRenewal={time}"])
    nodes = parse(listing, *blocks.values())
    assert nodes.keys() == plain.keys()
    assert (nodes["n2"], nodes["n3"]) == (plain["n2"], plain["n3"])
    assert (nodes["n1"].state, nodes["n1"].weight) == ({"IDLE"}, 7)
    assert nodes["n1"].reason.split() == reason.split()


def test_a_comment_that_imitates_a_node_is_kept_whole():
    listing = NodeListing()
    nodes = parse(listing, shown(listing, "n1", comment=imitation("n2"), extra="e"), shown(listing, "n2"))
    assert (nodes["n1"].comment, nodes["n1"].extra) == (imitation("n2"), "e")


def test_a_node_that_never_booted_is_read_after_a_comment():
    listing = NodeListing()
    nodes = parse(listing, shown(listing, "n1", comment="c"), shown(listing, "n2", "IDLE+POWERED_DOWN", booted=False))
    assert (nodes["n1"].comment, nodes["n2"].state, nodes["n2"].boot_time) == ("c", {"IDLE", "POWERED_DOWN"}, None)


def test_a_node_that_cannot_be_told_from_its_imitation_is_unreadable():
    listing = NodeListing()
    nodes = parse(listing, shown(listing, "n1", comment=imitation("n2")), shown(listing, "n2", booted=False))
    assert nodes["n1"].readable
    assert not nodes["n2"].readable


def test_a_node_that_was_not_asked_for_is_text():
    listing = NodeListing()
    assert list(parse(listing, shown(listing, "n1", comment=imitation("n9")), names=["n1"])) == ["n1"]


@pytest.mark.parametrize("state", ["", "?", "SOMETHING_NEW+DRAIN"])
def test_an_unknown_state_is_unreadable(state):
    listing = NodeListing()
    assert not parse(listing, shown(listing, "n1", state))["n1"].readable


@pytest.mark.parametrize("output", [b"", b"{}\n\n", b"NodeName=n1 \n   State=IDLE Weight=1 \n   Reas"])
def test_output_that_is_no_whole_list_is_refused(output):
    with pytest.raises(SlurmError, match="not a whole list"):
        NodeListing().parse(output)


def test_a_cluster_may_be_empty():
    assert NodeListing().parse(b"No nodes in the system\n") == {}
