"""Runs `gpuvigil` in a fork of a process that has imported it already. That saves a second or two for each command.

Each still has its own process, environment, signals and exit status.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from unittest.mock import patch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


class Forked:
    """As much of `subprocess.Popen` as the tests use. The command leads a process group of its own."""

    def __init__(self, arguments, env, cwd, out, err, constants):
        self.args = ["gpuvigil", *arguments]
        self._process = _CONTEXT.Process(target=_main, args=(self.args, env, cwd, out, err, constants))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _main(argv, env, cwd, out, err, constants):
    from gpuvigil.cli import main

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    for descriptor, path in enumerate((os.devnull, out, err)):
        os.dup2(os.open(path, os.O_WRONLY if descriptor else os.O_RDONLY), descriptor)
    for module, values in constants.items():
        patch.multiple(module, **values).start()
    sys.argv = argv
    main()
