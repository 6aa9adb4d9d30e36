"""What all NVML readers share. Every call that they make is read-only."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import pynvml as nvml

Handle = Any
Values = dict[str, float]
Result = TypeVar("Result")

# An unsupported call is retried after this long, since switching MIG on or off changes what is supported.
RETRY_UNSUPPORTED_S = 60.0

# The value of `recovery_action` that asks for a GPU reset.
RESET_ACTION = 1

LOST_ERRORS = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_GPU_NOT_FOUND)
_UNSUPPORTED = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND, nvml.NVML_ERROR_NO_PERMISSION)
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class GpuLostError(Exception):
    pass


class Caller:
    """Makes NVML calls for one GPU.

    A failed call loses only its own values, and an unsupported one is skipped for a while.
    """

    def __init__(self, handle: Handle, parent: "Caller | None" = None) -> None:
        """`parent` is the physical GPU's, if this handle is a MIG instance's."""
        self.handle = handle
        self.had_unknown_error = False
        self.needs_reset = False
        self._parent = parent
        self._skip_until: dict[object, float] = {}

    def first_of(self, *reads: Callable[[Handle], Result]) -> Result | None:
        """The result of the first of these calls that succeeds."""
        for read in reads:
            if read in self._skip_until and time.monotonic() < self._skip_until[read]:
                continue
            try:
                return read(self.handle)
            except nvml.NVMLError as error:
                if error.value in LOST_ERRORS:
                    raise GpuLostError from error
                if error.value in _UNSUPPORTED:
                    self._skip_until[read] = time.monotonic() + RETRY_UNSUPPORTED_S
                self.had_unknown_error |= error.value == nvml.NVML_ERROR_UNKNOWN
                (self._parent or self).needs_reset |= error.value == nvml.NVML_ERROR_RESET_REQUIRED
            except Exception:
                # The binding and the driver have different versions, or the driver returned invalid text.
                self._skip_until[read] = time.monotonic() + RETRY_UNSUPPORTED_S
        return None


@contextmanager
def optional() -> Iterator[None]:
    """For a call that may fail. An answer that the GPU needs a reset is still passed on to the `Caller`."""
    try:
        yield
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
            raise


def asking_for_reset(values: Values) -> Values:
    """The driver's own recovery action takes precedence, since it may be a reboot."""
    return values | {"recovery_action": values.get("recovery_action") or RESET_ACTION}


def field_values(handle: Handle, fields: Sequence[int | tuple[int, int]]) -> list[float | None]:
    # The call succeeds even when entries fail, and a failed entry reads as 0.
    entries = nvml.nvmlDeviceGetFieldValues(handle, list(fields))
    if any(entry.nvmlReturn == nvml.NVML_ERROR_RESET_REQUIRED for entry in entries):
        raise nvml.NVMLError(nvml.NVML_ERROR_RESET_REQUIRED)
    return [
        getattr(entry.value, _VALUE_MEMBERS[entry.valueType])
        if entry.nvmlReturn == nvml.NVML_SUCCESS and entry.valueType < len(_VALUE_MEMBERS)
        else None
        for entry in entries
    ]
