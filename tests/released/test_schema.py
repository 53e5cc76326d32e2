"""Stored JSON keeps its names, types and defaults. To rename an attribute, give it its old wire name."""

import ast
import gzip
import inspect
import json
import re

import msgspec

from tests.released import states
from tests.released.internals import STORED_TYPES
from tests.released.product import read_json
from tests.released.schema import describe_types, leaves


def test_no_stored_field_is_renamed_dropped_or_given_another_default(release):
    today = describe_types(STORED_TYPES)
    lost = {path: set(facts) - set(today.get(path, ())) for path, facts in read_json(release / "schema.json").items()}
    # A field that was required may get a default.
    assert {path: facts for path, facts in lost.items() if facts - {"required"}} == {}
    assert {path for path in lost if not any(one.startswith(path) for one in today)} == set()


def test_a_new_field_in_an_old_document_has_a_default(release):
    released = read_json(release / "schema.json")
    required = [path for path, facts in describe_types(STORED_TYPES).items() if "required" in facts]
    in_old_documents = [path for path in required if path.rpartition(".")[0] in released]
    assert [path for path in in_old_documents if "required" not in released.get(path, ())] == []


def stored_documents(release, folder):
    """Yields the name of each document's type, and the document."""
    state = states.restore(folder / "state", (release / "sqlite.sql").read_text())
    for (kind, key), document in states.documents(state).items():
        yield states.document_name(kind, key, STORED_TYPES), document
    for name, file in {"spool": "spool", "tasks": "tasks", "directive": "gate/directive"}.items():
        yield f"agent {name}", read_json(release / f"agent/{file}.json")
    for node in read_json(release / "kubernetes-marks.json"):
        yield "kubernetes mark", json.loads(node["metadata"]["annotations"]["healthguard/record"])
    for node in read_json(release / "slurm-marks.json")["nodes"].values():
        if node["extra"].startswith("{"):
            yield "slurm mark", json.loads(node["extra"])["healthguard"]
    for file in release.glob("recording/*"):
        for line in map(json.loads, gzip.decompress(file.read_bytes()).splitlines()):
            yield "recorded line" if "record" in line else "report", line


def values_of(document):
    """Sets are written in any order, so a value's place in its own list does not count."""
    return {(path[:-1] if path and isinstance(path[-1], int) else path, str(value)) for path, value in leaves(document)}


def test_each_document_is_read_and_written_again_with_nothing_lost(release, tmp_path):
    names = set()
    for name, document in stored_documents(release, tmp_path):
        written = msgspec.json.encode(msgspec.json.decode(json.dumps(document), type=STORED_TYPES[name]))
        assert values_of(document) - values_of(json.loads(written)) == set(), name
        names.add(name)
    pinned = {re.split(r"[.\[(]", path)[0] for path in read_json(release / "schema.json")}
    assert pinned - names == {"operation/pause"}, "only the PostgreSQL state is paused"


def stored_structs():
    """Each Struct that can be in a stored document, and each of its base classes."""
    found, queue = set(), list(msgspec.inspect.multi_type_info(list(STORED_TYPES.values())))
    for info in queue:
        if isinstance(info, msgspec.inspect.StructType):
            queue += [] if info.cls in found else [one.type for one in info.fields]
            found.update(base for base in info.cls.__mro__ if base.__module__.startswith("healthguard"))
        queue += [getattr(info, name) for name in ("type", "item_type", "value_type") if hasattr(info, name)]
        queue += [*getattr(info, "types", ()), *getattr(info, "item_types", ())]
    return found


def test_each_stored_field_gives_its_wire_name():
    """Then renaming an attribute cannot change what is stored."""
    structs = stored_structs()
    unnamed = [
        f"{struct.__name__}.{line.target.id}"
        for struct in structs
        for line in ast.parse(inspect.getsource(struct)).body[0].body
        if isinstance(line, ast.AnnAssign) and line.target.id in struct.__struct_fields__
        if not any(keyword.arg == "name" for keyword in getattr(line.value, "keywords", ()))
    ]
    assert len(structs) > 40 and unnamed == []
