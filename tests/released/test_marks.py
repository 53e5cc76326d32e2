"""With no database, today's controller rebuilds findings from the marks that a release left in real schedulers."""

import json
import re

import pytest

from tests.clusters.slurm import Slurm
from tests.released import observe
from tests.released.product import read_json
from tests.released.schema import missing_paths

pytestmark = pytest.mark.servers

MARKED = ("rule", "scope", "subject", "severity", "action", "opened")


def assert_rebuilt(product, marks):
    """Returns the incident keys in the marks."""
    nodes = product.nodes()
    for name, mark in marks.items():
        # A node that was out before the database was lost may also get a ticket which says so.
        shown = [one for one in nodes[name]["findings"] if one["rule"] != "stalled"]
        assert [[one[key] for key in MARKED] for one in shown] == [
            [one[key] for key in MARKED] for one in mark["findings"]
        ], name
    return {one.get("incident") for mark in marks.values() for one in mark["findings"]}


def assert_paged_under_an_old_key(product, incidents):
    # The page may be resolved again at once: its nodes are out and empty, so it is handed over to a ticket.
    pages = product.notifiers.pager.pages
    product.wait(lambda: {page["dedup_key"] for page in pages} & incidents, "a page with an old incident's key")


def test_kubernetes_marks_are_rebuilt_and_lifted(product, release, kubernetes):
    nodes = {node["metadata"]["name"]: node for node in read_json(release / "kubernetes-marks.json")}
    records = {name: json.loads(node["metadata"]["annotations"]["healthguard/record"]) for name, node in nodes.items()}
    today = observe.on_kubernetes_marks(product, kubernetes)
    for name, paths in read_json(release / "kubernetes-interface.json").items():
        assert missing_paths(paths, today[name]) == [], name

    incidents = assert_rebuilt(product, {name: record["mark"] for name, record in records.items()})
    assert_paged_under_an_old_key(product, incidents)
    assert {name: kubernetes.node(name)["spec"] for name in nodes} == {
        name: node["spec"] for name, node in nodes.items()
    }

    product.ask("/v1/release", {"nodes": ",".join(nodes)})
    product.wait(lambda: not any(kubernetes.node(name)["spec"] for name in nodes), "the taints and cordons to go")


def test_slurm_marks_and_a_nodes_own_drain_are_rebuilt_and_lifted(product, release, tmp_path):
    released = read_json(release / "slurm-marks.json")
    with Slurm(tmp_path / "slurm", nodes=len(released["nodes"])) as slurm:
        # A boot after the fault would be a repair. So the marks' times follow the boot time of this machine.
        later = slurm.boot_time("n1") - released["boot_time"]
        text = re.sub(r'(?<=opened\\":)\d+', lambda time: str(int(time[0]) + later), json.dumps(released["nodes"]))
        nodes, marks = json.loads(text), {}
        for name, node in nodes.items():
            fields = [f"{key}={node[key]}" for key in ("weight", "comment", "extra", "reason") if node[key]]
            slurm.scontrol("update", f"nodename={name}", *fields, *["state=drain"] * node["drained"])
            marks[name] = json.JSONDecoder().raw_decode(re.split('"mark":', node["comment"] + node["extra"])[1])[0]
        assert "gate" in marks["n3"]["boots"], "n3 was drained by its prolog"
        product.set_clock(observe.story_ended(release) + later + 30)
        observe.start_on_marks(product, {"type": "slurm", "via": "scontrol", "conf": str(slurm.conf)})

        assert_paged_under_an_old_key(product, assert_rebuilt(product, marks))
        for name, node in nodes.items():
            now = observe.slurm_fields(slurm, name)
            assert (now["drained"], now["weight"]) == (node["drained"], node["weight"]), name

        def lifted():
            return not any(one.drained or "healthguard" in one.comment + one.extra for one in slurm.nodes().values())

        product.ask("/v1/release", {"nodes": ",".join(nodes)})
        product.wait(lifted, "the marks to go")
        assert (slurm.node("n1").extra, slurm.node("n4").weight) == ("someone else's", 7)
        answer = json.loads(product.output("adopt", "--reason-prefix", "NHC:", "--json"))
        assert answer["entry"]["reason_prefix"] == "NHC:"
