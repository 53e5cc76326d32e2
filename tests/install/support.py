"""Reading a systemd unit, and a tree of files."""

import shlex
import subprocess

from tests.clusters import systemd


def setting(unit, key):
    """All the words of a key, over all its lines."""
    values = [line.partition("=")[2] for line in unit.read_text().splitlines() if line.startswith(f"{key}=")]
    return [word.replace("%%", "%").replace("$$", "$") for value in values for word in shlex.split(value)]


def analyze(*words):
    systemd.install()
    done = subprocess.run(["systemd-analyze", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def tree(root):
    """What would show any write."""
    stats = {path: path.lstat() for path in root.rglob("*")}
    return {path: (stat.st_mode, stat.st_ino, path.is_file() and path.read_bytes()) for path, stat in stats.items()}


def mode(path):
    return path.stat().st_mode & 0o7777
