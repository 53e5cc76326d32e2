"""`healthguard demo`."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from healthguard.terminal.options import Json, print_json

if TYPE_CHECKING:
    from healthguard.tools.demo.demo import StoryLine

Serve = Annotated[
    bool | None,
    typer.Option("--serve/--no-serve", help="Keep the page up after the story, until Ctrl-C. Default: on a terminal."),
]


def demo(
    speed: Annotated[float | None, typer.Option(min=1, help="Simulated seconds to a real one.")] = None,
    serve: Serve = None,
    as_json: Json = False,
) -> None:
    """Watch the real controller guard a simulated fleet. It needs no set-up, and touches no cluster."""
    import asyncio
    import logging

    from healthguard.controller.logs import configure_logging

    configure_logging(as_json=False, level=logging.WARNING)
    interactive = not as_json and sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    serve = interactive if serve is None else serve
    asyncio.run(_run(speed, serve, as_json, browse=interactive and serve and _has_display()))


def _has_display() -> bool:
    """Without one, Python would start a text browser in this very terminal."""
    return sys.platform == "darwin" or any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY"))


async def _run(speed: float | None, serve: bool, as_json: bool, browse: bool) -> None:
    import asyncio
    import signal
    import threading
    import webbrowser

    from healthguard.controller.overview import overview
    from healthguard.features.status.text import print_status
    from healthguard.model.status import FleetStatus
    from healthguard.tools.demo import demo as story
    from healthguard.tools.demo.simulation import GPUS

    speed = speed or story.SPEED
    lines: list[story.StoryLine] = []
    notices = sys.stderr if as_json else sys.stdout
    async with story.running_demo(lines.append if as_json else _print_line) as running:
        if not as_json:
            print(f"This fleet is simulated: {story.NODES} nodes of {GPUS} GPUs, on a clock {speed:.0f} times as fast.")
            print("The controller, its store and the built-in policy are the real ones.")
        if serve or not as_json:
            ending = "" if serve else " (until the story ends; --serve keeps it up)"
            print(f"Watch it at {running.url}{ending}\n", file=notices, flush=True)
        if browse:
            threading.Thread(target=webbrowser.open, args=[running.url], daemon=True).start()
        await running.play(speed)
        controller = running.controller
        queries = controller.core.queries
        nodes = queries.node_status(queries.node_keys(), controller.clock(), detail=False)
        if as_json:
            print_json({"simulated": True, "timeline": lines, "nodes": nodes})
        else:
            print("\nWhat `healthguard status` shows now:\n")
            print_status(FleetStatus(nodes, overview(controller)), everything=False)
        if serve:
            living = asyncio.create_task(running.carry_on())
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, living.cancel)
            sys.stdout.flush()
            print(f"\nThe fleet goes on in real time at {running.url} until Ctrl-C.", file=notices, flush=True)
            await asyncio.wait([living])
            if not living.cancelled():
                living.result()


def _print_line(line: "StoryLine") -> None:
    from healthguard.model.text import one_line
    from healthguard.terminal.printing import coloured

    hours, minutes = divmod(int(line.minute), 60)
    gap = "\n" if line.kind == "simulated" and line.minute > 1 else ""
    typer.echo(f"{gap}{hours}:{minutes:02d}  {coloured(line.kind, 9)}  {line.node}  {one_line(line.text)}")
