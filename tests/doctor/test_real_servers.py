"""What doctor finds in the real servers, and that it leaves them as they were."""

import re
import urllib.request
from pathlib import Path

import pytest

from tests.clusters.alertmanager import Alertmanager
from tests.clusters.processes import wait_for
from tests.clusters.prometheus import Prometheus, job
from tests.end_to_end.running import on_kubernetes, on_slurm, scraping
from tests.standins.exporter import Exporter

pytestmark = pytest.mark.servers

DRASTIC = [{"name": "fatal-xid", "action": "evict", "repair": ["reboot"]}]
RBAC = "/apis/rbac.authorization.k8s.io/v1"


def writes(kubernetes):
    """The server's own count of requests that could have changed what healthguard touches."""
    lines = kubernetes.send("GET", "/metrics")[1].decode().splitlines()
    wanted = r'apiserver_request_total\{.*resource="(nodes|pods|events|devicetaintrules)".*verb="(?!GET|LIST|WATCH)'
    return [line for line in lines if re.match(wanted, line)]


def test_kubernetes_is_read_and_left_alone(doctor, kubernetes, tmp_path):
    for name, gpus in (("gpu1", 2), ("gpu2", 8), ("gpu003", 2), ("gpu4", 2), ("cpu1", None)):
        kubernetes.add_node(name, gpus)
    before = writes(kubernetes), kubernetes.request("GET", "/api/v1/nodes")["items"]
    (tmp_path / "state").mkdir()
    with Exporter("gpu1", "gpu2", "gpu3") as exporter:
        exporter["gpu1"].set(ECC_DBE_VOL_TOTAL=3)
        result = doctor(sources=[scraping(exporter)], schedulers=[on_kubernetes(kubernetes)], rules=DRASTIC)
    assert result.errors == ["names.unmatched"] and "kubernetes permissions" in result.json["passed"]
    assert result.one("names.unmatched")["details"] == ["gpu3 is likely gpu003 (a like name)"]
    assert (result.one("names.silent")["nodes"], result.one("gpus.count")["nodes"]) == (["gpu4"], ["gpu2"])
    assert result.rules["leftover-memory"]["covered"] == 4
    assert before[0] and (writes(kubernetes), kubernetes.request("GET", "/api/v1/nodes")["items"]) == before
    assert list((tmp_path / "state").iterdir()) == []


def test_kubernetes_is_asked_for_exactly_what_the_configuration_needs(doctor, kubernetes, tmp_path):
    kubernetes.add_node("gpu1")
    accounts = "/api/v1/namespaces/default/serviceaccounts"
    kubernetes.request("POST", accounts, {"metadata": {"name": "doctor"}})
    token = kubernetes.request("POST", f"{accounts}/doctor/token", {"spec": {}})["status"]["token"]
    rules = [{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["get", "list", "watch"]}]
    kubernetes.request("POST", f"{RBAC}/clusterroles", {"metadata": {"name": "doctor"}, "rules": rules})
    binding = {
        "metadata": {"name": "doctor"},
        "roleRef": {"kind": "ClusterRole", "name": "doctor"},
        "subjects": [{"kind": "ServiceAccount", "name": "doctor", "namespace": "default"}],
    }
    kubernetes.request("POST", f"{RBAC}/clusterrolebindings", binding)
    kubeconfig = kubernetes.write_kubeconfig(tmp_path / "kubeconfig", {"token": token})

    def lacking(**config):
        result = doctor(schedulers=[{"type": "kubernetes", "kubeconfig": str(kubeconfig)}], **config)
        found = [one for one in result.all("kubernetes.permission") if one["severity"] != "note"]
        return {re.search("may not (.*), which", one["summary"])[1] for one in found}

    try:
        wait_for(lambda: not lacking(mode="notify", rules=DRASTIC), "the role to take effect")
        marks = {"patch nodes", "patch nodes/status", "create events"}
        assert lacking() == marks
        assert lacking(rules=DRASTIC) == marks | {"create pods/eviction"}
        by_device = lacking(rules=[{"name": "fatal-xid", "action": "taint", "target": "gpu"}])
        assert by_device > marks | {"list, create, delete devicetaintrules", "get /metrics"}
    finally:
        for kind in (f"{RBAC}/clusterrolebindings", f"{RBAC}/clusterroles", accounts):
            kubernetes.request("DELETE", f"{kind}/doctor")


def requests(slurm):
    return set(re.findall(r"^\s+(REQUEST_\w+) +\( *\d+\) count:[1-9]", slurm.run("sdiag"), re.MULTILINE))


def test_slurm_is_read_and_left_alone(doctor, slurm, tmp_path):
    prolog = tmp_path / "healthguard-prolog"
    prolog.symlink_to(Path(__file__).parents[2] / "slurm/prolog")
    slurm.reconfigure(f"Prolog={prolog}\nReturnToService=1")
    wait_for(lambda: "healthguard" in slurm.scontrol("show", "config", check=False), "the new settings")
    slurm.wait_until_idle()
    before = slurm.nodes()
    slurm.run("sdiag", "--reset")
    with Exporter(*slurm.names, gpus=4) as exporter:
        exporter["n1"].set(ECC_DBE_VOL_TOTAL=3)
        result = doctor(sources=[scraping(exporter)], schedulers=[on_slurm(slurm)], rules=DRASTIC)
    asked = requests(slurm)
    assert result.errors == ["slurm.setting"] and "nohold_on_prolog_fail" in result.one("slurm.setting", "held")["fix"]
    assert result.one("slurm.setting", "ResumeTimeout=60") and result.one("slurm.setting", "ReturnToService=1")
    assert "names" in result.json["passed"] and result.rules["stranded-allocation"]["share"] == 1
    assert "REQUEST_NODE_INFO" in asked and all(re.search("_INFO|PING|CONTROL_STATUS", name) for name in asked), asked
    assert slurm.nodes() == before


def test_a_slurmrestd_token_of_a_plain_user_cannot_drain(doctor, newer_slurm_cluster, tmp_path):
    slurm = newer_slurm_cluster
    (tmp_path / "plain").write_text(slurm.token("nobody"))
    rest = on_slurm(slurm) | {"via": "rest", "url": slurm.url, "scontrol": slurm.program("scontrol")}
    assert doctor(schedulers=[rest | {"token_file": str(slurm.token_file)}]).code == 0
    result = doctor(schedulers=[rest | {"token_file": "plain"}])
    assert result.errors == ["slurm.permission"] and result.one("slurm.permission", "nobody has AdminLevel=None")


def test_prometheus_and_alertmanager_are_read_and_left_alone(doctor, tmp_path, nobody):
    with (
        Exporter("gpu1") as exporter,
        Prometheus(tmp_path / "prometheus", [job("dcgm", exporter.url(), interval="1s")]) as prometheus,
        Alertmanager(tmp_path / "alertmanager") as alertmanager,
    ):
        wait_for(lambda: prometheus.query("count_over_time(DCGM_FI_DEV_GPU_TEMP[1m]) > 2"), "scrapes", timeout=60)
        result = doctor(
            interval="100ms",
            stale_after="1900ms",
            sources=[{"type": "prometheus", "url": prometheus.url}],
            notify=[{"type": "alertmanager", "url": [alertmanager.url, f"http://{nobody}"]}],
            rules=[{"name": "brief", "when": "avg(temperature[1s]) > 1", "severity": "page"}],
        )
        assert result.one("pace.stale_after", "prometheus scrapes the job 'dcgm' every 1s")["severity"] == "warning"
        assert result.one("pace.window")["rules"] == ["brief"]
        assert result.one("notifier.unreachable", "replica 2")["severity"] == "warning"
        handlers = re.findall(r'^prometheus_http_requests_total\{.*handler="(.*?)"', prometheus.get("/metrics"), re.M)
        assert set(handlers) <= {"/-/ready", "/api/v1/query", "/metrics"}
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{alertmanager.url}/metrics") as reply:
            assert set(re.findall(rb'^alertmanager_http_request.*method="(\w+)"', reply.read(), re.M)) <= {b"get"}
        assert alertmanager.alerts() == alertmanager.receiver.requests == []
