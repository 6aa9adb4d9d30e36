"""The child process. For each line on standard input it reads every GPU and answers with a line of JSON.

Each GPU has a thread of its own, so a call that hangs on one leaves the others reporting.
"""

import ctypes
import json
import os
import signal
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import pynvml as nvml

from gpuvigil.collectors.nvml.calls import GpuLostError, Handle
from gpuvigil.collectors.nvml.gpu_reader import GpuReader

READ_DEADLINE_S = 0.8
# The first read makes every slow call, on all GPUs at once.
FIRST_READ_DEADLINE_S = 4.0
STALE_AFTER_S = 5.0
MAX_EVENTS = 1024

Reply = dict[str, Any]

_INIT_FAILURES = {
    nvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found. Install the NVIDIA driver, or give the container its GPUs. "
        "With no GPU at hand, try `gpuvigil demo`."
    ),
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded. Run `modprobe nvidia`, or reboot.",
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the loaded driver is not the one installed. Reboot the node.",
    nvml.NVML_ERROR_NO_PERMISSION: "permission denied. This user needs access to /dev/nvidia*.",
}


class Device:
    def __init__(self, index: int, event_set: Any) -> None:
        self.index = index
        self.reader: GpuReader | None = None
        self.hears_xids = False
        self._event_set = event_set
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._reading: Future[Reply] | None = None
        self._started_at = 0.0

    def start_read(self) -> Future[Reply] | None:
        """Starts a read, unless an earlier one is still running or has a recent result that has not been collected."""
        if self._reading and not (self._reading.done() and time.monotonic() - self._started_at > STALE_AFTER_S):
            return None
        self._reading, self._started_at = self._thread.submit(self._read), time.monotonic()
        return self._reading

    def collect(self) -> Reply:
        reply: Reply = {"status": "stalled"}
        if self._reading and self._reading.done():
            reply, self._reading = self._reading.result(), None
        return {"index": self.index, "identity": self.reader.identity if self.reader else {}, **reply}

    @property
    def is_stuck(self) -> bool:
        return bool(self._reading and not self._reading.done())

    def _read(self) -> Reply:
        try:
            return (self.reader or self._open()).read()
        except GpuLostError:
            return {"status": "lost"}
        except nvml.NVMLError:
            # This process may not open the GPU, as in a container that was given others.
            return {}

    def _open(self) -> GpuReader:
        self.reader = GpuReader(self.index)
        if self._event_set is not None:
            with suppress(nvml.NVMLError):
                nvml.nvmlDeviceRegisterEvents(self.reader.handle, nvml.nvmlEventTypeXidCriticalError, self._event_set)
                self.hears_xids = True
        return self.reader


class Probe:
    def __init__(self) -> None:
        nvml.nvmlInit()
        self._driver_version = self._event_set = None
        with suppress(nvml.NVMLError):
            self._driver_version = nvml.nvmlSystemGetDriverVersion()
        with suppress(nvml.NVMLError):
            self._event_set = nvml.nvmlEventSetCreate()
        self._devices = [Device(index, self._event_set) for index in range(nvml.nvmlDeviceGetCount())]
        self._deadline_s = FIRST_READ_DEADLINE_S

    def sample(self) -> Reply:
        wait([reading for device in self._devices if (reading := device.start_read())], self._deadline_s)
        self._deadline_s = READ_DEADLINE_S
        return {
            "driver_version": self._driver_version,
            "hears_xids": any(device.hears_xids for device in self._devices),
            "gpus": [device.collect() for device in self._devices],
            "events": self._xids(),
        }

    def close(self) -> None:
        """Shuts NVML down cleanly, unless a call is still stuck in the driver."""
        if not any(device.is_stuck for device in self._devices):
            for device in self._devices:
                if device.reader:
                    device.reader.close()
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()

    def _xids(self) -> list[Reply]:
        # Two handles of one GPU compare unequal, but point to the same place.
        indices = {_address(device.reader.handle): device.index for device in self._devices if device.reader}
        events: list[Reply] = []
        # The wait ends in a timeout error when no event is left.
        with suppress(nvml.NVMLError):
            while self._event_set is not None and len(events) < MAX_EVENTS:
                event = nvml.nvmlEventSetWait(self._event_set, 0)
                code = min(event.eventData, 2**31 - 1)
                events.append({"type": "xid", "gpu": indices.get(_address(event.device)), "code": code})
        return events


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def main() -> None:
    # Signals sent to the process group are meant for the parent, which then closes this process's input.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # Whatever the driver's library prints must not end up among the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with suppress(BrokenPipeError):
        try:
            probe = Probe()
        except nvml.NVMLError as error:
            cause = _INIT_FAILURES.get(error.value, f"NVML error {error.value}. Check that nvidia-smi works here.")
            print(json.dumps({"error": cause}), file=replies, flush=True)
        else:
            for _request in sys.stdin:
                print(json.dumps(probe.sample()), file=replies, flush=True)
            probe.close()
    # A normal exit would wait for threads that are stuck in the driver.
    os._exit(0)


if __name__ == "__main__":
    main()
