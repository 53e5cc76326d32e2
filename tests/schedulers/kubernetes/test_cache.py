import pytest

from healthguard.adapters.schedulers.kubernetes.cache import NodeCache
from tests.schedulers.kubernetes.support import KEY, Recorder, node_json, parsed


def at(version, name="gpu1", **metadata):
    """A node whose view tells which version it came from."""
    return parsed(node_json(name, version, labels={"v": str(version)}, **metadata))


def finish_list(cache, version, *nodes):
    cache.end_list({node.metadata.name: cache.read(node) for node in nodes}, version)


def shown(cache):
    return {name: int(view.labels["v"]) for name, view in cache.observer.views.items()}


@pytest.fixture
def cache():
    cache = NodeCache(KEY)
    cache.observer = Recorder()
    cache.begin_list()
    finish_list(cache, 10, at(5))
    return cache


def test_a_watch_event_older_than_a_reply_is_dropped(cache):
    cache.replied(at(13))
    for version in (12, 13, 14):
        cache.watched(at(version))
    assert [view.labels["v"] for view in cache.observer.heard("changed")] == ["13", "14"]


def test_a_late_reply_does_not_bring_a_deleted_node_back(cache):
    cache.watched(at(11))
    cache.deleted(at(12))
    cache.replied(at(11))
    assert shown(cache) == {}
    assert cache.get("gpu1") is None


def test_a_late_deletion_does_not_remove_the_node_that_followed(cache):
    cache.replied(at(13, uid="uid-2"))
    cache.deleted(at(12))
    assert shown(cache) == {"gpu1": 13}


def test_a_list_keeps_only_the_replies_that_are_newer(cache):
    cache.begin_list()
    cache.replied(at(15, "deleted-before-the-list"))
    cache.replied(at(16, "changed-before-the-list"))
    cache.replied(at(21))
    finish_list(cache, 20, at(5), at(18, "changed-before-the-list"))
    assert shown(cache) == {"gpu1": 21, "changed-before-the-list": 18}


def test_a_restored_cluster_may_go_back(cache):
    cache.replied(at(500))
    cache.fail("down")
    cache.begin_list()
    finish_list(cache, 3, at(2))
    cache.watched(at(4))
    assert shown(cache) == {"gpu1": 4}
