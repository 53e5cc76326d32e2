"""What happens to a small cluster, so that a release stores as many different fields as it can.

Kubernetes has the nodes k1 to k9, and Slurm n1 to n6. No scheduler has the node `loose`. The only agent is on n3.
"""

import json
import shutil
import signal
import subprocess
import time

from tests.clusters.kubelet import Kubelet
from tests.clusters.processes import wait_for
from tests.standins.nvml import FakeNvml
from tests.standins.service import Answer, Service
from tests.standins.tracker import SECRET

PCI = "0000:3b:00"
JUMP = 151
"""Usage is stored after five minutes, so the controller's clock jumps twice by this many seconds."""

SITE = {
    "version": 1,
    "cluster": "train",
    "policies": ["builtin", "policy.json"],
    "external_url": "https://healthguard.invalid",
    "secret_file": "secret",
    "revoked_file": "revoked",
    "lease": "10m",
    "interval": "500ms",
    "boot_grace": "0s",
    "stale_after": "1h",
    "soak": "1h",
    "resolve_after": "1h",
    "check_every": "30d",
    "incidents": {"hand_over": True},
    "limits": {"max_out": 20, "max_disrupting": 9, "per_group": [{"label": "rack", "max_out": 1}]},
    "signals": [{"name": "inlet", "scope": "node", "unit": "celsius"}],
    "teams": {"vision": {"gpus": 4}},
    "usage": {"quota_for": "0s"},
    "notify": [
        {
            "type": "pagerduty",
            "severity": "page",
            "routing_key_file": "pd.key",
            "url": "http://pager.invalid/v2/enqueue",
        },
        {"type": "webhook", "severity": ["ticket", "page"], "url": "http://desk.invalid/hook", "capacity": True},
        {"type": "jira", "edition": "data_center", "url": "http://jira.invalid", "project": "OPS"}
        | {"token_file": "jira.token", "match": {"nodes": "k[1,9],loose"}, "search_lag": "0s"},
    ],
}
TICKET = {"severity": "ticket"}
RULES = [
    {"name": "repairable", "xid": [119], "action": "evict", "repair": ["reset", "reboot"], **TICKET},
    {"name": "warm", "when": "temperature > 70", "action": "cordon", "clear": "0s", **TICKET},
    {"name": "slow", "when": "sm_clock < 500", "action": "avoid", **TICKET},
    {"name": "hungry", "when": "allocated and power > 600", "for": "10m", **TICKET},
    {"name": "blip", "when": "memory_temperature > 50", "clear": "0s", "severity": "page"},
    {"name": "trial", "when": "power > 600", "dry_run": True, **TICKET},
    {"name": "idle", "when": "allocated and dram_active < 0.01", "end_job": "1s", "clear": "1h", **TICKET},
    {"name": "scratch", "scope": "node", "when": "check.scratch >= 2", **TICKET},
    {"name": "hot-inlet", "scope": "node", "when": "inlet > 40", **TICKET},
    {"name": "slow-job", "scope": "job", "when": "step_time > 10", **TICKET},
    {"name": "many", "xid": [13], "count": 20, "within": "1h", **TICKET},
    {"name": "many-on-node", "scope": "node", "xid": [13], "count": 20, "within": "1h", **TICKET},
]


def prepare(product):
    """Writes the site's files, and has the release make the tokens."""
    files = {"secret": "only-for-tests-" * 3, "pd.key": "0" * 32, "jira.token": SECRET, "revoked": "version 1"}
    policy = {"version": 1, "xid_classes": {"benign": [119]}, "rules": RULES}
    files |= {"site.json": json.dumps(SITE, indent=1), "policy.json": json.dumps(policy, indent=1)}
    for name, text in files.items():
        (product.folder / name).write_text(text + "\n")
    holders = {"node": "k[1-9],n[1-6],loose,barrier", "operator": "ana", "viewer": "bo", "revoked": "cy"}
    for name, holder in holders.items():
        role = "--operator" if name == "revoked" else f"--{name}"
        (product.folder / f"{name}.token").write_text(product.output("token", "--config", "site.json", role, holder))
    product.output("revoke", "--config", "site.json", "--token-file", "revoked.token", "--reason", "left")


def gpu(node, index=0, jobs=None, **signals):
    """One GPU in a report."""
    found = {"uuid": f"GPU-{node}-{index}", "index": index, "minor": index, "pci": f"0000:{0x3B + index:02x}:00"}
    return found | {"model": "NVIDIA H100 80GB HBM3", "signals": signals} | ({"jobs": jobs} if jobs else {})


def full_report(serial="165", **signals):
    """A report of k1 with every key that is stored."""
    job = {"id": "default/llm", "team": "speech", "user": "di", "name": "llm", "pod": "default/llm-0", "started": 1.7e9}
    first = gpu("k1", jobs=[job], temperature=60, util=0.9, sm_active=0.8, pcie_width=16, nvlinks_up=18, **signals)
    first |= {
        "uuid": f"GPU-k1-{serial}",
        "serial": serial,
        "vbios": "96.00",
        "nvlink_peers": ["nvswitch"],
        "nic": "mlx5_0",
    }
    second = gpu("k1", 1, [{"id": "default/spare", "instance": 1, "standby": True}], temperature=40)
    second["mig"] = [{"instance": 1, "uuid": "MIG-1", "profile": "1g.10gb", "memory_used": 1, "memory_total": 9}]
    port = {
        "name": "mlx5_0/1",
        "model": "MT4129",
        "link_layer": "infiniband",
        "firmware": "28.39",
        "signals": {"up": 1},
    }
    keys = {
        "source": "agent",
        "versions": {"driver": "580.105.08"},
        "uptime": 9000,
        "job_signals": {job["id"]: {"steps": 5}},
    }
    return {"boot_id": "boot-1", "gpus": [first, second], "ports": [port], **keys}


class Queries(Service):
    """Answers as a Prometheus does: k7 has a hot inlet, and one job is slow."""

    def accept(self, request):
        about_job = b"train_step" in request.body + request.path.encode()
        labels = {"slurm_job_id": "slow", "rank": "0"} if about_job else {"node": "k7"}
        data = {"resultType": "vector", "result": [{"metric": labels, "value": [time.time(), "48"]}]}
        return Answer(
            200, json.dumps({"status": "success", "data": data}).encode(), {"Content-Type": "application/json"}
        )


def agent_config(controller):
    steps = {"repairs": [{"name": "reset", "command": ["sh", "-c", "echo reset | tee -a runs"]}]}
    steps["verify"] = [{"name": "burn", "command": ["sh", "-c", "echo burn | tee -a runs"]}]
    files = {"state": "agent", "kernel_log": "kern.log", "boot_id_file": "boot_id"}
    return json.dumps(
        {"controller": controller, "node": "n3", "interval": "1s", "pod_resources": False, **files, **steps}
    )


def log_xid(folder, code):
    with open(folder / "kern.log", "a") as log:
        log.write(f"[{code:5}.000000] NVRM: Xid (PCI:0000:18:00): {code}, pid=1, name=train\n")


class Story:
    def __init__(self, product, state, kubernetes, slurm, queries):
        self.product, self.state, self.kubernetes, self.slurm = product, state, kubernetes, slurm
        self.folder, self.events = product.folder, 0
        # This scontrol cannot list jobs while the file `no-jobs` exists.
        scontrol = self.folder / "scontrol"
        scontrol.write_text('#!/bin/sh\ncase "$*" in *job*) [ -e no-jobs ] && exit 1; esac\nexec scontrol "$@"\n')
        scontrol.chmod(0o755)
        asked = [{"signal": "inlet", "query": "inlet"}, {"signal": "step_time", "query": "train_step"}]
        self.keys = {
            "record": {"folder": "recording"},
            "sources": [
                {"type": "prometheus", "url": queries.url, "exporters": False, "interval": "10s", "queries": asked}
            ],
            "schedulers": [
                {"type": "kubernetes", "kubeconfig": str(kubernetes.kubeconfig)},
                {"type": "slurm", "via": "scontrol", "conf": str(slurm.conf), "scontrol": str(scontrol)},
            ],
        }

    def play(self):
        self.set_up()
        self.product.set_clock(time.time() - 2 * JUMP)
        self.product.env["CLOCK_JUMP"] = str(JUMP)
        self.product.start(self.state, soak="1s", resolve_after="0s", **self.keys)
        self.five_minutes_pass()
        del self.product.env["CLOCK_JUMP"]
        self.product.set_clock(time.time())
        self.faults_that_end()
        self.product.stop()
        self.product.start(self.state, **self.keys)
        self.faults_that_stay()
        self.messages_get_stuck()
        self.product.stop()
        self.a_node_drains_itself()

    def xid(self, node, code=79, **report):
        self.events += 1
        event = {"id": str(self.events), "kind": "xid", "code": code, "pci": PCI, "text": f"NVRM: Xid {code}"}
        self.product.report(node, **{"gpus": [gpu(node)], "events": [event]} | report)

    def command(self, verb, **keys):
        return self.product.ask(f"/v1/{verb}", {"reason": f"a test of {verb}", **keys})

    def until(self, node, what, check, **report):
        """Waits until `check` is true of the node, and meanwhile repeats the report, if there is one."""

        def done():
            if report:
                self.product.report(node, **report)
                time.sleep(0.4)
            return check(self.product.ask(f"/v1/nodes/{node}"))

        self.product.wait(done, f"{node}: {what}")

    def until_open(self, node, rule, **report):
        self.until(node, rule, lambda shown: rule in [one["rule"] for one in shown["findings"]], **report)

    def until_step(self, node, step, **report):
        self.until(node, step, lambda shown: (shown["lifecycle"] or {}).get("step") == step, **report)

    def fail_and_reboot(self, node, boot, step):
        self.xid(node, 48, boot_id=f"boot-{boot}")
        self.until_step(node, "out")
        self.product.settle("schedulers", "notifiers")
        self.kubernetes.set_boot_id(node, f"boot-{boot + 1}")
        self.until_step(node, step, boot_id=f"boot-{boot + 1}", gpus=[gpu(node, temperature=40)])

    def set_up(self):
        for number in range(1, 10):
            self.kubernetes.add_node(f"k{number}", labels={"rack": "a"} if number in (2, 8) else None)
        Kubelet(self.kubernetes, "k4").run("serve")
        self.slurm.started(self.slurm.sbatch("sleep 900", "-Avision", gpus=4, nodelist="n1"))
        self.slurm.sbatch("sleep 900", "-Avision", gpus=4, nodelist="n1")
        self.slurm.scontrol("update", "nodename=n1", "extra=someone else's")
        self.slurm.scontrol("update", "nodename=n2", "state=drain", "reason=NHC: a disk is full")
        self.slurm.scontrol("update", "nodename=n4", "weight=7")
        (self.folder / "boot_id").write_text("boot-1\n")
        (self.folder / "kern.log").touch()
        shutil.copy(self.folder / "node.token", self.folder / "agent.token")
        (self.folder / "agent.yaml").write_text(agent_config(self.product.url))

    def five_minutes_pass(self):
        product, busy = self.product, [gpu("n1", index, util=0.9, sm_active=0.5, power=650) for index in range(4)]
        self.until("n1", "its job", lambda shown: shown["gpus"][0].get("jobs"), gpus=busy)
        product.report("k1", **full_report(ecc_correctable=1, ecc_uncorrectable=0))
        product.report("k7", gpus=[gpu("k7", jobs=[{"id": "slow", "team": "speech"}], power=650)])
        self.until_open("k7", "trial")
        for _ in range(2):
            time.sleep(2)
            product.controller.popen.send_signal(signal.SIGUSR1)
        self.until_open("k7", "hot-inlet")
        self.until_open("k7", "slow-job")
        (self.folder / "no-jobs").touch()
        product.wait(lambda: b'scheduler="slurm"} 0' in product.request("GET", "/metrics")[1], "the job list to fail")
        (self.folder / "no-jobs").unlink()

    def faults_that_end(self):
        product = self.product
        self.agent = product.spawn(
            "agent", "--config", "agent.yaml", "--token-file", "agent.token", **FakeNvml(self.folder / "n3", 1).env
        )
        self.until("n3", "its agent", lambda shown: shown["gpus"])
        log_xid(self.folder, 119)
        self.until_step("n3", "back")

        self.xid("k1", **full_report(ecc_correctable=9, ecc_uncorrectable=1))
        self.until_step("k1", "out")
        product.settle("schedulers", "notifiers")
        self.kubernetes.set_boot_id("k1", "boot-2")
        self.until_step("k1", "back", **full_report("166") | {"boot_id": "boot-2", "uptime": 5})

        self.fail_and_reboot("k9", 1, "back")

        self.xid("k3", 48)
        self.command("release", nodes="k3")
        self.command("maintenance", nodes="k3", seconds=7200)
        product.settle("schedulers", "notifiers")

    def faults_that_stay(self):
        product, kubernetes, slurm = self.product, self.kubernetes, self.slurm
        self.command("hold", nodes="k2")
        self.command("silence", nodes="k2", seconds=7200)
        self.command("adopt", reason_prefix="NHC:")
        self.xid("k1", **full_report("166") | {"boot_id": "boot-2"})
        self.xid("k4", 119)
        self.xid("k5")
        self.xid("k8")
        self.xid("n1")
        self.xid("n5", 119)
        self.xid("k7", 13, gpus=[gpu("k7", jobs=[{"id": "slow", "team": "speech"}])])
        exporter = gpu("k7") | {"last_xid": 45, "xid_counts": {"45": 2}}
        product.report("k7", source="exporter", gpus=[exporter | {"jobs": [{"id": "slow"}]}], omits_free=True)
        self.until_open("k7", "slow", gpus=[gpu("k7", sm_clock=300)])
        self.until_open("k7", "scratch", signals={"check.scratch": 2}, notes={"check.scratch": "not mounted"})
        self.until_open("k6", "warm", gpus=[gpu("k6", temperature=75), gpu("k6", 1)])
        self.until_open("n4", "slow", gpus=[gpu("n4", sm_clock=300)])
        self.until_step("n5", "repairing")
        product.settle("schedulers", "notifiers")

        kubernetes.delete_node("k5")
        kubernetes.uncordon("k6")
        self.until("k6", "its release", lambda shown: any(one["rests_until"] for one in shown["findings"]))
        self.fail_and_reboot("k9", 2, "verifying")
        kubernetes.patch_node(
            "k3", {"metadata": {"labels": {"nvidia.com/gpu-driver-upgrade-state": "cordon-required"}}}
        )
        self.until_open("loose", "blip", gpus=[gpu("loose", memory_temperature=60)])
        product.settle("notifiers")
        self.until("loose", "health", lambda shown: not shown["findings"], gpus=[gpu("loose", memory_temperature=40)])
        log_xid(self.folder, 31)
        idle = slurm.sbatch("sleep 900", "-Aspeech", "-Jidle", nodelist="n6")
        slurm.started(idle)
        unused = [gpu("n6", index, dram_active=0) for index in range(4)]
        self.until("n6", "the job's end", lambda _: slurm.job(idle).state == "CANCELLED", gpus=unused)
        for token in (None, "viewer", "node", "revoked"):
            assert product.request("POST", "/v1/hold", {"nodes": "k1"}, token)[0] in (401, 403)
        self.command("drill", rules=["fatal-xid"], node="k6", seconds=3600, gap=0)
        product.wait(lambda: any(one["test"] for one in product.notifiers.desk.received), "the drill")
        time.sleep(3)  # Refused requests are stored after two seconds.
        product.settle("schedulers", "notifiers")

    def messages_get_stuck(self):
        product, desk, jira = self.product, self.product.notifiers.desk, self.product.notifiers.jira
        desk.fail(400, times=1)
        desk.fail(503)
        jira.fail(503)
        self.until_open("n6", "scratch", signals={"check.scratch": 2})
        self.until_open("k1", "scratch", signals={"check.scratch": 2})
        self.xid("k1", 48, **full_report("166") | {"boot_id": "boot-2"})
        # A pause hides the limit, so only one of the two states has it. The agent must not hear of it.
        if isinstance(self.state, str):
            (self.folder / "agent.token").write_text("none")
            time.sleep(1)
            self.command("pause")

        def stuck():
            return sum(bool(one["pending"]) for one in product.ask("/v1/nodes")["controller"]["notifiers"]) == 2

        product.wait(stuck, "messages to wait for the webhook and the ticket system")
        product.settle("schedulers")

    def a_node_drains_itself(self):
        """The controller is away, so the prolog drains n3, and the event stays in the agent's spool."""
        log_xid(self.folder, 79)
        wait_for((self.folder / "agent/gate/closed").exists, "the gate to close")
        env = {"HEALTHGUARD_STATE": self.folder / "agent", "HEALTHGUARD_HOOK_LOG": self.folder / "hook.log"}
        env |= {"SLURMD_NODENAME": "n3", "SLURM_JOB_ID": "1", **self.slurm.env}
        subprocess.run([self.product.code / "slurm/prolog"], env=env)
        assert self.slurm.node("n3").drained, (self.folder / "hook.log").read_text()
        log_xid(self.folder, 48)
        wait_for(lambda: '"code":48' in (self.folder / "agent/spool.json").read_text(), "a second unsent event")
        assert self.agent.stop() == 0
