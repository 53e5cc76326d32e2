"""The output of ansible's ad hoc commands and of `pssh -i`: a status line for each host, then what the host printed."""

import re

_HOST = r"(?P<host>\w[\w.-]{0,252}+)"
_ANSIBLE = re.compile(
    rf"{_HOST} \| (?P<status>CHANGED|SUCCESS|FAILED|UNREACHABLE)"
    r"(?: \| rc=(?P<code>-?\d{1,3}) >>$|!?(?: =>|:) )"
)
_PSSH = re.compile(
    rf"\[\d++\] \d\d:\d\d:\d\d \[(?P<status>SUCCESS|FAILURE)\] (?:[\w.-]++@)?{_HOST}(?::\d++)?"
    r"(?: Exited with error code (?P<code>\d{1,3})$)?"
)
_MARKS = (" | rc=", " | UNREACHABLE!", " | FAILED!", " [SUCCESS] ", " [FAILURE] ")
_PROMPT = re.compile(r"(?:\(\S{1,60}\) )?(?:\[?[\w.-]{1,64}+@[^\n$#]{1,300}+[$#]|\$)(?: |$)")
_ADDED = re.compile(r'^Stderr: |non-zero return code$|^ {4}"(?:changed|unreachable)": \w+,?$')
"""What these tools add to a host's output."""
_REASON = re.compile(r' {4}"msg": "(.*)",?$')


def with_host_labels(text: str) -> str:
    """The same lines as clush would print them: each starts with its host, and a failed status is clush's error."""
    if not any(mark in text for mark in _MARKS):
        return text
    lines, host = [], None
    for line in text.split("\n"):
        if found := _ANSIBLE.match(line.strip()) or _PSSH.match(line.strip()):
            host = found["host"]
            if found["code"] not in (None, "0"):
                lines.append(f"clush: {host}: exited with exit code {found['code']}")
            elif found["status"] in ("CHANGED", "SUCCESS"):
                lines.append(f"{host}:")
            else:
                lines.append(f"clush: {host}: {line.strip().removesuffix(' => {')}")
            continue
        host = None if _PROMPT.match(line) else host
        if host and (reason := _REASON.match(line)):
            line = reason[1]
        lines.append(f"{host}: {_ADDED.sub('', line)}" if host else line)
    return "\n".join(lines)
