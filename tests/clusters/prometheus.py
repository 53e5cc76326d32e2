"""A real Prometheus on loopback. Debian's package is unpacked into the checkout, so no system service is left."""

import fcntl
import json
import os
import shutil
import subprocess
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

from tests.clusters.processes import Process, free_port, wait_for

SERVERS = Path(__file__).resolve().parents[2] / ".servers"


def unpack(package, *files):
    """Returns the folder with these files of a Debian package. It raises when they cannot be had."""
    prefix = SERVERS / package
    prefix.mkdir(parents=True, exist_ok=True)
    with open(prefix / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if missing := [file for file in files if not (prefix / Path(file).name).exists()]:
            with tempfile.TemporaryDirectory(dir=prefix) as scratch:
                download = ["apt-get", "-q", "download", package]
                if subprocess.run(download, cwd=scratch, capture_output=True).returncode:
                    root = [] if os.geteuid() == 0 else ["sudo"]
                    subprocess.run([*root, "apt-get", "-q", "-o", "DPkg::Lock::Timeout=300", "update"], check=True)
                    subprocess.run(download, cwd=scratch, check=True)
                subprocess.run(["dpkg-deb", "--extract", *Path(scratch).glob("*.deb"), scratch], check=True)
                for file in missing:
                    shutil.move(Path(scratch) / file, prefix / Path(file).name)
    return prefix


def install():
    """Returns the program. It does nothing when that is already there."""
    return unpack("prometheus", "usr/bin/prometheus", "usr/bin/promtool") / "prometheus"


def promtool(*arguments, text=None, timeout=120):
    """Fails with its output unless it is content."""
    argv = [install().with_name("promtool"), *arguments]
    done = subprocess.run(argv, input=text, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def backfill(folder, series):
    """Writes blocks for a Prometheus that is then started in `folder`. Each series is its labels, times and values."""
    folder.mkdir(parents=True, exist_ok=True)
    text = folder / "history.txt"
    with open(text, "w") as file:
        for labels, times, values in series:
            pairs = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items() if name != "__name__")
            head = f"{labels['__name__']}{{{pairs}}}"
            file.writelines(f"{head} {float(value)} {time}\n" for time, value in zip(times, values, strict=True))
        file.write("# EOF\n")
    # promtool reads the whole file once for each block.
    promtool(
        "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=2000h", text, folder / "data", timeout=900
    )
    text.unlink()


def job(name, url, labels=None, honor_labels=False, interval="250ms"):
    """A scrape job with one target."""
    target = urllib.parse.urlsplit(url)
    return {
        "job_name": name,
        "scrape_interval": interval,
        "honor_labels": honor_labels,
        "metrics_path": target.path,
        "static_configs": [{"targets": [target.netloc], "labels": labels or {}}],
    }


class Prometheus:
    """Ready when made. Its first scrape follows about five seconds later."""

    def __init__(self, folder, jobs=(), flags=()):
        folder.mkdir(parents=True, exist_ok=True)
        config = folder / "prometheus.yml"
        config.write_text(json.dumps({"scrape_configs": list(jobs)}))
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        flags = [
            *flags,
            f"--config.file={config}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
        ]
        self.process = Process([install(), *flags], folder / "prometheus.log")
        try:
            wait_for(self._ready, "Prometheus to start", timeout=60)
        except BaseException:
            self.process.kill()
            raise

    def _ready(self):
        assert self.process.popen.poll() is None, self.process.output()
        try:
            return self.get("/-/ready")
        except OSError:
            return None

    def get(self, path, **parameters):
        with self._opener.open(f"{self.url}{path}?{urllib.parse.urlencode(parameters)}", timeout=10) as reply:
            return reply.read().decode()

    def query(self, expression):
        return json.loads(self.get("/api/v1/query", query=expression))["data"]["result"]

    def stop(self):
        self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


if __name__ == "__main__":
    print(install())
