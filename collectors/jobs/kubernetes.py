"""The GPUs that the kubelet has allocated to pods, even idle ones.

This reads the kubelet's checkpoint file, and needs no API.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from pydantic import Field, ValidationError

from gpuvigil.collectors.jobs.owners import Allocation, Owners
from gpuvigil.collectors.source import AbsentError, SourceError
from gpuvigil.schemas.base import Model, first_problem

CHECKPOINT = "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"


class _Entry(Model):
    pod: str = Field(alias="PodUID")
    # By NUMA node, or before Kubernetes 1.20 a plain list.
    devices: dict[str, list[str]] | list[str] | None = Field(None, alias="DeviceIDs")


class _Data(Model):
    entries: list[_Entry] | None = Field(None, alias="PodDeviceEntries")


class _Checkpoint(Model):
    data: _Data = Field(alias="Data")


def pod_allocations(root: Path, by_uuid: Mapping[str, int], running: Collection[int]) -> list[Allocation]:
    """`by_uuid` maps the UUIDs of GPUs and MIG instances to GPU indices. GPUs in `running` already have a known job."""
    try:
        entries = _Checkpoint.model_validate_json((root / CHECKPOINT).read_bytes()).data.entries or []
    except FileNotFoundError:
        raise AbsentError("there is no kubelet") from None
    except PermissionError:
        raise SourceError(f"only root may read /{CHECKPOINT}") from None
    except ValidationError as error:
        raise SourceError(f"/{CHECKPOINT} has changed its form ({first_problem(error)})") from None
    idle = [(entry.pod, gpus) for entry in entries if (gpus := _gpus(entry, by_uuid).difference(running))]
    owners = Owners(root)
    # A pod that has ended stays in the file until the next allocation.
    alive = owners.running_pods() if idle else set()
    return [Allocation(owners.pod_name(pod), None, gpus) for pod, gpus in idle if pod in alive]


def _gpus(entry: _Entry, by_uuid: Mapping[str, int]) -> frozenset[int]:
    lists = entry.devices.values() if isinstance(entry.devices, dict) else [entry.devices or []]
    # A time-sliced GPU is offered several times, as GPU-…::0, GPU-…::1 and so on.
    uuids = (re.sub("::[0-9]+$", "", device) for devices in lists for device in devices)
    return frozenset(by_uuid[uuid] for uuid in uuids if uuid in by_uuid)
