"""Serve a simulated Vast.ai until Ctrl-C."""

import argparse
import json
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.simulators.vast import Image, VastSimulator, default_offers, faults, make_offer


def parse_options(settings):
    """From NAME=VALUE. A value is JSON if it can be, and else text."""
    options = {}
    for setting in settings:
        option, _, value = setting.partition("=")
        try:
            options[option] = json.loads(value)
        except ValueError:
            options[option] = value
    return options


def parse_offer(text):
    fields = parse_options(text.split(","))
    known = {*make_offer(0), "datacenter", "cpu_ghz"} - {"id"}
    if unknown := sorted(fields.keys() - known):
        choices = ", ".join(sorted(known))
        raise argparse.ArgumentTypeError(f"unknown field: {unknown[0]!r}; choose from {choices}")
    return fields


def parse_python(text):
    found = shutil.which(f"python{text}" if text[:1].isdigit() else text)
    if not found:
        raise argparse.ArgumentTypeError(f"no Python {text} was found; give its path")
    if subprocess.run([found, "-c", "import ensurepip, venv"], capture_output=True).returncode:
        raise argparse.ArgumentTypeError(f"{found} cannot make an environment with pip")
    return found


def parse_fault(text):
    name, *settings = text.split(",")
    options = parse_options(settings)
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
    parser.add_argument(
        "--offer",
        type=parse_offer,
        action="append",
        default=[],
        metavar="FIELD=VALUE[,...]",
        help="add an offer, such as 'gpu_name=RTX 5060 Ti,dph_base=0.04,num_gpus=2'; "
        "its other fields follow from these",
    )
    parser.add_argument("--no-default-offers", action="store_true", help="list only those added")
    parser.add_argument(
        "--python",
        type=parse_python,
        help="the image's Python, as a version or a path; it gets pip and nothing else "
        "(default: this one, with pytest)",
    )
    arguments = parser.parse_args()
    offers = [] if arguments.no_default_offers else default_offers()
    offers += (make_offer(1 + index, **fields) for index, fields in enumerate(arguments.offer))

    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    with tempfile.TemporaryDirectory(prefix="vast-simulator-") as folder:
        image = Image(Path(folder, "image"), offline=False, python=arguments.python)
        with VastSimulator(
            folder, image, offers, rate_limits=arguments.rate_limits, port=arguments.port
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
