"""Makes the fixtures of a release by running it: `python -m tests.released.make COMMIT [STEP...]`.

The steps are `sqlite`, `postgresql` and `results`; the default is all. They need the servers of `make servers`.
"""

import dataclasses
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
import venv
from contextlib import ExitStack
from pathlib import Path

from tests.clusters.kubernetes import Kubernetes
from tests.clusters.postgres import Postgres
from tests.clusters.slurm import Slurm
from tests.released import observe, states, story
from tests.released.product import HERE, ROOT, Product
from tests.released.schema import describe_types


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_lines(path, mapping):
    """JSON with one line for each key."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def check_out(commit, scratch):
    """Returns a Python that imports this commit, also in the isolated mode that the Slurm hooks use, and the code."""
    code, environment = scratch / "code", scratch / "venv"
    code.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, ".", ":!tests"], cwd=ROOT)
    subprocess.run(["tar", "-xC", code], input=archive, check=True)
    venv.create(environment, symlinks=True)
    paths = [code, *(path for path in sys.path if path.endswith("-packages")), ROOT]
    (next(environment.glob("lib/*/site-packages")) / "release.pth").write_text("\n".join(map(str, paths)))
    return environment / "bin/python", code


def play(database, out, scratch, release):
    """Plays the story on real servers, and keeps what the release has written."""
    folder = scratch / database
    folder.mkdir()
    with ExitStack() as stack:
        kubernetes = stack.enter_context(Kubernetes(scratch / f"{database}-kubernetes"))
        slurm = stack.enter_context(Slurm(scratch / f"{database}-slurm", nodes=6))
        state = folder / "state" if database == "sqlite" else stack.enter_context(Postgres()).database()
        product = stack.enter_context(Product(folder, *release))
        if database == "sqlite":
            story.prepare(product)
            shutil.copytree(folder, out / "site", dirs_exist_ok=True)
        shutil.copytree(out / "site", folder, dirs_exist_ok=True)
        story.Story(product, state, kubernetes, slurm, stack.enter_context(story.Queries())).play()
        (out / f"{database}.sql").write_text(states.dump(state))
        tickets = [dataclasses.asdict(one) | {"body": "", "comments": []} for one in product.notifiers.jira.tickets]
        write_json(out / f"{database}-tickets.json", tickets)
        if database != "sqlite":
            return
        fields = {name: observe.slurm_fields(slurm, name) for name in slurm.names[:5]}
        write_json(out / "slurm-marks.json", {"boot_time": slurm.boot_time("n1"), "nodes": fields})
        nodes = kubernetes.request("GET", "/api/v1/nodes")["items"]
        marks = [json.dumps(node) for node in nodes if node["metadata"].get("annotations")]
        (out / "kubernetes-marks.json").write_text("[\n" + ",\n".join(marks) + "\n]\n")
    for name in ("agent", "recording"):
        shutil.rmtree(out / name, ignore_errors=True)
        shutil.copytree(
            folder / name, out / name, ignore=shutil.ignore_patterns("socket", "python", "*lock", "*.latest")
        )
    shutil.copy(folder / "kern.log", out / "kern.log")


def record_results(out, scratch, release):
    """Keeps what the release itself makes of the fixtures, and the names in its interface."""
    # Class names change later, so each release keeps the copy of `internals.py` that fits it.
    if not (out / "internals.txt").exists():
        shutil.copy(HERE / "internals.py", out / "internals.txt")
    program = "import sys; from tests.released import make; make.print_internals(sys.argv[1])"
    internals = json.loads(subprocess.check_output([release[0], "-I", "-c", program, out / "internals.txt"]))
    write_lines(out / "schema.json", internals.pop("schema"))
    with observe.installed(out, scratch / "offline", *release) as product:
        write_json(out / "replay.json", observe.replay(product))
        write_lines(out / "flags.json", observe.flags(product))
        for name, flags in {"policy": [], "policy-test": ["--tests"]}.items():
            internals[name] = json.loads(product.output("policy", "schema", *flags))
    write_lines(out / "keys.json", {name: every_key(one, one.get("$defs"))[0] for name, one in internals.items()})
    with observe.installed(out, scratch / "interface", *release) as product:
        write_json(out / "interface.json", observe.interface(product))
    with observe.installed(out, scratch / "marks", *release) as product, Kubernetes(scratch / "api") as kubernetes:
        write_json(out / "kubernetes-interface.json", observe.on_kubernetes_marks(product, kubernetes))
    with Postgres() as postgres:
        for database in ("sqlite", "postgresql"):
            results = {}
            for name, look in {"restart": observe.restart, "clock set back": observe.clock_set_back}.items():
                with observe.installed(out, scratch / f"{database} {name}", *release) as product:
                    results |= look(product, observe.restored(product, database, postgres))
            write_lines(out / f"{database}-results.json", results)


def print_internals(file):
    """Runs under the release's Python."""
    internals = runpy.run_path(file)
    models = {name: model.model_json_schema() for name, model in internals["SETTINGS_MODELS"].items()}
    print(json.dumps({"schema": describe_types(internals["STORED_TYPES"]), **models}))


def every_key(schema, definitions):
    """From a JSON Schema, a document for each alternative. Each section has all its keys, and also `no_such_key`."""
    if "$ref" in schema:
        return every_key(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        found = [one for choice in choices for one in every_key(choice, definitions)]
        return [one for one in found if "no_such_key" in str(one)] or ["x"]
    if "properties" in schema:
        keys = {key: every_key(one, definitions)[0] for key, one in schema["properties"].items()}
        return [keys | {"no_such_key": "x"}]
    if isinstance(schema.get("items"), dict):
        return [every_key(schema["items"], definitions)]
    if isinstance(schema.get("additionalProperties"), dict):
        return [{"x": every_key(schema["additionalProperties"], definitions)[0]}]
    return [schema.get("const", "x")]


def main(commit, *steps):
    out = HERE / commit
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        release = check_out(commit, scratch)
        for step in steps or ("sqlite", "postgresql", "results"):
            record_results(out, scratch, release) if step == "results" else play(step, out, scratch, release)
    for path in out.rglob("*"):
        assert path.is_dir() or name.encode() not in path.read_bytes(), f"{path} names a folder of this machine"


if __name__ == "__main__":
    main(*sys.argv[1:])
