"""A `Runner` in another process, which may have its own environment and may crash."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from benchmarks.runner import Runner

Result = TypeVar("Result")


class WorkerFailure(Exception):
    """The call raised, or the process died. The message says which, in one line."""


class Worker:
    """Starts its process on first use, and again after a crash."""

    def __init__(self, environment: Mapping[str, str], build: str = "") -> None:
        self._environment = environment
        self._build = build
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Runs `function(runner, *arguments)` over there."""
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            self.close()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerFailure(f"crashed ({cause})") from None
        if error:
            if "CUDA error" in error:
                self.close()  # Every later call in that process would fail too.
            raise WorkerFailure(error)
        return result

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def _start(self) -> "subprocess.Popen[bytes]":
        search_path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
        adopt = f"from benchmarks.builds import adopt; adopt({self._build!r}); "
        serve = f"from {__name__} import serve; serve()"
        return subprocess.Popen(
            [sys.executable, "-c", adopt + serve if self._build else serve],
            env={**os.environ, "PYTHONPATH": search_path, **self._environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def close(self) -> None:
        if self._process:
            # Leaving the block closes the pipes, which fails if the process died mid-request.
            with contextlib.suppress(OSError), self._process:
                self._process.kill()
            self._process = None


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not end up among the replies.
    runner = Runner()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        reply: tuple[Any, str | None]
        try:
            reply = function(runner, *arguments), None
        except Exception as error:
            reply = None, f"{type(error).__name__}: {error}".splitlines()[0]
        runner.settle()
        pickle.dump(reply, replies)
        replies.flush()
