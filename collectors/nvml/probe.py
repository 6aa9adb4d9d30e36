"""The child process. For each line on standard input it reads every GPU and answers with a line of JSON.

One thread reads the GPUs in turn. If it is slow, each GPU that is left gets its own, so a call that hangs on one
leaves the others reporting. The main thread reads the events, so those of a GPU that hangs still arrive.
"""

import os
import signal
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, BinaryIO

import pynvml as nvml
from msgspec import json

from gpuvigil.collectors.nvml.calls import GpuLostError, asking_for_reset
from gpuvigil.collectors.nvml.events import GPU_UNAVAILABLE, RECOVERY_ACTION, EventListener, Notice, as_xids
from gpuvigil.collectors.nvml.gpu_reader import GpuReader

READ_DEADLINE_S = 0.8
# The first read makes every slow call, on every GPU.
FIRST_READ_DEADLINE_S = 4.0
# Threads that read at once hand over the GIL at every call, which costs more than the calls.
HEAD_START_S = 0.1
STALE_AFTER_S = 5.0

Reply = dict[str, Any]

_INIT_FAILURES = {
    nvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found. Install the NVIDIA driver, or give the container its GPUs. "
        "With no GPU at hand, try `gpuvigil demo`."
    ),
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded. Run `modprobe nvidia`, or reboot.",
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the loaded driver is not the one installed. Reboot the node.",
    nvml.NVML_ERROR_NO_PERMISSION: "permission denied. This user needs access to /dev/nvidia*.",
    nvml.NVML_ERROR_RESET_REQUIRED: "a GPU needs a reset. Run `nvidia-smi --gpu-reset`, or reboot.",
}


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self.reader: GpuReader | None = None
        self._listener = EventListener()
        self._notices: list[Notice] = []
        self._is_unavailable = False
        self._reading: Future[Reply] | None = None
        self._started_at = 0.0

    def read_events(self) -> None:
        """Call this before `claim_read`, so that the readings show what the events announce."""
        self._notices = self._listener.read()
        # With no Xid to name the cause, only the status can say it. A new child process tries the GPU again.
        self._is_unavailable |= Notice(GPU_UNAVAILABLE, 0) in self._notices
        if self.reader and any(notice.type == RECOVERY_ACTION for notice in self._notices):
            self.reader.expire_slow_values()

    def claim_read(self) -> Future[Reply] | None:
        """Where the result of a new read goes. None while one is running, or a recent result awaits collection."""
        if self._reading and not (self._reading.done() and time.monotonic() - self._started_at > STALE_AFTER_S):
            return None
        self._reading, self._started_at = Future(), time.monotonic()
        return self._reading

    def collect(self) -> Reply:
        reply: Reply = {"status": "stalled"}
        if self._reading and self._reading.done():
            reply, self._reading = self._reading.result(), None
        # Registering waits until the GPU has answered, since a hang on this thread would stop every GPU's readings.
        if self.reader and "metrics" in reply:
            self._listener.register(self.reader.handle)
        xids = as_xids(self._notices, reply.get("metrics", {}).get("recovery_action"))
        if self._is_unavailable:
            reply = {"status": "lost"}
        elif self._listener.needs_reset:
            reply["metrics"] = asking_for_reset(reply.get("metrics", {}))
        identity = self.reader.identity if self.reader else {}
        return {
            "index": self.index,
            "identity": identity,
            "hears_xids": self._listener.is_registered,
            "xids": xids,
            **reply,
        }

    @property
    def is_stuck(self) -> bool:
        return bool(self._reading and not self._reading.done())

    def read(self) -> Reply:
        try:
            self.reader = self.reader or GpuReader(self.index)
            return self.reader.read()
        except GpuLostError:
            return {"status": "lost"}
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                return {"metrics": asking_for_reset({})}
            # This process may not open the GPU, as in a container that was given others.
            return {}


def _read_in_turn(unread: deque[tuple[Device, Future[Reply]]]) -> None:
    with suppress(IndexError):
        for device, reading in iter(unread.popleft, None):
            try:
                reading.set_result(device.read())
            except Exception as error:
                reading.set_exception(error)


class Probe:
    def __init__(self) -> None:
        nvml.nvmlInit()
        self._driver_version = None
        with suppress(nvml.NVMLError):
            self._driver_version = nvml.nvmlSystemGetDriverVersion()
        self._devices = [Device(index) for index in range(nvml.nvmlDeviceGetCount())]
        self._deadline_s = FIRST_READ_DEADLINE_S
        # Each GPU can hold one thread forever.
        self._threads = ThreadPoolExecutor(len(self._devices) + 1)

    def sample(self) -> Reply:
        for device in self._devices:
            device.read_events()
        readings = {device: reading for device in self._devices if (reading := device.claim_read())}
        unread = deque(readings.items())
        if wait([self._threads.submit(_read_in_turn, unread)], HEAD_START_S).not_done:
            for _ in range(len(unread)):
                self._threads.submit(_read_in_turn, unread)
            wait(readings.values(), self._deadline_s - HEAD_START_S)
        self._deadline_s = READ_DEADLINE_S
        return {"driver_version": self._driver_version, "gpus": [device.collect() for device in self._devices]}

    def close(self) -> None:
        """Shuts NVML down cleanly, unless a call is still stuck in the driver."""
        if not any(device.is_stuck for device in self._devices):
            for device in self._devices:
                if device.reader:
                    device.reader.close()
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()


def _send(reply: Reply, to: BinaryIO) -> None:
    to.write(json.encode(reply) + b"\n")
    to.flush()


def main() -> None:
    # Signals sent to the process group are meant for the parent, which then closes this process's input.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # Whatever the driver's library prints must not end up among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with suppress(BrokenPipeError):
        try:
            probe = Probe()
        except nvml.NVMLError as error:
            cause = _INIT_FAILURES.get(error.value, f"NVML error {error.value}. Check that nvidia-smi works here.")
            _send({"error": cause}, replies)
        else:
            for _request in sys.stdin:
                _send(probe.sample(), replies)
            probe.close()
    # A normal exit would wait for threads that are stuck in the driver.
    os._exit(0)


if __name__ == "__main__":
    main()
