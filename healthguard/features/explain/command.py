"""`healthguard explain`."""

from healthguard.terminal.options import Everything, Json, NodeName, Remote, print_json, remote_options


@remote_options
def explain(node: NodeName, *, remote: Remote, everything: Everything = False, as_json: Json = False) -> None:
    """Say why a node is out, or why not, and what brings it back."""
    from healthguard.features.explain.schema import Explanation
    from healthguard.features.explain.text import render
    from healthguard.terminal.client import ask_for, path_segment

    found, body = ask_for(Explanation, remote, f"/v1/nodes/{path_segment(node, 'node')}/explain")
    if as_json:
        print_json(body)
    else:
        print(render(found, everything))
