import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.notifiers.slack import Slack, SlackSettings, escape
from healthguard.model.errors import UserError
from tests.standins import slack
from tests.store.samples import finding, message

HOSTILE = "<!channel> @all <script>x</script> <@U1> <https://evil.example|click> &lt; @here"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    async def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def service(clock):
    with slack.Slack(clock) as running:
        yield running
    assert running.violations == running.mentions == []


@pytest.fixture
def chat(service, clock, monkeypatch):
    monkeypatch.setenv("TEST_SLACK_URL", service.url)
    return Slack(SlackSettings(type="slack", url_env="TEST_SLACK_URL"), NotifierClient(30), clock, clock.sleep)


async def test_a_message_says_what_happened_and_links_to_more(service, chat):
    await chat.send(message(link="https://guard.example/?node=a|b>&c"))
    for words in ("Page:", "Xid 79 on GPU 3", "serial 165", "team vision", "cordoned", "Reboot the node"):
        assert words in service.shown()
    assert service.links == [
        "https://guard.example/?node=a%7Cb%3E&amp;c|Open in healthguard",
        "https://wiki.example/xid79|Runbook",
    ]
    await chat.send(message(status="resolved", test=True))
    assert service.messages[-1]["text"] == "*Resolved:* [TEST] gpu017: Xid 79 on GPU 3"


async def test_text_from_nodes_stays_text(service, chat):
    await chat.send(message(HOSTILE, summary=HOSTILE, findings=[finding(summary=HOSTILE, runbook="")]))
    assert service.shown().count(HOSTILE) == 3
    assert service.links == []


@pytest.mark.parametrize("letter", ["&", "<", "\U0001f525", "@a"])
async def test_a_huge_incident_fits(service, chat, letter):
    text = letter * 5000
    findings = [finding(summary=text, runbook=text, rule=text, clears=text)] * 50
    await chat.send(message(text, summary=text, findings=findings, nodes=[f"{text}{n}x" for n in range(20)]))
    assert "other findings" in service.shown()


@given(st.text("<>&@!a; \n\U0001f525"), st.integers(4, 30))
def test_escaped_text_fits_and_ends_in_no_half_entity(text, limit):
    escaped = escape(text, limit)
    assert len(escaped.encode("utf-16-le")) <= 2 * limit
    assert not set("<>&\n") & set(escaped.replace("&amp;", "").replace("&lt;", "").replace("&gt;", ""))


async def test_a_burst_goes_out_at_one_a_second(service, chat, clock):
    for key in "abcd":
        await chat.send(message(key))
    assert (len(service.messages), len(service.requests), clock.now) == (4, 4, 3)


async def test_a_429_and_a_lost_reply_lose_nothing(service, chat):
    service.throttle(7, times=1)
    service.lose_reply()
    for after in (7, None):
        with pytest.raises(Retry) as caught:
            await chat.send(message())
        assert caught.value.after == after
    await chat.send(message())
    assert service.messages[0] == service.messages[1]


@pytest.mark.parametrize(
    ("status", "body", "kind", "quoted"),
    [
        (400, "invalid_payload", Refused, True),
        (403, "action_prohibited", Refused, True),
        (404, "channel_not_found", Refused, True),
        (410, "channel_is_archived", Refused, True),
        (404, "no_service", Retry, True),
        (500, "rollup_error", Retry, True),
        (404, f"no such page: {slack.Slack.PATH}", Retry, False),
    ],
)
async def test_errors_are_final_or_not_and_never_show_the_url(service, chat, status, body, kind, quoted):
    service.fail(status, body=body.encode())
    with pytest.raises(kind) as caught:
        await chat.send(message())
    assert (body in str(caught.value)) == quoted
    assert "hunter2" not in str(caught.value)


def test_a_misplaced_url_is_refused_unquoted(tmp_path):
    for settings in ({}, {"url_env": "http://127.0.0.1:1/hunter2"}, {"url": "http://127.0.0.1:1/hunter2"}):
        with pytest.raises(ValidationError) as invalid:
            SlackSettings(type="slack", **settings)
        assert "hunter2" not in str(invalid.value)
    (tmp_path / "url").write_text("hunter2")
    with pytest.raises(UserError, match="not a URL") as unusable:
        SlackSettings(type="slack", url_file=tmp_path / "url").build()
    assert "hunter2" not in str(unusable.value)
