"""Runs the libFuzzer target, starting from the committed corpus. `make fuzz` builds and calls it.

The corpus is one text file, with an input in hexadecimal on each line. A finding is saved beside
the fuzzer, which runs it again when given its path. Once it is mended, add it as a line.
"""

import argparse
import hashlib
import random
import subprocess
import sys
import tempfile
from pathlib import Path

CORPUS = Path(__file__).resolve().parents[1] / "tests/cpp/fuzz/corpus.txt"
# The longest call takes fewer choices than this.
INPUT_BYTES = 160


def write_inputs(folder: Path, inputs: list[bytes]) -> None:
    folder.mkdir(exist_ok=True)
    for data in inputs:
        (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)


def renew_corpus(fuzzer: Path, found: Path) -> None:
    """Keeps a small set of inputs that has the coverage of all."""
    with tempfile.TemporaryDirectory() as merged:
        subprocess.run([fuzzer, "-set_cover_merge=1", "-use_counters=0", merged, found], check=True)
        inputs = [path.read_bytes() for path in sorted(Path(merged).iterdir())]
    CORPUS.write_text("".join(f"{data.hex()}\n" for data in inputs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fuzzer", type=Path)
    parser.add_argument("seconds", type=int)
    parser.add_argument("--renew-corpus", action="store_true", help="from this and earlier runs")
    arguments = parser.parse_args()

    found = arguments.fuzzer.parent / "found"
    # Random inputs are sound calls, and more varied than what mutation alone reaches at first.
    seeded = random.Random(0)
    inputs = [seeded.randbytes(INPUT_BYTES) for _ in range(500)]
    write_inputs(found, inputs + [bytes.fromhex(line) for line in CORPUS.read_text().split()])
    flags = {
        "max_total_time": arguments.seconds,
        "max_len": INPUT_BYTES,
        "len_control": 0,
        "timeout": 60,
        "artifact_prefix": f"{arguments.fuzzer.parent}/",
        "verbosity": 0,
        "print_funcs": 0,
        "print_final_stats": 1,
    }
    command = [arguments.fuzzer, found, *(f"-{flag}={value}" for flag, value in flags.items())]
    status = subprocess.run(command, check=False).returncode
    if status == 0 and arguments.renew_corpus:
        renew_corpus(arguments.fuzzer, found)
    return status


if __name__ == "__main__":
    sys.exit(main())
