import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.adapters.schedulers.slurm.commands import runs_for
from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate


def split(line):
    """As scontrol splits a line of its input: each kind of quote toggles by itself, and both stay in the word."""
    words, inside = [""], set()
    for letter in line:
        inside ^= {letter} & {'"', "'"}
        if letter.isspace() and not inside:
            words.append("")
        else:
            words[-1] += letter
    return words


def commands(run):
    if run.args:
        return [[word.decode() for word in run.args]]
    lines = run.input.decode().split("\n")[:-1]
    assert all(line.isascii() and line.isprintable() and len(line) < 4095 for line in lines)
    return [split(line) for line in lines]


PIECES = ['"', "'", " ", "\n", "\t", "\\", "a", "é", " State=DOWN ", "\nshutdown\n", "x" * 3000]
text = st.none() | st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@given(st.lists(st.builds(NodeUpdate, state=st.just("DRAIN"), reason=text, comment=text, extra=text), max_size=6))
def test_text_never_adds_a_key_or_a_command(updates):
    wanted = {f"n{number}": update for number, update in enumerate(updates)}
    sent = {}
    for run in runs_for(wanted):
        for verb, *words in commands(run):
            pairs = [word.split("=", 1) for word in words]
            fields = {key.lower(): value for key, value in pairs}
            assert verb == "update" and len(fields) == len(pairs)
            if "reason" in fields:
                fields["reason"] = fields["reason"][1:-1]
            names = fields.pop("nodename").split(",")
            sent |= dict.fromkeys(names, NodeUpdate(**fields))
    assert sent == wanted


def test_identical_updates_share_a_command():
    (run,) = runs_for({name: NodeUpdate(state="UNDRAIN", extra="") for name in ("n1", "n2", "n3")})
    assert run.args == [b"update", b"NodeName=n1,n2,n3", b"State=UNDRAIN", b"Extra="]


@pytest.mark.parametrize("name", ["ALL", "n[1-4]", "n1,n2", "n1 State=DOWN", "", "-h"])
def test_a_name_means_one_node(name):
    with pytest.raises(ValueError, match="one node"):
        runs_for({name: NodeUpdate(state="DRAIN", reason="x")})
