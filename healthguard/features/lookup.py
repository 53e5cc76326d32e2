"""Finds a node by the name that a person typed, and suggests similar names."""

import difflib
from collections.abc import Iterable

from healthguard.core.queries import Queries
from healthguard.core.queries.values import NodeSnapshot
from healthguard.model.errors import UserError
from healthguard.model.hosts import normal, short
from healthguard.model.text import one_line

MAX_SUGGESTIONS = 3
MAX_COMPARED = 200


def find_node(queries: Queries, name: str, now: float) -> NodeSnapshot:
    """Raises UserError if no such node is present."""
    if (node := queries.find_node(name, now)) and node.present:
        return node
    if node:
        raise UserError(f"'{node.name}' has left its scheduler; `healthguard evidence` still has its history")
    similar = similar_hosts(name, queries.node_names())
    hint = f"; did you mean {' or '.join(similar)}?" if similar else ""
    raise UserError(f"no node is called '{one_line(name, 100)}'{hint}")


def similar_hosts(name: str, hosts: Iterable[str]) -> list[str]:
    """Like `similar_names`, but it ignores case and domains."""
    by_short: dict[str, list[str]] = {}
    for host in hosts:
        by_short.setdefault(short(normal(host)), []).append(host)
    return [host for one in similar_names(short(normal(name)), by_short) for host in by_short[one]][:MAX_SUGGESTIONS]


def similar_names(wanted: str, names: Iterable[str]) -> list[str]:
    wanted = wanted[:100]
    # difflib is too slow for a whole fleet, so it gets only the names that share the most pairs of letters.
    pairs = {wanted[start : start + 2] for start in range(len(wanted) - 1)}
    likely = sorted(names, key=lambda other: -sum(pair in other for pair in pairs))[:MAX_COMPARED]
    return difflib.get_close_matches(wanted, likely, MAX_SUGGESTIONS)
