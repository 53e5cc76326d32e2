"""The controller pod's first step. It makes a signing secret unless there is one, and a token for `kubectl exec`."""

import os
import secrets
import sys
from pathlib import Path

config, secret, token = map(Path, sys.argv[1:])
os.umask(0o077)
if not secret.exists():
    if not os.access(secret.parent, os.W_OK):
        sys.exit(f"{secret} is missing and cannot be made: auth.existingSecret needs the key '{secret.name}'")
    draft = secret.with_suffix(".new")
    with open(draft, "w") as file:
        print(secrets.token_hex(32), file=file, flush=True)
        os.fsync(file.fileno())
    draft.rename(secret)
with open(token, "w") as file:
    os.dup2(file.fileno(), sys.stdout.fileno())
os.execvp("healthguard", ["healthguard", "token", "--config", str(config), "--viewer", "kubectl-exec"])
