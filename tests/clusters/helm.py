"""Helm from conda-forge, kept out of the home folder."""

import os
import subprocess
from pathlib import Path

from tests.clusters import kubernetes

PREFIX = kubernetes.PREFIX.with_name("helm")
PACKAGES = ["kubernetes-helm 4.*"]


def install():
    return kubernetes.install(PREFIX, PACKAGES) / "helm"


def helm(folder: Path, *words, kubeconfig=os.devnull, check=True):
    homes = {f"HELM_{kind}_HOME": str(folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    env = {**os.environ, **homes, "KUBECACHEDIR": str(folder / "kubectl"), "KUBECONFIG": str(kubeconfig)}
    done = subprocess.run([install(), *map(str, words)], capture_output=True, text=True, env=env, timeout=400)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done
