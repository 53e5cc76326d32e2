"""Pieces of a message that pagers and chat services share: the runbook's link, and harmless mentions."""

import re

from healthguard.model.messages import Message

_LINK = re.compile(r"https?://[^\s<>\"]*[^\s<>\".,;:)]")
_MENTION = re.compile(r"<(?=[!@#])|(?<![A-Za-z0-9])@(?=\w)")
_ZERO_WIDTH_SPACE = "\u200b"


def runbook_link(message: Message) -> str | None:
    """The first URL in the runbook of the finding that matters most."""
    found = _LINK.search(message.findings[0].runbook[:4096]) if message.findings else None
    return found[0] if found else None


def unmention(text: str) -> str:
    """It reads the same, but no chat service finds `<!channel>` or `@all` in it."""
    return _MENTION.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
