"""Features are what people look at or try out. None of them takes part in deciding about a node.

Each feature is one folder, with some of these modules:

    schema.py    The JSON that passes between the controller and the command.
    query.py     Builds that JSON from `core.queries`.
    route.py     The controller's side. Its `FEATURE` is a subclass of `Feature`, with routes, tasks and metrics.
    command.py   The command. `--help` imports it, so it imports all else inside its function.
                 `@remote_options` gives it `--controller`, `--token-file` and `--ca-file`.
    text.py      Prints the JSON for people.
"""

FEATURES = {
    "status": "status",
    "inventory": "inventory",
    "usage": "usage",
    "explain": "explain",
    "evidence": "evidence",
    "job": "job",
    "drill": "drill",
    "review": "policy review",
    "recording": None,
    "webui": None,
}
"""Each folder, with its command if it has one. The last word of a command is the name of its function."""
