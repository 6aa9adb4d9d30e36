"""A process's job, from its control group."""

import pwd
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gpuvigil.collectors.source import read_text

MAX_ANCESTORS = 32

_SLURM_JOB = re.compile(r"slurm[^\n:]*?/job_([0-9]{1,20})\b")
# From Slurm 26.05 the folder has a unique id, which does not hold the job's number.
_SLUID = re.compile(r"slurm[^\n:]*?/(s[0-9A-HJKMNP-TV-Z]{13})\b")
_STEP_DAEMON = re.compile(r"slurmstepd: \[([0-9]{1,20})\.")
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")


class Owner(NamedTuple):
    job: str | None
    user: str | None
    command: str | None


class Allocation(NamedTuple):
    job: str
    user: str | None
    gpus: frozenset[int]


def pod_uid(cgroups: str) -> str | None:
    match = _POD.search(cgroups)
    return match and match[1].replace("_", "-")


class Owners:
    def __init__(self, root: Path) -> None:
        self._root = root

    def of(self, pid: int) -> Owner:
        cgroups, status = self._file(pid, "cgroup"), self._status(pid)
        slurm_job = self._slurm_job(pid, cgroups)
        # A container's user ids mean nothing on the host.
        user = _user(int(status["Uid"])) if slurm_job and status.get("Uid", "").isdecimal() else None
        return Owner(slurm_job or self._pod(cgroups), user, status.get("Name", "")[:255] or None)

    def job_of(self, pid: int) -> str | None:
        """Skips the lookup of the user, which may block on a directory server."""
        cgroups = self._file(pid, "cgroup")
        return self._slurm_job(pid, cgroups) or self._pod(cgroups)

    def pod_name(self, uid: str) -> str:
        """The kubelet names each pod's log folder namespace_name_uid."""
        folder = next((self._root / "var/log/pods").glob(f"*_*_{uid}"), None)
        return "/".join(folder.name.split("_")[:2])[:255] if folder else f"pod-{uid}"

    def running_pods(self) -> set[str]:
        return set(filter(None, (pod_uid(read_text(path)) for path in (self._root / "proc").glob("[0-9]*/cgroup"))))

    def _pod(self, cgroups: str) -> str | None:
        uid = pod_uid(cgroups)
        return uid and self.pod_name(uid)

    def _slurm_job(self, pid: int, cgroups: str) -> str | None:
        if match := _SLURM_JOB.search(cgroups):
            return match[1]
        if not (sluid := _SLUID.search(cgroups)):
            return None
        for _ in range(MAX_ANCESTORS):
            status = self._status(pid)
            if status.get("Name") == "slurmstepd" and (title := _STEP_DAEMON.match(self._file(pid, "cmdline"))):
                return title[1]
            if not status.get("PPid", "").isdecimal():
                break
            pid = int(status["PPid"])
        return sluid[1]

    def _status(self, pid: int) -> dict[str, str]:
        return dict(re.findall(r"^(Name|PPid|Uid):\t([^\t\n]{0,64})", self._file(pid, "status"), re.M))

    def _file(self, pid: int, name: str) -> str:
        return read_text(self._root / "proc" / str(pid) / name)


@lru_cache(maxsize=4096)
def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)
