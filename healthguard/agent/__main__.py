"""What `healthguard agent` turns into; see `startup`. It takes a descriptor of the settings, and the log's form."""

import sys

from healthguard.lean import go_without

UNUSED = ("bz2", "lzma", "typing_extensions", "_uuid")
"""shutil, msgspec and uuid load these if they can."""


def main(descriptor: str, log_form: str) -> None:
    go_without(*UNUSED)
    import msgspec

    from healthguard.agent.logs import configure_logging
    from healthguard.agent.settings import Settings
    from healthguard.model.errors import UserError

    with open(int(descriptor), "rb") as handed:
        settings = msgspec.json.decode(handed.read(), type=Settings)
    if "https:" not in settings.controller.lower():
        go_without("ssl")
    from healthguard.agent.service import serve

    configure_logging(log_form == "json")
    try:
        serve(settings)
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except Exception as error:
        sys.exit(f"the agent failed: {error!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
