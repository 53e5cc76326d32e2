"""The syntax of `when`. It turns text into a parse tree, or says what is wrong with the text.

The grammar accepts some wrong forms, such as `a < b < c` and `avg(util)`, so that conditions.py can explain them.
"""

import re
from functools import cache

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

MAX_LENGTH = 2000

_GRAMMAR = r"""
?start: either
?either: both | either _OR both
?both: negation | both _AND negation
?negation: comparison | _NOT negation -> inverse
?comparison: sum (COMPARE sum)*
?sum: product | sum SIGN product -> arithmetic
?product: unary | product TIMES unary -> arithmetic
?unary: atom | SIGN unary -> signed
?atom: NUMBER -> number
     | NAME -> signal
     | NAME WINDOW -> ranged
     | NAME "(" [either] ")" -> call
     | _DEFAULT either "," either ")" -> default
     | NAME "(" either _BY NAME ")" -> grouped
     | "(" either ")"

_DEFAULT.2: /default\s*\(/i
_OR.2: /or\b/i
_AND.2: /and\b/i
_BY.2: /by\b/i
_NOT.2: /not\b/i
COMPARE: /[<>]=?|[=!]=/
SIGN: /[-+]/
TIMES: /[*\/]/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
NAME: /[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z0-9_]+(-[A-Za-z0-9_]+)*)*/
WINDOW: /\[[^\[\]]*\]/
%ignore /\s+/
"""

_OPERATORS = {
    "&&": "and",
    "||": "or",
    "=>": ">=",
    "=<": "<=",
    "=": "==",
    "&": "and",
    "|": "or",
    "!": "not",
    "\u2265": ">=",
    "\u2264": "<=",
    "\u2260": "!=",
    "\u2212": "-",
    "\u2013": "-",
}
_HINTS = {
    "%": "a ratio runs from 0 to 1, so write 80% as 0.8",
    ",": "numbers take a decimal point and no separators, and a window is written as in avg(util[10m])",
    "[": "a window is written as in avg(util[10m])",
    "]": "a window is written as in avg(util[10m])",
    "{": "limit a rule with 'match' or 'exclude'",
}


class ExpressionError(ValueError):
    """All the errors in one condition."""

    def __init__(self, *errors: str) -> None:
        super().__init__("; ".join(errors))
        self.errors = errors


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", lexer="basic")


def parse(text: str) -> Tree[Token]:
    """Raises ExpressionError."""
    if not text.strip():
        raise ExpressionError("the condition is empty")
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"the condition is longer than {MAX_LENGTH} characters; split the rule")
    try:
        return _parser().parse(text)
    except UnexpectedCharacters as error:
        raise ExpressionError(_strange_character(text[error.pos_in_stream :])) from None
    except UnexpectedToken as error:
        raise ExpressionError(_misplaced(error.token, text)) from None


def _strange_character(rest: str) -> str:
    for wrong, right in _OPERATORS.items():
        if rest.startswith(wrong):
            return f"'{wrong}' is not an operator; write '{right}'"
    hint = f"; {_HINTS[rest[0]]}" if rest[0] in _HINTS else ""
    return f"unexpected {rest[0]!r}{hint}"


def _misplaced(token: Token, text: str) -> str:
    if token.type == "$END":
        unclosed = text.count("(") > text.count(")")
        return "a '(' is never closed" if unclosed else f"the condition ends too soon, after '{_last_word(text)}'"
    before = text[: token.start_pos]
    if token in (",", ")") and re.search(r"\bdefault\s*\((?:[^()]|\([^()]*\))*$", before, re.IGNORECASE):
        return "default takes two values, as in default(temperature_limit, 96)"
    if token == ",":
        return _strange_character(token)
    if token.type == "WINDOW":
        return f"the window {token} must follow one signal inside a function, as in avg(util[10m])"
    if token.type == "_BY" or re.search(r"\bby\s*$", before, re.IGNORECASE):
        return "'by' and its group go inside the parentheses, as in median(util by job)"
    if token.lower() == "for":
        return "'for' is a key of the rule, not part of the condition"
    if token.type == "NAME" and re.search(r"(?<![\w.])[\d.]+$", before):
        return f"a number takes no unit, so '{token}' cannot follow it; write it in the signal's own unit"
    if before.rstrip().endswith("<") and token == ">":
        return "'<>' is not an operator; write '!='"
    if not before.strip():
        return f"a condition cannot start with '{token}'"
    return f"unexpected '{token}' after '{_last_word(before)}'"


def _last_word(text: str) -> str:
    return text.split()[-1]
