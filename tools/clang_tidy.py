"""Runs clang-tidy on every C++ file of a CMake build folder, each once and several at a time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The CPU kernels are one source, compiled once per instruction set. The first set that the build
# has stands for all.
INSTRUCTION_SETS = ("avx2", "neon", "avx512", "baseline")

Command = dict[str, str]


def instruction_set(command: Command) -> str | None:
    """The set named in the object file's path, which holds the target's name and the source's."""
    target_and_source = command["output"].rpartition("CMakeFiles")[2]
    return next((isa for isa in INSTRUCTION_SETS if isa in target_and_source), None)


def commands_to_lint(commands: list[Command]) -> list[Command]:
    built = {instruction_set(command) for command in commands}
    chosen = next((isa for isa in INSTRUCTION_SETS if isa in built), None)
    by_file = {
        command["file"]: command
        for command in commands
        if "nvcc" not in Path(command["command"].split()[0]).name
        and instruction_set(command) in (None, chosen)
    }
    return list(by_file.values())


def passes(file: str, database: str) -> bool:
    # The flags are g++'s, and clang does not know them all.
    lenient = ("-Wno-unknown-warning-option", "-Wno-ignored-optimization-argument")
    config = Path(__file__).resolve().parents[1] / ".clang-tidy"
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p", database, f"--config-file={config}", file]
        + [f"--extra-arg={flag}" for flag in lenient],
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("parts", nargs="*", help="lint only the paths that contain one of these")
    arguments = parser.parse_args()

    commands = commands_to_lint(json.loads((arguments.build / "compile_commands.json").read_text()))
    files = [command["file"] for command in commands]
    if arguments.parts:
        files = [file for file in files if any(part in file for part in arguments.parts)]
    if not files:
        parser.error("no file to lint")
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(commands))
        failures = sum(not ok for ok in pool.map(lambda file: passes(file, database), files))
    print(f"clang-tidy: findings in {failures} of {len(files)} files")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
