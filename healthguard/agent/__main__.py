"""The agent's process. `healthguard agent` replaces itself with this one, as `startup` explains.

Its arguments are a file descriptor that holds the options, and the log format.
"""

import sys

from healthguard.memory_budget import block_ssl, block_unused_modules


def main(descriptor: str, log_form: str) -> None:
    block_unused_modules()
    import msgspec

    from healthguard.agent.logs import configure_logging
    from healthguard.agent.settings import AgentOptions
    from healthguard.model.errors import UserError

    with open(int(descriptor), "rb") as handed:
        options = msgspec.json.decode(handed.read(), type=AgentOptions)
    if "https:" not in options.controller.lower():
        block_ssl()
    from healthguard.agent.service import serve

    configure_logging(log_form == "json")
    try:
        serve(options)
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except Exception as error:
        sys.exit(f"the agent failed: {error!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
