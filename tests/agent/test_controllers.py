import pytest

from healthguard.agent.client import SKIP_FOR, ControllerReply, LeaderFinder
from healthguard.agent.startup import resolve_options
from healthguard.model.errors import UserError

TAKEN = ControllerReply(200, b"{}")
STANDBY = ControllerReply(503, error="standby", standby=True)
DEAD = ControllerReply(0, error="refused")
FROZEN = ControllerReply(0, error="timed out", timed_out=True)


class Site:
    def __init__(self, **replies):
        self.replies, self.now = replies, 0.0
        self._controllers = LeaderFinder(
            [lambda _, name=name: self._answer(name) for name in replies], lambda: self.now
        )

    def _answer(self, name):
        self._asked += name
        return self.replies[name]

    def post(self, **changes):
        """Who was asked, and the outcome."""
        self.replies |= changes
        self._asked = ""
        reply = self._controllers.post(b"{}")
        return self._asked, reply


def test_it_moves_on_at_once_and_stays_with_the_leader():
    site = Site(a=DEAD, b=STANDBY, c=TAKEN)
    assert site.post() == ("abc", TAKEN)
    assert site.post(a=STANDBY) == ("c", TAKEN)
    assert site.post(c=DEAD, b=TAKEN) == ("cab", TAKEN)


def test_a_frozen_one_does_not_hold_up_each_try_and_is_not_given_up():
    site = Site(a=FROZEN, b=STANDBY)
    asked, reply = site.post()
    assert asked == "ab" and reply.standby and reply.error == "timed out"
    assert site.post(a=TAKEN) == ("b", STANDBY)
    site.now += SKIP_FOR
    assert site.post() == ("a", TAKEN)


def test_the_only_one_is_always_tried():
    site = Site(a=FROZEN)
    assert site.post() == site.post() == ("a", FROZEN)


@pytest.mark.parametrize("status", [400, 401, 413, 429, 503])
def test_the_leaders_refusal_is_what_is_heard(status):
    assert Site(a=STANDBY, b=ControllerReply(status), c=DEAD).post()[1] == ControllerReply(status)


@pytest.mark.parametrize("text", ["[http://a, 'b:1']", "http://a, b:1,", "['http://a,b:1', http://a]"])
def test_the_configuration_takes_a_list_or_commas(tmp_path, text):
    (tmp_path / "agent.yaml").write_text(f"controller: {text}\n")
    assert resolve_options(tmp_path / "agent.yaml", {}).controller == "http://a,b:1"


@pytest.mark.parametrize("urls", [",", "http://a,ftp://b", "http://me:hunter2,x@b"])
def test_each_url_is_checked(urls):
    with pytest.raises(UserError, match="controller's URL") as caught:
        resolve_options(None, {"controller": urls})
    assert "hunter2" not in str(caught.value)
