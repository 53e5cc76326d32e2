import os
import pwd
import re
from pathlib import Path

import pytest

from healthguard.config.settings import load_config
from tests.clusters.processes import Process, free_port, wait_for
from tests.install.support import analyze, mode, setting, tree

ME = pwd.getpwuid(os.geteuid()).pw_name
EXAMPLE = re.compile(r"^#\w.*\n(?:#  .*\n)*", re.MULTILINE)
UNIT = "healthguard-controller.service"


def test_it_observes_and_has_a_secret_of_its_own(cli):
    assert cli("init", "--json").json["files"] == ["healthguard.yaml", "secret"]
    assert cli("init", "a/b").code == 0
    file = load_config(Path("a/b/healthguard.yaml")).file
    assert (file.mode, file.state, file.schedulers) == ("observe", Path("a/b/state"), [])
    assert mode(file.secret_file) == 0o600
    assert len(file.secret_file.read_text()) > 64 and file.secret_file.read_text() != Path("secret").read_text()


@pytest.mark.parametrize("name", ["healthguard.yaml", "secret", UNIT])
def test_it_replaces_nothing(cli, tmp_path, name):
    Path(name).write_text("mine")
    before = tree(tmp_path)
    result = cli("init", "--systemd", ME)
    assert result.code == 1 and name in result.err
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["file"], "not a folder"), (["--systemd", "no such"], "no user"), (["a\nb", "--systemd", ME], "cannot hold")],
)
def test_bad_input(cli, arguments, cause):
    Path("file").touch()
    result = cli("init", *arguments)
    assert result.code == 1 and cause in result.err
    assert os.listdir() == ["file"]


def test_each_example_is_valid_alone_and_with_the_others(cli):
    cli("init")
    path = Path("healthguard.yaml")
    text = path.read_text()
    for name in re.findall(r"_file: (\w+\.\w+)", text):
        Path(name).write_text("https://example.org/x" if name.endswith(".url") else "0" * 32)
    examples = EXAMPLE.findall(text)
    assert len(examples) >= 6 and not re.search(r"^#(  |\S)", EXAMPLE.sub("", text), re.MULTILINE)
    for chosen in [*([one] for one in examples), examples]:
        edited = text
        for example in chosen:
            edited = edited.replace(example, re.sub(r"(?m)^#", "", example))
        path.write_text(edited)
        file = load_config(path).file
        assert all(getattr(file, example[1:].partition(":")[0]) for example in chosen)


def test_the_unit_starts_a_controller_that_takes_the_secrets_tokens(cli, tmp_path):
    folder, port = tmp_path / "odd 100% $HOME", free_port()
    assert cli("init", str(folder), "--systemd", ME).code == 0
    config, unit = folder / "healthguard.yaml", folder / UNIT
    state = f"/var/lib/{setting(unit, 'StateDirectory')[0]}"
    assert load_config(config).file.state == Path(state) != Path("/var/lib/healthguard")
    assert setting(unit, "User") == [ME]

    config.write_text(config.read_text().replace(state, "state").replace(":9470", f":{port}"))
    Path("token").write_text(cli("token", "--config", str(config), "--viewer", "me").out)
    process = Process(setting(unit, "ExecStart"), tmp_path / "log", cwd="/")
    try:
        wait_for(lambda: "started" in process.output() or process.popen.poll() is not None, "the controller", 60)
        status = ["status", "--controller", f"127.0.0.1:{port}", "--json"]
        assert cli(*status, "--token-file", "token").json["controller"]["mode"] == "observe"
        assert "401" in cli(*status).err
    finally:
        assert process.stop() == 0, process.output()


@pytest.mark.servers
def test_systemd_accepts_the_unit_and_finds_it_confined(cli, tmp_path):
    cli("init", "--systemd", ME)
    assert UNIT not in analyze("verify", tmp_path / UNIT)
    analyze("security", "--offline=true", "--threshold=20", Path(__file__).parents[2] / "slurm" / UNIT)


def test_the_services_user_gets_the_secret_and_nothing_else(cli):
    """Only root can give a file away."""
    result = cli("init", "--systemd", "nobody")
    owners = {name: Path(name).owner() for name in os.listdir()}
    if ME == "root":
        assert owners == {"secret": "nobody", "healthguard.yaml": "root", UNIT: "root"}
    else:
        assert "only root" in result.err and not owners
