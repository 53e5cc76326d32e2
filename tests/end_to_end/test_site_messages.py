"""A site's kernel pattern travels from the real controller's policy to the real agent."""

from tests.end_to_end.agent import Agent
from tests.standins.nvml import FakeNvml

SITE = """\
kernel_messages:
  - {name: evicted, class: degrading, pattern: "LustreError: evicted by <server>", explanation: <server> evicted it}
"""


def test_the_agent_finds_a_line_from_before_its_first_directive_and_keeps_the_pattern(guard, tmp_path):
    def counts():
        findings = guard.nodes().get("gpu1", {"findings": []})["findings"]
        return [(finding["summary"], finding["count"]) for finding in findings if finding["rule"] == "host-warning"]

    (tmp_path / "messages.yaml").write_text(SITE)
    with Agent(tmp_path / "agent", guard.url, env=FakeNvml(tmp_path / "nvml").env) as agent:
        agent.write("LustreError: evicted by oss3")
        agent.start()
        guard.start(policies=["builtin", str(tmp_path / "messages.yaml")])
        agent.wait(lambda: counts() == [("oss3 evicted it", 1)], "the finding")
        agent.stop()
        agent.write("LustreError: evicted by oss3")
        agent.start()
        agent.wait(lambda: counts() == [("oss3 evicted it", 2)], "the second line")
