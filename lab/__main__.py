"""Runs a command on every node of a new lab, or opens a shell on the first node."""

import argparse
import os
import signal
import sys

from lab.cluster import Lab
from lab.host import LabError


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/lab", description=__doc__)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--rate", default="400mbit", help="of every link, as tc writes it (default: 400mbit)")
    parser.add_argument("--uplink-rate", help="of the storage server's link, if it differs")
    parser.add_argument("--latency-ms", type=float, default=0, help="added to every storage request")
    parser.add_argument("--loss-percent", type=float, default=0, help="of the storage's packets")
    parser.add_argument("--second-rail", action="store_true", help="give storage a network of its own")
    parser.add_argument("command", nargs="*", help="after --; it gets $LAB_SHARED and the usual rank variables")
    options = parser.parse_args()
    try:
        with Lab(
            options.nodes,
            rate=options.rate,
            uplink_rate=options.uplink_rate,
            latency_seconds=options.latency_ms / 1000,
            second_rail=options.second_rail,
        ) as lab:
            if options.loss_percent:
                lab.lose_packets(options.loss_percent)
            print(f"lab: the shared mount is {lab.shared} ($LAB_SHARED)", file=sys.stderr)
            command = options.command or [os.environ.get("SHELL", "sh")]
            nodes = lab.nodes if options.command else lab.nodes[:1]
            signal.signal(signal.SIGINT, lambda *_: None)  # the commands get it too, and end in their own time
            jobs = [node.start(*command, env=env) for node, env in zip(nodes, lab.rank_environments(), strict=False)]
            exit_codes = [job.wait() for job in jobs]
            code = next(filter(None, exit_codes), 0)
            return code if code >= 0 else 128 - code
    except LabError as error:
        print(f"lab: error: {error}", file=sys.stderr)
        return 2


sys.exit(main())
