"""Runs the installed `gpuvigil` as a user would."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.support.forked import Forked

GPUVIGIL = Path(sys.executable).with_name("gpuvigil")
# Only a failing test waits this long. A busy machine can be several times slower than a quiet one.
PATIENCE_S = 240


def environment(extra=None):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("GPUVIGIL_")}
    return ours | {name: str(value) for name, value in (extra or {}).items()}


def run(*arguments, env=None, status=0):
    with tempfile.TemporaryDirectory() as folder:
        command = Background(Path(folder), arguments, env, cwd=Path.cwd())
        try:
            command.process.wait()
        finally:
            command.kill()
        result = subprocess.CompletedProcess(arguments, command.process.returncode, command.stdout, command.stderr)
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

    def __init__(self, folder, arguments, env=None, program=None, cwd=None, constants=None):
        """With no `program` it forks `gpuvigil`. `constants` changes times that are no settings, by module."""
        self._out, self._err = folder / "stdout", folder / "stderr"
        arguments, cwd = [*map(str, arguments)], cwd or folder
        # Python reads its own variables only when it starts.
        program = program or (GPUVIGIL if any(name.startswith("PYTHON") for name in env or ()) else None)
        with self._out.open("wb") as out, self._err.open("wb") as err:
            if not program:
                self.process = Forked(arguments, environment(env), cwd, self._out, self._err, constants or {})
                return
            self.process = subprocess.Popen(
                [program, *arguments],
                env=environment(env),
                cwd=cwd,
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
            self.process.kill()
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
