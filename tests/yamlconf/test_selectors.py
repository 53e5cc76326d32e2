import pytest

from healthguard.model.errors import InputError
from healthguard.model.selector import Facts
from healthguard.yamlconf.loader import load_document
from healthguard.yamlconf.selectors import SelectorSection


def selector(text):
    return load_document(text, "s.yaml", SelectorSection).compile()


def test_nodes_are_one_hostlist_or_several():
    for text in ("nodes: gpu[01-02],login", "nodes: ['gpu[01-02]', login]"):
        covered = [name for name in ("GPU02.example", "gpu03", "login") if selector(text).covers(Facts(name))]
        assert covered == ["GPU02.example", "login"]


def test_each_key_takes_one_value_or_a_list():
    compiled = selector(
        "{model: '*H100*', partition: [a, 2], feature: ib, team: [x], labels: {v: 1.10, g: [true, '']}}"
    )
    assert (compiled.model, compiled.partition) == (("*H100*",), ("a", "2"))
    assert (compiled.feature, compiled.team) == (("ib",), ("x",))
    assert compiled.labels == {"v": ("1.10",), "g": ("true", "")}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{}", "selector is empty"),
        ("nodes: null", "selector is empty"),
        ("nodes: []", "list is empty"),
        ("labels: {}", "'labels' is empty"),
        ("model: ' '", "'model' is empty"),
        ("labels: {pool: }", "'pool' needs a value"),
        ("labels: pool=train", "must be a mapping"),
        ("nodes: gpu*", "not a hostlist"),
        ("nodes: gpu[3-1]", "not a hostlist"),
        ("node: gpu1", "did you mean 'nodes'?"),
    ],
)
def test_mistakes(text, words):
    with pytest.raises(InputError) as caught:
        selector(text)
    [problem] = caught.value.problems
    assert words in problem.cause
