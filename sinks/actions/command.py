"""Runs the site's own command. No shell is involved, and no part of an alert is among its arguments."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.errors import InputError
from gpuvigil.sinks.text import one_line

SHOWN_BYTES = 500


def require_command(arguments: Sequence[str]) -> None:
    if arguments and not shutil.which(arguments[0]):
        raise InputError(f"Cannot run {arguments[0]}. actions.command is a program and its arguments, as a list.")


class RunningCommand:
    """A running command.

    It has its own session, and files for its input and output, so that a GPU reset continues if `notify` stops.
    """

    def __init__(self, arguments: Sequence[str], alert: Alert, timeout_s: float) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._timeout_s, self._started_at = timeout_s, time.monotonic()
        # gpuvigil's own variables may hold its secrets.
        env = {name: value for name, value in os.environ.items() if not name.upper().startswith("GPUVIGIL_")}
        with tempfile.TemporaryFile() as stdin:
            stdin.write(alert.encode() + b"\n")
            stdin.seek(0)
            self._process = subprocess.Popen(
                arguments, stdin=stdin, stdout=self._output, stderr=subprocess.STDOUT, env=env, start_new_session=True
            )

    def result(self) -> tuple[bool, str] | None:
        """Whether it succeeded and the end of its output, or None while it runs."""
        status = self._process.poll()
        if status is None:
            if time.monotonic() - self._started_at < self._timeout_s:
                return None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with self._output:
            self._output.seek(max(self._output.seek(0, os.SEEK_END) - SHOWN_BYTES, 0))
            output = one_line(self._output.read(SHOWN_BYTES).decode(errors="replace"), SHOWN_BYTES).strip()
        outcome = f"it was killed after {self._timeout_s:g} s" if status is None else f"it exited with {status}"
        return status == 0, f"{outcome}: {output}" if output else outcome
