"""Host names: Slurm hostlists, and when two spellings name one machine."""

import re
from collections.abc import Iterable, Iterator

from healthguard.model.text import one_line

MAX_NODES = 131_072
"""The default of `limits.max_nodes`."""
MAX_HOSTS = 262_144
MAX_NAME = 253
_PART = re.compile(r"(?:[^,\[]++|\[[^\]]*+\]?)++")
_RANGES = re.compile(r"\[([^\]]*+)\]?")
_SPAN = re.compile(r"(\d++)-(\d++)")
_NUMBER = re.compile(r"\[[^\]]*+\]?|\d++")
_LAST_NUMBER = re.compile(r"(.*\d\D++)(\d++\D*+)")
_GRID = 128
"""ClusterShell takes minutes to fold thousands of scattered names with several numbers, such as ip-10-0-3-77."""
_HOSTLIST = re.compile(r"[\w.\-\[\],]+")
_PLAIN = re.compile(r"(?!.*[0-9]{10})[A-Za-z][A-Za-z0-9.\-]{0,252}")
"""A single name, which needs no parser. Each node's token has one, and after a restart all are read at once."""
_IPV4 = re.compile(r"\d+(\.\d+){3}")


def count(hostlist: str) -> int:
    """How many names any text would make, repeats included, without making them. It stops past MAX_HOSTS."""
    total = 0
    for part in _PART.findall(hostlist):
        names = 1
        for ranges in _RANGES.findall(part):
            spans = (_SPAN.fullmatch(span.strip()[:99]) for span in ranges.split(","))
            names = min(MAX_HOSTS + 1, names * sum(max(1, int(s[2]) - int(s[1]) + 1) if s else 1 for s in spans))
        if (total := total + names) > MAX_HOSTS:
            break
    return total


def expand(hostlist: str) -> list[str]:
    """The names in a hostlist such as `gpu[01-02],login`. Raises ValueError."""
    if _PLAIN.fullmatch(hostlist):
        return [hostlist]
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    pattern, shown = ",".join(part.strip() for part in hostlist.split(",")), one_line(hostlist, 200)
    # ClusterShell also has groups, wildcards and set operators, which Slurm would read differently.
    if not _HOSTLIST.fullmatch(pattern):
        raise ValueError(f"'{shown}' is not a hostlist; write names and ranges, such as gpu[01-08],gpu12")
    if count(pattern) > MAX_HOSTS:
        raise ValueError(f"the hostlist '{shown}' names more than {MAX_HOSTS} hosts")
    for part in _PART.findall(pattern):
        longest = _RANGES.sub(lambda ranges: max(re.split("[,-]", ranges[1]), key=len), part)
        if len(longest) > MAX_NAME or re.search(r"\d{41}", longest):
            raise ValueError(f"the hostlist '{shown}' has a name of over {MAX_NAME} characters, or 40 digits")
    parts = _PART.findall(pattern)
    scattered = sum(len(_NUMBER.findall(part)) > 1 for part in parts) > _GRID
    try:
        sets = [NodeSet(part, resolver=RESOLVER_NOGROUP) for part in (parts if scattered else [pattern])]
    except NodeSetException as error:
        raise ValueError(f"'{shown}' is not a hostlist: {one_line(str(error), 200)}") from None
    return list(dict.fromkeys(name for names in sets for name in names))


def fold(names: Iterable[str]) -> str:
    """Makes a hostlist of names. A name that no hostlist can hold is listed as it is."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    unique = sorted(set(names))
    plain = {name for name in unique if re.fullmatch(r"[\w.\-]+", name) and not re.search(r"\d{10}", name)}
    rows: dict[str, list[str]] = {}
    for name in sorted(plain):
        start = found[1] if (found := _LAST_NUMBER.fullmatch(name)) else ""
        rows.setdefault(start, []).append(name[len(start) :])
    if len(rows) <= _GRID:
        rows = {"": sorted(plain)} if plain else {}
    folded = [
        start + part
        for start, ends in rows.items()
        for part in _PART.findall(str(NodeSet.fromlist(ends, resolver=RESOLVER_NOGROUP)))
    ]
    return ",".join(folded + [name for name in unique if name not in plain])


def normal(name: str) -> str:
    """The form in which names are compared: lower case, without a final dot."""
    return name.strip().lower().rstrip(".")


def short(name: str) -> str:
    """The first label of a normal name. An address has no shorter form."""
    return name if "." in name and _IPV4.fullmatch(name) else name.partition(".")[0]


def same_host(one: str, other: str) -> bool:
    """Whether two normal names can be one machine: equal, or one is the other with more of its domain."""
    return one == other or (short(one) == short(other) and (one.startswith(other + ".") or other.startswith(one + ".")))


class HostSet:
    """The hosts of a hostlist, matched across letter case and domain."""

    def __init__(self, *hostlists: str) -> None:
        self.text = ",".join(hostlists)
        self._by_short: dict[str, list[str]] = {}
        for hostlist in hostlists:
            for name in map(normal, expand(hostlist)):
                self._by_short.setdefault(short(name), []).append(name)

    def matching(self, name: str) -> list[str]:
        """The members that can be the machine called `name`."""
        name = normal(name)
        return [member for member in self._by_short.get(short(name), ()) if same_host(member, name)]

    def __iter__(self) -> Iterator[str]:
        return (name for names in self._by_short.values() for name in names)

    def __contains__(self, name: str) -> bool:
        return bool(self.matching(name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostSet) and self._by_short == other._by_short

    def __hash__(self) -> int:
        return hash(frozenset(self._by_short))
