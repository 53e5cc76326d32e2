"""`healthguard run`."""

from typing import Annotated

import typer

from healthguard.terminal.options import ConfigPath


def run(
    config: ConfigPath,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Observe only: write to no scheduler or pager.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Log in JSON.")] = False,
) -> None:
    """Run the controller."""
    from healthguard.config.settings import load_config
    from healthguard.controller import tuning
    from healthguard.controller.logs import configure_logging
    from healthguard.controller.self_alerts import page_if_unusable
    from healthguard.controller.service import serve
    from healthguard.features.base import install_features

    configure_logging(as_json)
    loaded = load_config(config)
    tuning.run(page_if_unusable(serve(loaded, dry_run, install_features), loaded, dry_run))
