"""Reads the manual's shell examples, and holds their words against the CLI and the Makefile. It runs nothing."""

import re
import shlex
from functools import cache
from typing import NamedTuple

import typer.main

from healthguard.cli.main import app
from tests.docs.pages import ROOT

ASSIGNMENT = re.compile(r"([A-Z_]+)=")


class Command(NamedTuple):
    words: list[str]
    piped_from: str | None = None
    """The program whose output it reads."""
    output: str | None = None


def commands(text):
    """Each simple command. One that `kubectl exec` runs is listed after it."""
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words, source, output = [], None, None
        for word in (stream := iter([*lexer, ";"])):
            if word == ">":
                output = next(stream)
            elif word in ("|", "&&", "||", "&", ";", "(", ")"):
                if words:
                    yield Command(words, source, output)
                if words[:1] == ["kubectl"] and "exec" in words:
                    yield Command(words[words.index("--") + 1 :], source, output)
                words, source, output = [], words[0] if word == "|" else None, None
            else:
                words.append(word)


@cache
def program():
    return typer.main.get_command(app)


def resolve(arguments):
    """The subcommand's name, itself, and the arguments that are left."""
    command, at = program(), 0
    while at < len(arguments) and hasattr(command, "commands") and not arguments[at].startswith("-"):
        assert arguments[at] in command.commands, f"no such command: {arguments[: at + 1]}"
        command, at = command.commands[arguments[at]], at + 1
    return " ".join(arguments[:at]), command, arguments[at:]


def parse(arguments):
    """The subcommand's name and its parameters. Raises what the CLI would for a usage error."""
    name, command, rest = resolve(arguments)
    assert not hasattr(command, "commands"), f"no command in {arguments}"
    return name, command.make_context(name, rest).params


def options(command):
    return {name for one in command.params for name in (*one.opts, *one.secondary_opts) if name.startswith("--")}


def check_make(arguments):
    makefile = (ROOT / "Makefile").read_text()
    for word in arguments:
        variable = ASSIGNMENT.match(word)
        pattern = rf"^{variable[1]} \?=" if variable else rf"^{re.escape(word)}:"
        assert re.search(pattern, makefile, re.MULTILINE), f"the Makefile has no {word}"
