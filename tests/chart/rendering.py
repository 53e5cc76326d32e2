"""The chart's objects, and a folder that holds what a kubelet would mount into one of its pods."""

import base64
import json
import re
import shutil
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from tests.clusters.helm import helm

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "charts" / "healthguard"
EVERYTHING = {
    "config": {
        "mode": "enforce",
        "schedulers": [{"type": "kubernetes", "taint_key": "example.com/gpu"}],
        "notify": [{"type": "pagerduty", "severity": ["page"], "routing_key_file": "/etc/healthguard/secrets/pd/key"}],
    },
    "policies": {
        "10-site": {"rules": [{"name": "fatal-xid", "action": "taint", "target": "gpu"}]},
        "20-hot.yml": "version: 1\nrules:\n  - {name: hot, when: temperature > 95, severity: page, action: Evict}\n",
    },
    "secrets": ["pd"],
    "auth": {"existingSecret": "auth"},
    "tls": {"existingSecret": "tls"},
    "postgresql": {"existingSecret": "database", "passwordKey": "password"},
    "controller": {"replicas": 2, "jsonLogs": True, "podLabels": {"team": "platform"}},
    "agent": {"enabled": True, "runtimeClassName": "nvidia", "hostPID": True, "config": {"interval": "30s"}},
    "dashboard": {"enabled": True},
    "networkPolicy": {"enabled": True, "from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
}
"""Every feature whose objects a plain API server knows."""


def values_file(folder, values):
    path = folder / "values.json"
    path.write_text(json.dumps(values))
    return path


def template(folder, values, name="healthguard", namespace="guard", check=True):
    flags = ["--namespace", namespace, "--values", values_file(folder, values)]
    return helm(folder, "template", name, CHART, *flags, check=check)


def by_name(objects):
    return {f"{one['kind']}/{one['metadata']['name']}": one for one in objects if one}


def render(folder, values, **more):
    return by_name(YAML(typ="safe").load_all(template(folder, values, **more).stdout))


class Mounts:
    """A container's volumes under `root`. Paths into them are rewritten, in files and by `moved`."""

    def __init__(self, root, workload):
        self.root, self.spec = root, workload["spec"]["template"]["spec"]
        self.container = self.spec["containers"][0]
        self._paths = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}

    def moved(self, text):
        mounted = "|".join(re.escape(path) for path in self._paths.values())
        return re.sub(rf"(?<![\w/])(?:{mounted})(?![\w.-])", lambda found: f"{self.root}{found[0]}", text)

    def sync(self, objects):
        for volume in self.spec["volumes"]:
            folder = Path(self.moved(self._paths[volume["name"]]))
            folder.mkdir(parents=True, exist_ok=True)
            if "configMap" in volume:
                data = objects[f"ConfigMap/{volume['configMap']['name']}"].get("data", {})
                self._swap(folder, {name: self.moved(text) for name, text in data.items()})
            elif "secret" in volume:
                data = objects[f"Secret/{volume['secret']['secretName']}"]["data"]
                items = volume["secret"].get("items") or [{"key": key, "path": key} for key in data]
                self._swap(folder, {item["path"]: base64.b64decode(data[item["key"]]).decode() for item in items})
        return self

    def _swap(self, folder, files):
        """As the kubelet does it: each file is a link through `..data`, which moves to a new folder."""
        version, data = Path(tempfile.mkdtemp(prefix="..", dir=folder)), folder / "..data"
        for name, text in files.items():
            (version / name).write_text(text)
        old = data.resolve() if data.exists() else None
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").rename(data)
        for name in files:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(f"..data/{name}")
        if old:
            shutil.rmtree(old)

    def config(self):
        arguments = self.container["args"]
        return Path(self.moved(arguments[arguments.index("--config") + 1]))
