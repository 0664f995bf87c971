"""Stands in for nvidia-smi. The first argument is a JSON list of the GPUs to report."""

import argparse
import json
import sys

UNITS = {"memory.total": "MiB"}


def main():
    gpus = json.loads(sys.argv[1])
    parser = argparse.ArgumentParser(prog="nvidia-smi", allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    options = parser.parse_args(sys.argv[2:])
    if not gpus:
        print("No devices were found")
        return 6
    if not options.query_gpu:
        for gpu in gpus:
            print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
        return 0

    fields, style = options.query_gpu.split(","), options.format.split(",")
    if "csv" not in style:
        parser.error("--query-gpu needs --format=csv")
    for field in fields:
        if field not in gpus[0]:
            print(f'Field "{field}" is not a valid field to query.')
            return 2
    if "noheader" not in style:
        print(", ".join(f"{f} [{UNITS[f]}]" if f in UNITS else f for f in fields))
    units = {} if "nounits" in style else UNITS
    for gpu in gpus:
        print(", ".join(f"{gpu[f]} {units.get(f, '')}".strip() for f in fields))
    return 0


if __name__ == "__main__":
    sys.exit(main())
