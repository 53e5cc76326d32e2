import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from healthguard.adapters.formats.exposition import ExpositionParser
from healthguard.model.errors import InputError

WANTED = ("heat", "heat_max", "job:load")


def parser(interpret=dict):
    return ExpositionParser(lambda name: name.strip() if name.strip() in WANTED else None, interpret)


def entry(name, labels, time, value):
    return (name, frozenset(labels.items()), time), "nan" if math.isnan(value) else value


def ours(reader, text):
    groups = reader.parse(text, "scrape")
    return dict(entry(name, g.labels, g.time, value) for g in groups for name, value in g.values.items())


def theirs(text):
    return dict(
        entry(s.name, s.labels, round((s.timestamp or 0) * 1000), s.value)
        for family in text_string_to_metric_families(text)
        for s in family.samples
        if s.name in WANTED
    )


label_values = st.text(st.sampled_from('ab1 ,="{}\\\n#n°'), max_size=8)
label_sets = st.dictionaries(st.sampled_from(["gpu", "UUID", "pod", "_x9"]), label_values, max_size=4)


@st.composite
def scrapes(draw):
    pool = draw(st.lists(label_sets, min_size=1, max_size=4))
    families = []
    for name in draw(st.lists(st.sampled_from([*WANTED, "other", "heat_"]), unique=True)):
        family = Metric(name, draw(label_values), "gauge")
        for labels in draw(st.lists(st.sampled_from(pool), max_size=4)):
            family.add_sample(name, labels, draw(st.floats()), draw(st.sampled_from([None, None, 1800000000, 7])))
        families.append(family)
    registry = CollectorRegistry()
    registry.register(type("Collector", (), {"collect": lambda _: families})())
    return generate_latest(registry).decode()


@given(st.lists(scrapes(), min_size=1, max_size=3))
def test_agrees_with_prometheus_client_scrape_after_scrape(texts):
    reader = parser()
    for text in [*texts, texts[-1]]:
        assert ours(reader, text) == theirs(text)


@given(st.lists(st.sampled_from(["heat", "{", "}", 'a="', '"', "\\", ",", " ", "1", "#", "\n", "."])).map("".join))
def test_any_text_is_read_or_refused_the_same_with_and_without_the_cache(text):
    def outcome(reader):
        try:
            return ours(reader, text)
        except InputError as error:
            return str(error)

    warm = parser()
    warm.parse('heat 1\nheat{a=""} 1\nheat{a="1"} 1\nheat{a="}"} 1\n', "scrape")
    assert outcome(warm) == outcome(parser())


@pytest.mark.parametrize(
    "line",
    [
        'heat{a="1",b="2"} 5',
        '  heat { a = "1", b="2", }\t5.0  ',
        'heat{a="1",b="2"} 5e0\r',
        'heat{a="1","b"="2"} 5',
        'heat{a="1",b="2"} 5 # {trace="x"} 9 1',
    ],
)
def test_spellings_of_one_sample(line):
    assert parser().parse(line + "\n# EOF\n", "scrape") == [({"a": "1", "b": "2"}, 0, {"heat": 5})]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('heat{a="1"} 5,5', "'5,5' is not a number"),
        ('heat{a="1"} 5 6 7', "is not a number"),
        ('heat{a="1"}', "no value"),
        ("heat", "no value"),
        ("heat{a=1} 5", "labels"),
        ('heat{a="1" b="2"} 5', "labels"),
        ("heat{5", "labels"),
        ('heat{a="1', "cut off"),
        ('heat{a="1"} 35.', "cut off"),
    ],
)
def test_a_malformed_line_is_named(line, cause):
    with pytest.raises(InputError, match=f"^saved.prom:3: heat: .*{cause}"):
        parser().parse(f'heat 1\nheat{{a="1"}} 1\n{line}', "saved.prom")


def test_labels_are_parsed_once_and_only_for_wanted_metrics():
    seen = []
    reader = parser(seen.append)
    for _ in range(3):
        reader.parse('heat{a="1"} 1\nheat_max{a="1"} 2\nother{a="2"} 3\nother{broken\n', "scrape")
    assert seen == [{"a": "1"}]


def test_only_the_last_scrapes_label_sets_are_kept():
    seen = []
    reader = parser(lambda labels: seen.append(labels["pod"]))
    for pod in "aaba":
        reader.parse(f'heat{{pod="{pod}"}} 1\n', "scrape")
    assert seen == ["a", "b", "a"]
