import json
import socket
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.adapters.sources import pod_resources, pod_resources_grpc
from healthguard.adapters.sources.pod_resources_grpc import CallError
from healthguard.model.report import Gpu, Job, MigSlice
from tests.end_to_end.agent import Agent
from tests.end_to_end.test_agent import FakeNvml, Sink
from tests.standins.pod_resources import PodResources, encode, pod

TRAIN = Job("vision/train", team="vision")
SLICE = Job("vision/train", team="vision", instance=3)


@pytest.fixture
def path():
    """pytest's own folders can be too long for a socket's name."""
    with tempfile.TemporaryDirectory() as folder:
        yield str(Path(folder) / "kubelet.sock")


@pytest.fixture
def kubelet(path):
    with PodResources(path) as server:
        yield server


def jobs(path, timeout=30):
    gpus = [
        Gpu("GPU-a", 0, "0000:3b:00", minor=1, jobs=[Job("stale")]),
        Gpu("GPU-b", 1, "0000:5e:00", minor=0, mig=[MigSlice(3, "MIG-x"), MigSlice(4, "MIG-y")]),
    ]
    allocations, error = pod_resources.read(path, timeout)
    pod_resources.attribute(gpus, allocations)
    return [gpu.jobs for gpu in gpus], error


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        (pod("vision/train"), [[], []]),
        (pod("vision/train", "GPU-a"), [[TRAIN], []]),
        (pod("vision/train", "GPU-a::0", "GPU-a::7", resource="nvidia.com/gpu.shared"), [[TRAIN], []]),
        (pod("vision/train", "MIG-x::1", resource="nvidia.com/mig-1g.10gb"), [[], [SLICE]]),
        (pod("vision/train", "MIG-GPU-b/3/0"), [[], [SLICE]]),
        (pod("vision/train", "nvidia1/vgpu2", "nvidia0/gi3"), [[TRAIN], [SLICE]]),
        (pod("vision/train", "0000:3B:00.0", resource="amd.com/gpu"), [[TRAIN], []]),
        (pod("vision/train", "0000:d8:00.2", resource="nvidia.com/hostdev"), [[], []]),
        (pod("vision/train", "GPU-a", "MIG-new"), [[TRAIN], None]),
        (pod("vision/train", driver="gpu.nvidia.com"), [None, None]),
        (pod("vision/train", driver=""), [None, None]),
        (pod("vision/train", driver="dra.net"), [[], []]),
    ],
)
def test_devices_are_placed_on_their_gpus(kubelet, held, expected):
    kubelet.pods = [pod("kube-system/dns"), held]
    assert jobs(kubelet.path) == (expected, None)


def test_only_a_gpu_that_the_kubelet_offers_is_free(kubelet):
    kubelet.offered = []
    assert jobs(kubelet.path) == ([None, None], None)
    kubelet.offered = ["MIG-y"]
    assert jobs(kubelet.path) == ([None, []], None)


def test_a_reply_may_exceed_the_flow_control_window_but_not_the_limit(kubelet, monkeypatch):
    kubelet.pods = [pod(f"web/{'x' * 200}-{n}") for n in range(1000)]
    kubelet.pods += [pod("vision/train", "GPU-a::0"), pod("nlp/serve", "GPU-a::1")]
    assert jobs(kubelet.path) == ([[TRAIN, Job("nlp/serve", team="nlp")], []], None)
    monkeypatch.setattr(pod_resources_grpc, "LARGEST_REPLY", 1000)
    assert "its reply is over" in jobs(kubelet.path)[1]


def test_a_refusal_or_a_hang_leaves_the_jobs_unknown(kubelet):
    kubelet.refusal = "rejected by rate limit"
    assert jobs(kubelet.path) == ([None, None], f"{kubelet.path}: status 8: rejected by rate limit")
    kubelet.hang = True
    assert jobs(kubelet.path, 0.2) == ([None, None], f"{kubelet.path}: it did not answer in time")


def test_no_socket_is_no_trouble_but_a_dead_or_foreign_one_is(path):
    assert jobs(path) == ([None, None], None)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        assert jobs(path) == ([None, None], f"{path}: Connection refused")
        server.listen()

        def answer():
            with server.accept()[0] as peer:
                peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        found, error = jobs(path)
        assert found == [None, None] and error.startswith(path)


@settings(derandomize=True, deadline=None)
@given(st.data())
def test_a_damaged_reply_is_read_or_refused(data):
    reply = encode("ListResponse", pod_resources=[pod("vision/train", "GPU-a", driver="gpu.nvidia.com")])
    cut = data.draw(st.integers(1, len(reply) - 1))
    with pytest.raises(CallError):
        pod_resources.decode(reply[:cut], None)
    with suppress(CallError):
        pod_resources.decode(reply[:cut] + data.draw(st.binary(min_size=1, max_size=1)) + reply[cut + 1 :], reply)


def test_the_agent_follows_a_kubelet_that_comes_and_fails(path, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml")
    with Sink() as sink, Agent(tmp_path / "agent", sink.url, env=nvml.env | {"PYTHONPROFILEIMPORTTIME": "1"}) as agent:

        def reported(*expected):
            def seen():
                gpus = json.loads(sink.requests[-1].body).get("gpus", []) if sink.requests else []
                return tuple(gpu.get("jobs") for gpu in gpus[:2]) == expected

            agent.wait(seen, f"the jobs {expected}")

        agent.start(pod_resources_socket=path)
        reported(None, None)
        assert "h2.connection" not in agent.log()
        with PodResources(path) as kubelet:
            kubelet.pods = [pod("vision/train", nvml.uuid(1))]
            reported([], [{"id": "vision/train", "team": "vision"}])
            assert "h2.connection" in agent.log()
            kubelet.refusal = "too busy"
            reported(None, None)
            agent.wait(lambda: "too busy" in agent.log(), "the cause")
