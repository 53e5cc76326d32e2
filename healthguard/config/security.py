"""Who may reach the controller, and how: TLS and Kubernetes ServiceAccounts."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from healthguard.yamlconf.fields import OneOrMany, RelativePath, Section


def _account(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9\-]*/[a-z0-9][a-z0-9.\-]*", text):
        raise ValueError(f"'{text}' is not a ServiceAccount; write NAMESPACE/NAME, such as healthguard/agent")
    return text


class TlsSection(Section):
    cert_file: RelativePath
    """The certificate in PEM, followed by any intermediate ones."""
    key_file: RelativePath


class ServiceAccountsSection(Section):
    agents: Annotated[OneOrMany[Annotated[str, AfterValidator(_account)]], Field(min_length=1)]
    """Pods that run as one of these may report for the node that they run on."""
    audience: str = Field(default="healthguard", min_length=1)
