"""`make real-kubelet`: builds the image, and runs the chart on a real kubelet, in namespaces of its own. Needs root."""

import os
import subprocess
import sys

from tests.chart.real_kubelet import images, node
from tests.clusters import helm, kubernetes

if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("a kubelet needs root")
    kubernetes.install()
    helm.install()
    images.build()
    before = node.read_sysctls()
    apart = ["unshare", "--net", "--mount", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
    inside = [sys.executable, "-u", "-m", "tests.chart.real_kubelet.scenario", *node.namespaces()]
    code = subprocess.run([*apart, *inside], cwd=images.ROOT).returncode
    if (after := node.read_sysctls()) != before:
        sys.exit(f"this machine's sysctls went from {before} to {after}")
    sys.exit(code)
