import pytest

from healthguard.controller.http.access.tokens import Tokens

SECRET = "0123456789abcdef"


@pytest.mark.parametrize(("role", "name"), [("node", "gpu[01-08]"), ("operator", "Ada L"), ("viewer", "grafana")])
def test_a_token_says_who_holds_it(cli, write, role, name):
    write("secret", SECRET + "\n")
    arguments = "token", "--config", write("c.yaml", "secret_file: secret"), f"--{role}", name
    token = cli(*arguments).out.removesuffix("\n")
    principal = Tokens(SECRET.encode()).principal(token)
    assert (principal.role, principal.name) == (role, name)
    told = cli(*arguments, "--json").json
    again = Tokens(SECRET.encode()).principal(told.pop("token"))
    assert told == {"role": role, "name": name, "id": again.token, "expires": None}
    assert again.token != principal.token


@pytest.mark.parametrize(
    ("config", "arguments", "cause"),
    [
        ("secret_file: secret", [], "exactly one"),
        ("secret_file: secret", ["--node", "", "--operator", "b"], "exactly one"),
        ("secret_file: secret", ["--viewer", " "], "needs a name"),
        ("secret_file: secret", ["--node", "gpu[1-"], "not a hostlist"),
        ("secret_file: short", ["--viewer", "a"], "too short"),
        ("secret_file: absent", ["--viewer", "a"], "absent: there is no such file"),
        ("secret_file: secret", ["--viewer", "a", "--for", "3"], "has no unit"),
        ("version: 1", ["--viewer", "a"], "no 'secret_file'"),
    ],
)
def test_refusals(cli, write, config, arguments, cause):
    write("secret", SECRET)
    write("short", "abc")
    result = cli("token", "--config", write("c.yaml", config), *arguments)
    assert (result.code, result.out) == (1, "")
    assert cause in result.err
