"""Serve a simulated Vast.ai until Ctrl-C."""

import argparse
import json
import shlex
import signal
import tempfile
import threading
from pathlib import Path

from tests.simulators.vast import Image, VastSimulator, faults


def parse_fault(text):
    name, *settings = text.split(",")
    options = {}
    for setting in settings:
        option, _, value = setting.partition("=")
        try:
            options[option] = json.loads(value)
        except ValueError:
            options[option] = value
    try:
        faults.Fault(name, **options)
    except ValueError as unknown:
        raise argparse.ArgumentTypeError(str(unknown)) from None
    return name, options


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulators.vast",
        description=__doc__,
        epilog=faults.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    parser.add_argument("--rate-limits", action="store_true", help="enforce Vast's rate limits")
    parser.add_argument(
        "--fault",
        type=parse_fault,
        action="append",
        default=[],
        metavar="NAME[,OPTION=VALUE...]",
        help="for example bad_gpu or gateway,variant=reset,on=list,times=3 (null: always)",
    )
    arguments = parser.parse_args()

    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    with tempfile.TemporaryDirectory(prefix="vast-simulator-") as folder:
        image = Image(Path(folder, "image"), offline=False)
        with VastSimulator(
            folder, image, rate_limits=arguments.rate_limits, port=arguments.port
        ) as sim:
            for name, options in arguments.fault:
                sim.inject(name, **options)
            for name, value in sim.env().items():
                print(f"export {name}={shlex.quote(value)}", flush=True)
            # With a timeout, because the signal may be delivered to another thread.
            while not interrupted.wait(0.2):
                pass
        print(f"# {len(sim.instances)} rented, {len(sim.billing())} left, ${sim.bill():.4f} billed")


if __name__ == "__main__":
    main()
