"""A first configuration for the controller, with its secret."""

import os
import pwd
import secrets
import sys
from pathlib import Path

from healthguard.model.errors import UserError
from healthguard.tools.install.shipped import CONTROLLER_UNIT, unit

CONFIG, SECRET = "healthguard.yaml", "secret"
SERVICE_STATE = "/var/lib/healthguard-controller"


def write_starter(folder: Path, service_user: str | None) -> list[Path]:
    """Writes every file or none, and replaces nothing. Raises UserError."""
    config = Path(__file__).with_name("starter.yaml").read_text()
    files = {CONFIG: (config, 0o644), SECRET: (secrets.token_hex(32) + "\n", 0o600)}
    owner = None
    if service_user is not None:
        owner = _account(service_user)
        arguments = ["run", "--config", str(folder.absolute() / CONFIG)]
        files[CONFIG] = config.replace("\nstate: state\n", f"\nstate: {SERVICE_STATE}\n"), 0o644
        files[CONTROLLER_UNIT] = unit(CONTROLLER_UNIT, sys.executable, arguments, service_user), 0o644
    if existing := [str(folder / name) for name in files if os.path.lexists(folder / name)]:
        raise UserError(f"init replaces nothing, and found {', '.join(existing)}; name another folder")
    written: list[Path] = []
    try:
        if not folder.is_dir():
            folder.mkdir(parents=True)
            folder.chmod(0o755)
        for name, (text, mode) in files.items():
            with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as stream:
                written.append(folder / name)
                os.fchmod(stream.fileno(), mode)
                if owner and name == SECRET and owner.pw_uid != os.geteuid():
                    os.fchown(stream.fileno(), owner.pw_uid, owner.pw_gid)
                stream.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        reason = "it is not a folder" if folder.is_file() else (error.strerror or str(error)).lower()
        raise UserError(f"cannot write to {folder}: {reason}") from None
    return written


def _account(name: str) -> pwd.struct_passwd:
    try:
        account = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise UserError(f"--systemd: this machine has no user {name!r}; with Slurm, name its SlurmUser") from None
    if os.geteuid() not in (0, account.pw_uid):
        raise UserError(f"--systemd: only root can give the secret to {name}")
    return account
