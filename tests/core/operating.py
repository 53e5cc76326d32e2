"""An operator at a `World`, and a fleet in racks."""

from healthguard.core.inputs import RunCommand
from healthguard.core.options import GroupLimit, Quota
from healthguard.model.commands import Command, CommandRequest
from tests.core.cluster import Cluster


def operate(world, verb, nodes=None, **fields):
    """Returns the outcome for each node."""
    done = world.apply(RunCommand(Command(verb), CommandRequest(nodes=nodes, **fields), "ana"))
    world.settle()
    queries = world.core.queries
    return {name: queries.command_effect(Command(verb), queries.node_key(name)).outcome for name in done.nodes}


def per_rack(max_out):
    return (GroupLimit("label rack", Quota.parse(max_out), label="rack"),)


def racked(size=3, racks="ab"):
    """Nodes a1, a2, ... in rack a, and so on."""
    cluster = Cluster("k8s", [f"{rack}{number}" for rack in racks for number in range(1, size + 1)])
    for name, node in cluster.nodes.items():
        node.labels = {"rack": name[0]}
    return cluster
