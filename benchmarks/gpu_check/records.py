"""What the timing scripts share: their command line, and the file of results."""

import argparse
import json
from pathlib import Path


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "timings", type=Path, help="a file that gets a line of JSON for each result"
    )
    parser.add_argument("--rehearse", action="store_true", help="a few miniatures, on the CPU")
    return parser


def save(timings: Path, **record: object) -> None:
    with timings.open("a") as file:
        print(json.dumps(record), file=file)
