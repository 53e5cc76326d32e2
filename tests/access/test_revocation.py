"""Revocation, expiry and rotation, each while the controller runs and has the token in memory."""

import time
from hashlib import sha256
from types import SimpleNamespace

import jwt
import pytest

from healthguard.controller.http.access.revoked import RevokedTokens, read_revoked
from healthguard.controller.http.access.tokens import Role, Tokens, token_id
from healthguard.model.errors import InputError
from tests.access.support import SECRET, TOKENS, command, looks, metric, open_keys, reports
from tests.controller.rig import running


def without_id(role, name):
    """As the first releases made them."""
    return jwt.encode({"aud": "healthguard", "role": role, "sub": name}, sha256(SECRET.encode()).digest(), "HS256")


@pytest.fixture
def keys(tmp_path):
    return open_keys(tmp_path)


@pytest.fixture
async def rig(tmp_path, keys):
    async with running(tmp_path / "state", tokens=keys) as rig:
        yield rig


@pytest.fixture
def run(tmp_path, capsys, keys):
    async def run(name, *arguments):
        code, out, err = await command(capsys, name, "--config", tmp_path / "healthguard.yaml", *arguments)
        await keys.refresh()
        return out.strip() if code == 0 else err

    return run


async def test_one_token_is_revoked_in_every_spelling(rig, run, tmp_path):
    old, first, second = without_id("viewer", "ana"), *(TOKENS.issue(Role.VIEWER, "ana") for _ in range(2))
    assert [await looks(rig, token) for token in (old, first, second)] == [200, 200, 200]
    (tmp_path / "token").write_text(old + "\n")
    await run("revoke", "--token-file", tmp_path / "token")
    await run("revoke", "--id", token_id(first), "--reason", "in a\nchat")
    assert [await looks(rig, token) for token in (old, old + "=", first, second)] == [401, 401, 401, 200]


async def test_a_holders_tokens_are_revoked_and_a_new_one_works(rig, run):
    people = without_id("operator", "Ada L"), TOKENS.issue(Role.OPERATOR, "Ada L"), TOKENS.issue(Role.OPERATOR, "bo")
    nodes = [without_id("node", "gpu[1-2]"), TOKENS.issue(Role.NODE, "gpu2"), TOKENS.issue(Role.NODE, "gpu3")]
    assert await looks(rig, people[1]) == await reports(rig, nodes[0], "gpu1") == 200
    await run("revoke", "--operator", "ada l")
    await run("revoke", "--node", "GPU2.example.com")
    assert [await looks(rig, token) for token in people] == [401, 401, 200]
    assert [await reports(rig, token, f"gpu{n}") for n, token in enumerate(nodes, 1)] == [401, 401, 200]
    assert await looks(rig, await run("token", "--operator", "Ada L")) == 200
    assert await reports(rig, await run("token", "--node", "gpu2"), "gpu2") == 200


async def test_no_token_is_issued_that_is_revoked_already(run, tmp_path):
    (tmp_path / "revoked").write_text("viewer ana")
    assert "revokes this holder's new tokens too" in await run("token", "--viewer", "ana")


async def test_a_token_expires(rig, run, monkeypatch):
    token, later = await run("token", "--viewer", "ana", "--for", "1h"), time.time() + 3601
    assert await looks(rig, token) == 200
    monkeypatch.setattr(time, "time", lambda: later)
    assert await looks(rig, token) == 401


async def test_a_bad_or_lost_file_revokes_no_fewer_even_after_a_restart(tmp_path, keys, run):
    token, path = TOKENS.issue(Role.VIEWER, "ana"), tmp_path / "revoked"
    async with running(tmp_path / "state", tokens=keys) as rig:
        await run("revoke", "--viewer", "ana")
        path.write_text("version 1\nveiwer ana\n")
        assert "revoked:2: write" in await run("revoke", "--viewer", "bo")
        assert (await looks(rig, token), await metric(rig, "access_failing", key="revoked_file")) == (401, 1)
        with pytest.raises(InputError, match="revoked:2"):
            open_keys(tmp_path)
        path.unlink()
        await keys.refresh()
        assert await looks(rig, token) == 401
        await rig.controller.stored()
    async with running(tmp_path / "state", tokens=(keys := open_keys(tmp_path))) as rig:
        assert await looks(rig, token) == 401
        path.write_text("")
        await keys.refresh()
        assert (await looks(rig, token), await metric(rig, "access_failing", key="revoked_file")) == (200, 0)


async def test_the_secret_is_rotated_with_no_gap(rig, keys, tmp_path):
    old, new = TOKENS.issue(Role.VIEWER, "ana"), Tokens(b"the second secret").issue(Role.VIEWER, "ana")
    assert [await looks(rig, old), await looks(rig, new)] == [200, 401]
    (tmp_path / "old").write_text(SECRET)
    (tmp_path / "secret").write_text("the second secret")
    assert [await looks(rig, new), await looks(rig, old)] == [200, 200]
    assert await metric(rig, "old_secret_requests_total") == 1
    (tmp_path / "secret").write_text("")
    (tmp_path / "old").unlink()
    await keys.refresh()
    assert [await looks(rig, new), await looks(rig, old)] == [200, 401]
    assert await metric(rig, "access_failing", key="secret_file") == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_reads_as_people_save_it(tmp_path, encoding):
    token = TOKENS.issue(Role.VIEWER, "ana")
    text = f"# ours\r\n\r\n  Token\t{token_id(token).upper()} # it's gone\r\nNODE gpu1 Before 2020-01-01\r\n"
    (tmp_path / "revoked").write_bytes(text.encode(encoding))
    revoked = read_revoked(tmp_path / "revoked")
    principals = map(TOKENS.principal, (token, without_id("node", "gpu1"), TOKENS.issue(Role.NODE, "gpu1")))
    assert [revoked.covers(principal) for principal in principals] == [True, True, False]


@pytest.mark.parametrize("line", ["version 2", "token 12", "node gpu[1-", "viewer 'a", "viewer a before soon", "ana"])
def test_a_mistake_names_its_line(line):
    with pytest.raises(InputError, match=r"^revoked:2: "):
        RevokedTokens(f"version 1\n{line}", "revoked")


async def test_lines_that_a_new_file_lacks_are_logged(tmp_path, keys, run, monkeypatch):
    token, lines = TOKENS.issue(Role.VIEWER, "ana"), []
    (tmp_path / "revoked").write_text(f"token {token}\nviewer 'Ada L'  # left\n")
    await keys.refresh()
    (tmp_path / "revoked").unlink()
    await keys.refresh()
    log = SimpleNamespace(warning=lambda _, line: lines.append(line), info=lambda *_, **__: None)
    monkeypatch.setattr("healthguard.controller.http.access.credentials.log", log)
    await run("revoke", "--viewer", "bo")
    assert lines == [f"token {token_id(token)}", "viewer 'Ada L'"]
