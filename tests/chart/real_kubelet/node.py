"""A one-node cluster with a real kubelet, containerd and runc, which leaves the machine around it as it was."""

import json
import os
import socket
from pathlib import Path

from tests.chart.real_kubelet.images import ARCHIVES, PAUSE, run
from tests.clusters.kubernetes import NODES, Kubernetes
from tests.clusters.processes import Process, wait_for

NAME, ADDRESS = "gpu1", "192.0.2.10"
CONTAINERD = "/run/containerd/containerd.sock"
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
"""What a kubelet wants. No namespace isolates these, so it is shown stand-in files."""
CONTAINERD_CONFIG = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "/run/cni"}}
"""
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
    "address": ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "protectKernelDefaults": True,
    "oomScoreAdj": 0,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    "resolvConf": "",
    "syncFrequency": "2s",
}


def read_sysctls():
    return {name: Path("/proc/sys", name).read_text() for name in SYSCTLS}


def namespaces():
    return [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt", "pid", "uts")]


def isolate(outer, host_names):
    """`outer` is the machine's own `namespaces()`. With no DNS, `host_names` lead to loopback."""
    if len(outer) != 4 or set(outer) & set(namespaces()) or os.getpid() != 1:
        raise SystemExit("this runs only in namespaces of its own: use `make real-kubelet`")
    socket.sethostname(NAME)
    for folder in ("/run", "/var/log", "/var/lib"):
        run("mount", "-t", "tmpfs", "tmpfs", folder)
    stand_ins = {f"/proc/sys/{name}": value for name, value in SYSCTLS.items()}
    stand_ins["/etc/hosts"] = f"127.0.0.1 localhost {' '.join(host_names)}\n{ADDRESS} {NAME}"
    for target, text in stand_ins.items():
        stand_in = Path("/run", f"stand-in-{Path(target).name}")
        stand_in.write_text(f"{text}\n")
        run("mount", "--bind", stand_in, target)
    run("mount", "--make-rshared", "/")
    run("ip", "link", "add", "node0", "type", "veth", "peer", "name", "node1")
    run("ip", "address", "add", f"{ADDRESS}/24", "dev", "node0")
    for link in ("lo", "node0", "node1"):
        run("ip", "link", "set", link, "up")


class Cluster(Kubernetes):
    """Pods must use the host's network, and be told the API server's address."""

    def _start(self, program, *flags):
        if program == "kube-apiserver":
            flags = [flag for flag in flags if not flag.startswith("--disable-admission-plugins")]
            flags.append("--kubelet-preferred-address-types=InternalIP")
        return super()._start(program, *flags)

    def start_node(self):
        self._start_component("kube-controller-manager", f"--root-ca-file={self.ca_file}")
        self._start_containerd()
        (config := self.folder / "kubelet.json").write_text(json.dumps(KUBELET_CONFIG))
        flags = [f"--node-ip={ADDRESS}", "--node-labels=nvidia.com/gpu.present=true"]
        kubelet = self._start("kubelet", f"--config={config}", f"--kubeconfig={self.kubeconfig}", *flags)

        def ready():
            assert kubelet.popen.poll() is None, kubelet.output()[-3000:]
            registered = self.send("GET", f"{NODES}/{NAME}")[0] == 200
            return registered and self.condition(NAME, "Ready")["status"] == "True" and not self.taints(NAME)

        wait_for(ready, "the node to be Ready", 180, every=0.5)

    def _start_containerd(self):
        Path("/run/cni").mkdir()
        network = {"cniVersion": "0.4.0", "name": "loopback", "plugins": [{"type": "loopback"}]}
        Path("/run/cni/loopback.conflist").write_text(json.dumps(network))
        (config := self.folder / "containerd.toml").write_text(CONTAINERD_CONFIG)
        self._processes["containerd"] = Process(["containerd", "--config", config], self.folder / "containerd.log")
        wait_for(Path(CONTAINERD).exists, "containerd", 60)
        for archive in ARCHIVES.values():
            run("ctr", "--address", CONTAINERD, "--namespace", "k8s.io", "images", "import", archive)

    def add_volume(self):
        """One that a claim with no storage class binds."""
        Path("/var/lib/volume").mkdir()
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NAME]}]}
        spec = {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": "/var/lib/volume"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        self.request("POST", "/api/v1/persistentvolumes", {"metadata": {"name": "volume"}, "spec": spec})

    def end_pods(self):
        """So that runc removes its cgroups."""
        self.kubectl("delete", "statefulsets,daemonsets,jobs,pods", "--all", "--all-namespaces", "--wait=false")
        wait_for(lambda: not self.request("GET", "/api/v1/pods")["items"], "the pods to end", 120, every=0.5)
        tasks = ["ctr", "--address", CONTAINERD, "--namespace", "k8s.io", "tasks", "list", "--quiet"]
        wait_for(lambda: not run(*tasks, capture_output=True).stdout, "the containers to end", 60, every=0.5)
