"""The choice of pyslurm and its workers, with a module that plays its part. The real one is in test_real_slurm.py."""

import asyncio
import importlib.util
import json
import os
import sys

import pytest
from structlog.testing import capture_logs

from healthguard.adapters.schedulers.slurm.nodes import NoAnswerError, NodeUpdate, SlurmError, SlurmNode, Transport
from healthguard.adapters.schedulers.slurm.pyslurm import Pyslurm, PyslurmWorkers
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.model.errors import UserError
from tests.schedulers.slurm.support import until

MODULE = """
import json, os, pathlib, time
here = pathlib.Path(__file__).parent
__version__ = "24.5.1"
print("noise from libslurm")

class RPCError(Exception):
    pass

class Node:
    state, weight, partitions, available_features, boot_time = "IDLE", 1, [], [], 0
    reason, comment, extra = None, "from pyslurm", None

    def __init__(self, name=None, **fields):
        self.name, self.fields = name, fields
        self.configured_gres = {"gpu": 3090 if name == "n2" else 4}

    load = classmethod(lambda cls, name: cls(name))

    def modify(self, changes):
        if self.name == "hangs":
            (here / "pid").write_text(str(os.getpid()))
            time.sleep(600)
        if self.name == "crashes":
            os.kill(os.getpid(), 9)
        if self.name == "refused":
            raise RPCError("Invalid node name specified")
        (here / self.name).write_text(json.dumps(changes.fields))

class Nodes:
    load = staticmethod(lambda: {name: Node(name) for name in ("n1", "n2")})
"""
SHOWN = {
    name: SlurmNode(name, frozenset({"IDLE"}), gres=gres, comment="from scontrol")
    for name, gres in {"n1": "gpu:4(S:0)", "n2": "gpu:3090:4"}.items()
}
DRAIN = NodeUpdate(state="DRAIN", reason="hot")


class Beside(Transport):
    def __init__(self):
        self.written = {}

    async def read(self, names=None):
        return {name: node for name, node in SHOWN.items() if names is None or name in names}

    async def write(self, updates):
        self.written |= updates
        return {}

    async def close(self):
        pass


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    (tmp_path / "pyslurm.py").write_text(MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    program = tmp_path / "scontrol"
    program.write_text('#!/bin/sh\necho "SLURM_VERSION           = 24.05.8"\n')
    program.chmod(0o755)
    return program


@pytest.fixture
def beside():
    return Beside()


@pytest.fixture
async def connect(scontrol, beside):
    made = []

    def connect(optional=True, timeout=30):
        made.append(Pyslurm(PyslurmWorkers(str(scontrol), None, timeout), beside, optional))
        return made[-1]

    yield connect
    for transport in made:
        await transport.close()


def test_only_an_installed_pyslurm_is_tried_and_it_is_not_imported_here(scontrol, monkeypatch):
    def transport(via):
        return SlurmSettings(type="slurm", via=via, scontrol=str(scontrol)).transport()

    assert [type(transport(via)) for via in ("auto", "pyslurm", "scontrol")] == [Pyslurm, Pyslurm, Scontrol]
    assert "pyslurm" not in sys.modules
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with capture_logs() as logs:
        assert isinstance(transport("auto"), Scontrol)
    assert [(line["via"], line["cause"]) for line in logs] == [("scontrol", "pyslurm is not installed")]
    with pytest.raises(UserError, match="needs pyslurm"):
        transport("pyslurm")


async def test_a_matching_pyslurm_is_used_for_the_nodes_whose_gpus_it_counts_right(connect):
    transport = connect()
    assert await transport.read() == SHOWN
    nodes = await transport.read()
    assert (nodes["n1"].comment, nodes["n2"]) == ("from pyslurm", SHOWN["n2"])
    assert await transport.read(["n1"]) == {"n1": nodes["n1"]}


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (MODULE.replace("24.5.1", "25.11.2"), "built for Slurm 25.11, and the cluster runs 24.05"),
        (MODULE + "slurm_api_version = lambda: (23, 2, 7)", "built for Slurm 23.02"),
        (MODULE + "del Nodes", "too old"),
        ("raise ImportError('libslurmfull.so is missing')", "does not import: libslurmfull"),
        ("import os; os._exit(1)", "status 1"),
    ],
    ids=["newer", "older headers", "old API", "no library", "fatal"],
)
async def test_auto_leaves_a_pyslurm_that_does_not_fit_and_an_explicit_choice_fails(connect, tmp_path, module, cause):
    (tmp_path / "pyslurm.py").write_text(module)
    transport = connect()
    assert [await transport.read(), await transport.read()] == [SHOWN, SHOWN]
    with pytest.raises(SlurmError, match=cause):
        await connect(optional=False).read()


async def test_the_choice_waits_while_slurmctld_is_down(connect, scontrol, tmp_path):
    working, transport = scontrol.read_text(), connect()
    scontrol.write_text("#!/bin/sh\necho Unable to contact slurm controller >&2; exit 1\n")
    with pytest.raises(SlurmError, match="Unable to contact"):
        await transport.read()
    scontrol.write_text(working)
    assert await transport.write({"n1": DRAIN}) == {} and (tmp_path / "n1").exists()


async def test_what_pyslurm_cannot_send_goes_through_scontrol(connect, beside, tmp_path):
    others = {"a": NodeUpdate(extra=""), "b": NodeUpdate(weight=0), "c": NodeUpdate(comment="\udcff"), "n[1-2]": DRAIN}
    complaints = await connect().write({"refused": DRAIN, "n1": DRAIN, **others})
    assert complaints == {"refused": "pyslurm failed: Invalid node name specified"}
    assert json.loads((tmp_path / "n1").read_text()) == {"state": "DRAIN", "reason": "hot"}
    assert beside.written == others


async def test_a_crash_costs_one_call_or_with_auto_nothing(connect, beside):
    transport = connect(optional=False)
    assert "signal 9" in (await transport.write({"crashes": DRAIN}))["crashes"]
    assert await transport.write({"n1": DRAIN}) == {} and not beside.written
    assert await connect().write({"crashes": DRAIN}) == {} and beside.written == {"crashes": DRAIN}


async def test_a_blocked_call_delays_no_other_and_leaves_no_process(connect, tmp_path):
    transport, pid = connect(timeout=600), tmp_path / "pid"
    blocked = asyncio.create_task(transport.write({"hangs": DRAIN}))
    await until(lambda: pid.exists() and pid.read_text())
    assert await transport.write({"n1": DRAIN}) == {} and not blocked.done()
    blocked.cancel()
    with pytest.raises(asyncio.CancelledError):
        await blocked
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


async def test_a_blocked_call_times_out(scontrol):
    with pytest.raises(NoAnswerError, match="no answer within"):
        await PyslurmWorkers(str(scontrol), None, 0.3).call("write", {"hangs": {}})
