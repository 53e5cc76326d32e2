"""Runs a product on a release's fixtures. `make.py` keeps what the release gives, and the tests ask today's code."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.clusters.kubernetes import NODES
from tests.released import states, story
from tests.released.product import HERE, Product, read_json
from tests.released.schema import key_paths, leaves
from tests.standins.service import Service
from tests.standins.tracker import Filed

RELEASES = sorted(path.parent for path in HERE.glob("*/schema.json"))
DAY = 86_400
FACTS = ("rule", "scope", "subject", "node", "nodes", "severity", "action", "opened", "cleared")


@contextmanager
def installed(release, folder, *program):
    """A product in a new folder with the release's site files, recording and agent state.

    Its clock shows the time just after the release's run, whatever the date is.
    """
    shutil.copytree(release / "site", folder)
    for name in ("recording", "agent"):
        shutil.copytree(release / name, folder / name)
    with Product(folder, *program) as product, Service() as outage:
        outage.fail(503)
        cluster = {"name": "test", "cluster": {"server": outage.url}}
        context = {"name": "test", "context": {"cluster": "test", "user": "test"}}
        kubeconfig = {"current-context": "test", "clusters": [cluster], "contexts": [context]}
        (folder / "kubeconfig").write_text(
            json.dumps(kubeconfig | {"users": [{"name": "test", "user": {"token": "x"}}]})
        )
        product.release = release
        product.set_clock(story_ended(release) + 30)
        yield product


def story_ended(release):
    return read_json(release / "agent/gate/directive.json")["drained"][0][1]


def restored(product, database="sqlite", postgres=None):
    """Restores a state and its tickets."""
    tickets = read_json(product.release / f"{database}-tickets.json")
    product.notifiers.jira.tickets += [Filed(**ticket) for ticket in tickets]
    state = product.folder / "state" if database == "sqlite" else postgres.database()
    return states.restore(state, (product.release / f"{database}.sql").read_text())


def start(product, state, after=5, **keys):
    """The clock shows `after` seconds since the release stopped, whatever the date is. So nothing has expired.

    Both schedulers are down, so all that the controller knows comes from the state.
    """
    product.set_clock(states.documents(state)["timer", "pulse"]["time"] + after)
    down = [
        {"type": "kubernetes", "kubeconfig": "kubeconfig"},
        {"type": "slurm", "via": "scontrol", "scontrol": "false"},
    ]
    product.start(state, schedulers=down, **keys).settle("notifiers")
    # The resolve of a drill's test does not go through the outbox.
    product.wait(lambda: not states.rows(state, "SELECT key FROM records WHERE kind = 'drill'"), "the drill's end")


def restart(product, state):
    """What a controller shows and sends after a start. Free text is left out, since it may be reworded."""
    start(product, state)
    status, notifiers = product.ask("/v1/nodes"), product.notifiers
    found = {f"controller {key}": status["controller"][key] for key in ("out", "over_limit", "pause")}
    found["queues"] = {one["name"]: one["refused"] for one in status["controller"]["notifiers"]}
    for node in status["nodes"]:
        progress = {key: (node["lifecycle"] or {}).get(key) for key in ("step", "since", "relapses")}
        shown = {"action": node["action"], "over_limit": node["over_limit"], "lifecycle": progress}
        shown["findings"] = sorted(one["id"] for one in node["findings"])
        shown["gpus"] = [one["uuid"] for one in node["gpus"] or ()]
        if node["node"] != "barrier":
            found[f"node {node['node']}"] = shown
    review = product.ask("/v1/review")["rules"]
    found["history"] = {one["rule"]: [one["fired"], one["open"], one["overridden"]] for one in review if one["fired"]}
    found["resolved"] = [one["dedup_key"] for one in notifiers.pager.events if one["event_action"] == "resolve"]
    return found


def clock_set_back(product, state):
    """Which stored times have moved after a start with the clock a day behind, and which have stayed."""
    before = states.documents(state)
    start(product, state, after=-DAY)
    product.stop()
    after = states.documents(state)
    entry = next(key for key in before if key[0] == "operation" and "time" in before[key])
    step = after[entry]["time"] - before[entry]["time"]
    assert -DAY <= step < -DAY + 600, "an audit entry must move back with the clock"
    found = {"times moved": [], "times kept": []}
    for key in sorted(before.keys() & after.keys()):
        now = dict(leaves(after[key]))
        for path, old in leaves(before[key]):
            if isinstance(old, float) and old > 1e8 and isinstance(now.get(path), float):
                for name, expected in (("times moved", old + step), ("times kept", old)):
                    if abs(now[path] - expected) < 1e-4:
                        found[name].append(f"{' '.join(key)}: {'.'.join(map(str, path))}")
    return found


def replay(product):
    product.configure("state")
    return json.loads(product.output("policy", "replay", "recording", "--config", "healthguard.yaml", "--json"))


def flags(product, commands=None):
    """The flags and variables in each command's help. By default it finds the commands there too."""

    def of(command):
        text = product.output(*command.split(), "--help")
        names = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(re.findall(r"^  (-.*?)(?:  |$)", text, re.M)))
        return sorted({*names, *re.findall(r"HEALTHGUARD_[A-Z_]+", text)})

    if commands is None:
        commands = ["", "healthcheck"]
        for group in ("", "policy"):
            listed = product.output(*group.split(), "--help").partition("\nCommands:\n")[2]
            commands += [f"{group} {name}".strip() for name in re.findall(r"^  ([a-z-]+)", listed, re.M)]
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(commands, pool.map(of, commands), strict=True))


ROUTES = """
/v1/nodes /v1/nodes?signals=false /v1/nodes/k1 /v1/nodes/k1/evidence /v1/nodes/k1/explain /v1/nodes/n3/explain
/v1/nodes/k1/trace /v1/usage /v1/review /v1/jobs/default/llm /v1/inventory /v1/senders /v1/audit?refused=true
/v1/fleet /v1/fleet/layout /v1/session /web/site.json
"""
READING_COMMANDS = """doctor --config healthguard.yaml --timeout 15s
policy extract recording --config healthguard.yaml --nodes k6 --rule warm
status; explain k1; evidence k1; job default/llm; usage; inventory; audit; policy review; counters
check report.json kern.log --node k1; policy lint builtin bad.json; policy test policy.test.yaml
token --config healthguard.yaml --viewer bo --for 1d; init new-site
install-node --root ./ --controller http://controller.invalid --token-file node.token --dry-run
uninstall --config healthguard.yaml --dry-run --force"""
CHANGING_COMMANDS = """drill --rule fatal-xid --node k6 --gap 0s; hold k6; release k6; silence k6 --for 1h
maintenance k6 --for 1h; pause; unpause; revoke --config healthguard.yaml --viewer bo"""
POLICY_TEST = """tests:
  - name: one that fails
    nodes: [{name: k1, gpus: [{index: 0, signals: {temperature: 60}}]}]
    expect: [{at: 1m, findings: [{rule: overheating}]}]
"""


def interface(product):
    """The key paths of each route's and each command's JSON, and the metrics with their labels."""
    report = story.full_report("166") | {"boot_id": "boot-2"}
    files = {"report.json": json.dumps({"node": "k1", **report}), "bad.json": '{"rules": [{"name": "x"}]}'}
    for name, text in (files | {"policy.test.yaml": POLICY_TEST}).items():
        (product.folder / name).write_text(text)
    shutil.copy(product.release / "kern.log", product.folder)
    start(product, restored(product), record={"folder": "new-recording"}, heartbeat={"url": "http://beat.invalid"})
    found = {
        "webhook": key_paths(product.notifiers.desk.received),
        "POST /v1/reports": key_paths(product.report("k1", **report)),
    }
    product.wait(lambda: len(product.ask("/v1/nodes/k1/trace")["times"]) > 1, "a trace")
    found |= {f"GET {route}": key_paths(product.ask(route)) for route in ROUTES.split()}
    found["a refusal"] = key_paths(json.loads(product.request("GET", "/v1/nodes", token=None)[1]))
    open_routes = ("/", "/healthz", "/readyz", "/metrics")
    found["routes without a token"] = [one for one in open_routes if product.request("GET", one, token=None)[0] == 200]
    found["metrics"] = _metrics(product.request("GET", "/metrics")[1].decode())
    found["rules"] = sorted(one["rule"] for one in product.ask("/v1/review")["rules"])

    def run(command):
        done = product.run(*command.split(), "--json")
        assert done.stdout, f"{command}: {done.stderr}"
        return f"healthguard {command}", key_paths(json.loads(done.stdout))

    with ThreadPoolExecutor(2) as pool:
        found |= pool.map(run, re.split(r"[;\n] *", READING_COMMANDS))
    bodies = {"hold": {"nodes": "k7"}, "release": {"nodes": "k7"}, "pause": {}, "unpause": {}}
    bodies |= {verb: {"nodes": "k7", "seconds": 60} for verb in ("silence", "maintenance")}
    bodies["drill"] = {"rules": ["fatal-xid"], "node": "k6", "seconds": 0, "gap": 0}
    answers = {
        verb: product.ask(f"/v1/{verb}", body | {"reason": "a test", "user": "x"}) for verb, body in bodies.items()
    }
    found |= {f"POST /v1/{verb}": key_paths(answer) for verb, answer in answers.items()}
    drill = f"/v1/drill/{answers['drill']['id']}"
    product.wait(lambda: product.ask(drill)["finished"], "the drill's end")
    found["GET /v1/drill/ID"] = key_paths(product.ask(drill))
    return found | dict(map(run, re.split(r"[;\n] *", CHANGING_COMMANDS)))


def _metrics(text):
    found = set(re.findall(r"^# TYPE (healthguard_.*)", text, re.M))
    for name, labels in re.findall(r"^(healthguard_\w+)\{(.*)\}", text, re.M):
        found |= {f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels)}
    return sorted(found)


def start_on_marks(product, scheduler):
    """Starts with an empty database."""
    product.start(product.folder / "state", schedulers=[scheduler])
    product.wait(lambda: any(node["findings"] for node in product.nodes().values()), "the marks to be read")
    product.settle("schedulers")


def on_kubernetes_marks(product, kubernetes):
    """Creates the marked Nodes and starts on them. Returns the key paths that only a working scheduler fills."""
    for node in read_json(product.release / "kubernetes-marks.json"):
        metadata = {key: node["metadata"][key] for key in ("name", "labels", "annotations")}
        kubernetes.request("POST", NODES, node | {"metadata": metadata})
        kubernetes.patch_node(metadata["name"], {"metadata": {"managedFields": node["metadata"]["managedFields"]}})
    start_on_marks(product, {"type": "kubernetes", "kubeconfig": str(kubernetes.kubeconfig)})

    def explained_with_a_trouble():
        """Jira's channel has one for some seconds, while it searches for a ticket from before the lost database."""
        found["GET /v1/nodes/k1/explain"] = answer = product.ask("/v1/nodes/k1/explain")
        return any(channel.startswith("jira") for one in answer["told"] for channel in one["troubles"])

    found = {}
    product.wait(explained_with_a_trouble, "Jira's search for the ticket")
    found["GET /v1/nodes/k1"] = product.ask("/v1/nodes/k1")
    uninstall = product.output("uninstall", "--config", "healthguard.yaml", "--dry-run", "--force", "--json")
    found["healthguard uninstall"] = json.loads(uninstall)
    return {name: key_paths(answer) for name, answer in found.items()}


def slurm_fields(slurm, name):
    """`sinfo` cuts a large weight short, so that comes from `scontrol`."""
    node, weight = slurm.node(name), re.search(r"Weight=(\d+)", slurm.scontrol("show", "node", name))[1]
    return {
        "drained": node.drained,
        "reason": node.reason,
        "weight": weight,
        "comment": node.comment,
        "extra": node.extra,
    }
