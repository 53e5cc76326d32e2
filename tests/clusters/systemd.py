"""systemd-analyze, which checks units with no systemd running."""

import shutil
import subprocess
from pathlib import Path


def install():
    if not shutil.which("systemd-analyze"):
        subprocess.run([Path(__file__).parents[2] / "scripts/apt-install", "systemd"], check=True)
