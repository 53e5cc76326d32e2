from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, Field, SecretStr

from healthguard.config.policies import builtin_path
from healthguard.model.errors import InputError
from healthguard.yamlconf.fields import Duration, RelativePath, Section
from healthguard.yamlconf.loader import load_document
from healthguard.yamlconf.tree import parse


class Mode(StrEnum):
    OBSERVE = "observe"
    ENFORCE = "enforce"


def refuse(url):
    raise ValueError(f"cannot use {url}")


class Pager(Section):
    type: Literal["pager"]
    key_file: RelativePath
    pager: int = 0


class Hook(Section):
    type: Literal["hook"]
    url: str
    headers: dict[str, str] = {}
    via: Literal["auto", "rest"] = "auto"


class Limits(Section):
    most: int | str = 1
    batch: Annotated[int, Field(ge=1)] = 1


class Settings(Section):
    version: Literal[1] = 1
    name: str = ""
    mode: Mode = Mode.ENFORCE
    wait: Duration = Field(0.0, alias="for")
    loud: bool = False
    token: SecretStr | None = None
    state: Annotated[str, AfterValidator(refuse)] = ""
    limits: Limits = Limits()
    notify: list[Annotated[Pager | Hook, Field(discriminator="type")]] = []


def load(text):
    return load_document(text, "c.yaml", Settings, Path("/etc/site"))


def problems(text):
    with pytest.raises(InputError) as caught:
        load(text)
    assert {problem.file for problem in caught.value.problems} == {"c.yaml"}
    return [(problem.line, problem.cause) for problem in caught.value.problems]


def test_reads_aliases_unions_and_relative_paths():
    settings = load("for: 1h30m\nlimits: {most: 3}\nnotify:\n- {type: pager, key_file: k}\n- {type: hook, url: u}\n")
    assert (settings.wait, settings.limits.most) == (5400, 3)
    assert settings.notify[0].key_file == Path("/etc/site/k")
    assert settings.notify[1].url == "u"


@pytest.mark.parametrize("text", ["true", "1.10", "007", "1e3", "0x1F", "no", "2024-01-02", "12:30"])
def test_text_stays_as_it_was_written(text):
    settings = load(f"name: {text}\ntoken: {text}\nnotify:\n- type: hook\n  url: u\n  headers:\n    {text}: {text}")
    assert settings.name == settings.token.get_secret_value() == text
    assert settings.notify[0].headers == {text: text}


def test_fixed_words_are_read_in_any_case():
    settings = load("version: '1'\nmode: OBSERVE\nloud: Yes\nnotify: [{type: Hook, url: U, via: REST}]")
    assert (settings.version, settings.mode, settings.loud) == (1, Mode.OBSERVE, True)
    assert (settings.notify[0].url, settings.notify[0].via) == ("U", "rest")


def test_merges_yield_to_own_keys_and_to_earlier_merges():
    settings = load(
        "notify:\n- &a {type: hook, url: a}\n- &b {type: hook, url: b, via: rest}\n- {url: c, <<: *b}\n- <<: [*a, *b]"
    )
    assert [(hook.url, hook.via) for hook in settings.notify[2:]] == [("c", "rest"), ("a", "rest")]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffname: a\r\n",
        "%YAML 1.2\n---\nname: a\n...\n",
        "---\nname: a\n---\n",
        "name:\xa0a",
        "name: a\t\n\t\n",
        "name: !!str a",
        "name: a\nnotify:\n# - {type: hook}\nlimits:\ntoken: null",
    ],
)
def test_harmless_forms_read_as_the_clean_one(text):
    assert load(text) == load("name: a")


def test_every_mistake_is_listed_in_line_order():
    text = """\
mode: enforec
fro: 5m
name: a
name: b
limits: {batch: 0, most: [1]}
notify:
  - type: hok
  - url: u
  - type: hook
    ulr: u
  - type: pager
    pager: many
for: 5
"""
    assert problems(text) == [
        (1, "unknown mode 'enforec'; did you mean 'enforce'? Use observe or enforce"),
        (2, "unknown key 'fro'; did you mean 'for'?"),
        (4, "duplicate key 'name'; it is also on line 3"),
        (5, "'most' must be a whole number or text, not a list"),
        (5, "'batch' must be at least 1"),
        (7, "unknown type 'hok'; did you mean 'hook'? Use pager or hook"),
        (8, "the key 'type' is missing"),
        (10, "unknown key 'ulr'; did you mean 'url'?"),
        (11, "the key 'key_file' is missing"),
        (12, "'pager' must be a whole number"),
        (13, "the duration '5' has no unit; write 5s, 5m or 5h"),
    ]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "empty"),
        ("# nothing\n", 1, "empty"),
        ("- a\n- b", 1, "not a list"),
        ("hello", 1, "not plain text"),
        ("name: a\n---\nname: b", 2, "second YAML document"),
        ("limits:\n\tmost: 1", 2, "tab"),
        ("mode: observe\nname: *H100*", 2, "needs quotes"),
        ("name: *", 1, "needs quotes"),
        ("name: !!python/object/apply:os.getcwd []", 1, "tag"),
        ("name: ! lost", 1, "tag"),
        ("name: &a [*a]", 1, "contains it"),
        pytest.param(BOMB, 7, "aliases", id="bomb"),
        pytest.param(TOWER, 32, "nested", id="tower"),
        pytest.param("name: " + "[" * 200, 1, "nested", id="deep"),
        pytest.param("#" * 4_000_001, None, "too large", id="large"),
        ('name: "a\nmode: observe\n', 1, "never closed"),
        ("name: a\nlimits: {most: gpu[1-2]}", 2, "brackets needs quotes"),
        ("name: do this: then that", 1, "colon"),
        ("name: a\nmode:observe\nloud: true", 2, "space after the colon"),
        ("limits:\n    most: 1\n  batch: 2", 3, "indentation"),
        ("```yaml\nname: a\n```", 1, "Markdown"),
        ("name: a\nmode: \x00", 2, "control character"),
        ('name: "C:\\dir"', 1, "backslash"),
        ('name: "\\UFFFFFFFF"', None, "not valid YAML"),
        ("%YAML 1.7\n---\nname: a", None, "not valid YAML"),
        ("name: \u201c*H100*\u201d", 1, "curly quotes"),
        ("limits: {{ limits }}", 1, "template"),
        ("<<: 3", 1, "merges mappings"),
        ("mode:", 1, "'mode' needs a value"),
        ("token:", 1, "'token' has no value"),
        ("limits: {batch: true}", 1, "whole number"),
        ("loud: 7", 1, "true or false"),
        ("notify: {type: hook}", 1, "must be a list"),
        ("notify: [hook]", 1, "each entry of 'notify' must be a mapping"),
        ("limits: {zzz: 1}", 1, "the keys here are most, batch"),
        ("for: 99999d", 1, "ten years"),
        ("notify: [{type: pager, key_file: ~no-such-user/k}]", 1, "no home folder"),
    ],
)
def test_a_mistake_names_its_line_and_cause(text, line, words):
    [(found, cause)] = problems(text)
    assert found == line
    assert words in cause


@pytest.mark.parametrize(
    "text",
    [
        "tokn: s3cr3tXY",
        "token: [s3cr3tXY]",
        "token: *s3cr3tXY",
        "token: !s3cr3tXY",
        'token: "s3cr3tXY',
        "token: s3cr3tXY: x",
        "mode: s3cr3tXY",
        "limits: {token:s3cr3tXY}",
        "limits: {batch: s3cr3tXY}",
        "notify: [{type: s3cr3tXY}]",
        "state: postgresql://me:s3cr3tXY@db/x",
    ],
)
def test_a_secret_is_not_echoed(text):
    assert "s3cr3t" not in str(problems(text))


PIECES = [*"\n\n \t-:,[]{}'\"#|>?!%", ": ", "- ", "\n  ", "&a ", "*a", "<<", "---", "1", "null", "name", "for", "mode"]
PIECES += ["notify", "type", "hook", "limits", "headers"]


@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_loads_or_is_refused_in_plain_words(text):
    try:
        assert isinstance(load(text), Settings)
    except InputError as error:
        assert error.problems
        assert not any("\n" in problem.cause or "Input should" in problem.cause for problem in error.problems)


def test_the_fast_parser_reads_the_built_in_policy_as_the_other_one_does():
    text = builtin_path().read_text()
    assert parse(text, "builtin", packaged=True) == parse(text, "builtin")
