"""Builds healthguard's image from the Dockerfile, and a pause image, without pulling from any registry."""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
WORK = ROOT / ".servers" / "real-kubelet"
BASE, HEALTHGUARD, PAUSE = "localhost/base:test", "localhost/healthguard:test", "localhost/pause:test"
ARCHIVES = {HEALTHGUARD: WORK / "healthguard.tar", PAUSE: WORK / "pause.tar"}
TOOLS = {
    "buildah": "buildah",
    "containerd": "containerd",
    "debootstrap": "debootstrap",
    "gcc": "gcc libc6-dev",
    "ip": "iproute2",
    "runc": "runc",
    "/usr/lib/cni/loopback": "containernetworking-plugins",
}
PAUSE_SOURCE = "#include <unistd.h>\nint main(void) { for (;;) pause(); }\n"


def run(*argv, **more):
    return subprocess.run([str(word) for word in argv], check=True, text=True, **more)


def buildah(*words, **more):
    """In a mount namespace of its own, so that no overlay stays mounted."""
    storage = ["--root", WORK / "storage", "--runroot", WORK / "run", "--storage-driver", "overlay"]
    return run("unshare", "--mount", "buildah", *storage, *words, **more)


def bud(tag, context, *flags):
    buildah("bud", "--isolation", "chroot", "--pull-never", "--layers", "--tag", tag, *flags, context)


def install_tools():
    if missing := [
        package for tool, packages in TOOLS.items() if not shutil.which(tool) for package in packages.split()
    ]:
        run(ROOT / "scripts/apt-install", *missing)


def build_base():
    """Debian with Python, whose pip trusts the authorities and uses the index that this machine's does."""
    if BASE in buildah("images", "--format", "{{.Name}}:{{.Tag}}", capture_output=True).stdout.split():
        return
    rootfs = WORK / "rootfs"
    if not (rootfs / "usr/bin/python3").exists() or (rootfs / "debootstrap").exists():
        packages = "--include=python3,python3-venv,ca-certificates"
        run("unshare", "--mount", "debootstrap", "--variant=minbase", packages, "bookworm", rootfs)
    shutil.rmtree(rootfs / "var/cache/apt", ignore_errors=True)
    shutil.copyfile(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, rootfs / "etc/pip.pem")
    index = f"index-url = {url}\n" if (url := os.environ.get("PIP_INDEX_URL")) else ""
    (rootfs / "etc/pip.conf").write_text(f"[global]\ncert = /etc/pip.pem\n{index}")
    container = buildah("from", "scratch", capture_output=True).stdout.strip()
    buildah("add", "--quiet", container, rootfs, "/")
    buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah("commit", "--rm", container, BASE)


def build_pause():
    folder = WORK / "pause"
    folder.mkdir(exist_ok=True)
    run("gcc", "-static", "-x", "c", "-o", folder / "pause", "-", input=PAUSE_SOURCE)
    (folder / "Dockerfile").write_text('FROM scratch\nCOPY pause /pause\nENTRYPOINT ["/pause"]\n')
    bud(PAUSE, folder)


def build():
    WORK.mkdir(parents=True, exist_ok=True)
    install_tools()
    build_base()
    build_pause()
    bud(HEALTHGUARD, ROOT, "--build-arg", f"BASE={BASE}")
    for image, archive in ARCHIVES.items():
        archive.unlink(missing_ok=True)
        buildah("push", "--quiet", image, f"docker-archive:{archive}:{image}")


if __name__ == "__main__":
    build()
