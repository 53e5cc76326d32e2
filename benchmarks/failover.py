"""From the end of the leader until the standby has paged for a new fault, with the default lease."""

import sys
import tempfile
import time
from pathlib import Path

from tests.clusters.postgres import Postgres
from tests.end_to_end.running import Healthguard, xid


def take_over(leader, standby, ending, node):
    standby.launch()
    standby.wait(lambda: "standing by" in standby.log(), "a standby")
    sent, began = len(standby.pager.events), time.monotonic()
    getattr(leader.process.popen, ending)()
    standby.wait(lambda: standby.request("POST", "/v1/reports", xid(node))[0] == 200, "the take-over")
    standby.wait(lambda: any(node in str(event) for event in standby.pager.events[sent:]), "the page")
    print(f"{ending}: {time.monotonic() - began:.1f} s", flush=True)
    leader.exit_code()


def main(rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres() as postgres,
        Healthguard(Path(folder, "a")) as leader,
        Healthguard(Path(folder, "b")) as standby,
    ):
        leader.config["state"] = postgres.database()
        (standby.folder / "pd.key").write_text(leader.pager.routing_key)
        standby.pager.close()
        standby.pager, standby.config = leader.pager, leader.config | {"listen": standby.config["listen"]}
        leader.start()
        for number, ending in enumerate(["kill", "terminate"] * rounds):
            take_over(leader, standby, ending, f"gpu{number}")
            leader, standby = standby, leader
        for one in (leader, standby):
            one.kill()
            one.process = None


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
