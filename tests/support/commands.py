"""Runs the installed `gpuvigil` as a user would."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

GPUVIGIL = Path(sys.executable).with_name("gpuvigil")
# Only a failing test waits this long. A busy machine can be several times slower than a quiet one.
PATIENCE_S = 240


def environment(extra=None):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("GPUVIGIL_")}
    return ours | {name: str(value) for name, value in (extra or {}).items()}


def with_constants(module, **constants):
    """Arguments with which Python runs `gpuvigil`, after changing times that are no settings."""
    change = f"from unittest.mock import patch; patch.multiple({module!r}, **{constants}).start()"
    return ["-c", f"{change}; from gpuvigil.cli import main; main()"]


def run(*arguments, env=None, status=0):
    command = [GPUVIGIL, *map(str, arguments)]
    result = subprocess.run(command, env=environment(env), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert status in (None, result.returncode), result.stderr + result.stdout
    return result


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def error_of(*arguments, env=None, status=2):
    """The one line that a failing command prints."""
    result = run(*arguments, env=env, status=status)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def eventually(probe, what="it"):
    began = asked = time.monotonic()
    while not (result := probe()):
        now = time.monotonic()
        assert now < began + PATIENCE_S, f"gave up waiting for {what() if callable(what) else what}"
        # A costly probe would otherwise take the CPU from what it waits for.
        time.sleep(min(0.05 + now - asked, 2))
        asked = time.monotonic()
    return result


class Background:
    """A command in a process group of its own, with its output in files."""

    def __init__(self, folder, arguments, env=None, program=GPUVIGIL):
        self._out, self._err = folder / "stdout", folder / "stderr"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                [program, *map(str, arguments)],
                env=environment(env),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def records(self):
        return json_lines(self.stdout.rpartition("\n")[0])

    def wait_for(self, probe):
        def checked():
            has_ended = self.process.poll() is not None
            result = probe()
            assert result or not has_ended, f"it ended with {self.process.returncode}: {self.stderr}"
            return result

        return eventually(checked, lambda: f"{self.process.args}: {self.stderr}")

    def wait_for_log(self, text, times=1):
        self.wait_for(lambda: self.stderr.count(text) >= times)

    def next_record(self, matches=lambda record: True):
        seen = len(self.records())
        return self.wait_for(lambda: next(filter(matches, self.records()[seen:]), None))

    def events(self):
        return [event for record in self.records() for event in record["events"]]

    def interrupt(self):
        """Ctrl-C. Returns the exit status."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(PATIENCE_S)

    def left_a_process(self):
        try:
            os.killpg(self.process.pid, 0)
        except ProcessLookupError:
            return False
        return True

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
