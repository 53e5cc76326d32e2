import csv
import io

import msgspec
import pytest
from msgspec.structs import replace

from healthguard.controller.http.access.tokens import Role
from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.features.inventory.query import inventory_node
from healthguard.features.inventory.schema import Inventory
from healthguard.model.report import MigSlice, Report
from healthguard.model.scheduling import NodeView
from tests.cli.test_status import controller, token  # noqa: F401
from tests.rules.rig import START, builtin, gpu, port


def inventory_of(*reports, **view):
    core = Core(builtin(), CoreOptions(), START)
    for report in reports:
        node = core._engine.ingest(report, START)
        core.step(START)
    core._planner.views[node.key] = {"slurm": NodeView(name=node.name, **view)}
    return inventory_node(core.queries, node.key)


@pytest.fixture
def changed_node(monkeypatch):
    first = Report("n1", "a", gpus=[replace(gpu(n), serial=f"S{n}") for n in range(3)], ports=[port(0), port(1)])
    gpus = [replace(gpu(0), uuid="GPU-new", serial="=cmd()", vbios="\t@x"), gpu(1)]
    node = inventory_of(first, Report("n1", "b", gpus=gpus, ports=[port(0)], versions={"driver": "580.1"}), gpus=3)
    monkeypatch.setattr("healthguard.terminal.client.ask", lambda *_, **__: msgspec.json.encode(Inventory([node])))


def test_the_table_tells_what_changed(cli, changed_node):
    out = cli("inventory").out
    for words in ("2 x NVIDIA H100", "580.1", "2 missing; slurm offers 3, and the node has 2", "by GPU-new"):
        assert words in out


def test_csv_has_a_row_for_each_part_and_no_formula(cli, changed_node):
    rows = list(csv.DictReader(io.StringIO(cli("inventory", "--csv").out)))
    assert [(row["uuid"] or row["name"], row["state"], row["serial"]) for row in rows] == [
        ("GPU-new", "present", "'=cmd()"),
        ("GPU-1", "present", "S1"),
        ("GPU-2", "missing", "S2"),
        ("mlx5_0/1", "present", ""),
        ("mlx5_1/1", "missing", ""),
        ("GPU-0", "replaced", "S0"),
    ]
    assert (rows[0]["vbios"], rows[-1]["replaced_by_serial"]) == ("'@x", "'=cmd()")
    assert "not both" in cli("inventory", "--csv", "--json").err


@pytest.mark.parametrize(
    ("slices", "view", "differs"),
    [
        (None, {"gpus": 2}, False),
        (None, {"gpus": 4}, True),
        (None, {"gpus": None}, True),
        (3, {"gpus": 4}, False),
        (3, {"gpus": 3}, True),
        (None, {"gpus": 8, "labels": {"nvidia.com/gpu.replicas": "4"}}, False),
        (None, {"gpus": 4, "labels": {"nvidia.com/gpu.replicas": "4"}}, True),
        (None, {"gpus": 14, "labels": {"nvidia.com/mig.config": "all-1g.10gb"}}, False),
    ],
)
def test_mig_and_time_slicing_are_no_mismatch(slices, view, differs):
    gpus = [gpu(0), replace(gpu(1), mig=slices and [MigSlice(n) for n in range(slices)])]
    assert inventory_of(Report("n1", gpus=gpus), **view).schedulers["slurm"].differs is differs


@pytest.mark.parametrize("role", Role)
def test_a_real_controller_answers_operators_and_viewers(cli, write, controller, role):  # noqa: F811
    result = cli("inventory", "--controller", controller, "--token-file", write("t", token(role)), "--json")
    if role is Role.NODE:
        assert (result.code, "403" in result.err) == (1, True)
    else:
        assert [(node["node"], node["gpu_count"]) for node in result.json["nodes"]] == [(f"gpu{n}", 1) for n in "123"]
