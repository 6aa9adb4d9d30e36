"""The GPUs that Slurm has allocated to jobs, even idle ones.

All nodes query the same controller, so the queries are kept small: first this node, then single jobs, and the queue
only if a GPU's job is still unknown.
"""

import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping

from gpuvigil.collectors.jobs.owners import Allocation
from gpuvigil.collectors.source import AbsentError, SourceError

TIMEOUT_S = 20.0

# A user can put any text but a line break in a job's name, so these patterns match from the start of a line.
_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES(?:_IDX)?=(\S*)$", re.M)
_USER = re.compile(r"^ +UserId=([^\s(]{1,255})", re.M)
_IS_RUNNING = re.compile(r"^ +JobState=(RUNNING|SUSPENDED)\b", re.M)
_USED = re.compile(r"^ +GresUsed=(\S*)", re.M)
# Some versions print the type of an untyped GPU as "(null)".
_INDICES = re.compile(r"\bgpu\b(?:[^(,]|\(null\))*\(IDX:([0-9,-]+)\)")
_SPAN = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


class Slurm:
    def __init__(self) -> None:
        self._node: str | None = None
        self._known: list[str] = []

    def allocations(self, running: Mapping[int, list[str]]) -> list[Allocation]:
        """`running` has the jobs whose processes are on each GPU."""
        if not shutil.which("scontrol"):
            raise AbsentError("there is no scontrol")
        # Slurm's name for a node need not be its host name.
        self._node = self._node or next(iter(_run("scontrol", "show", "aliases").split()), None)
        if not self._node:
            raise AbsentError("Slurm does not know this node")
        used = _USED.search(_run("scontrol", "--details", "show", "node", self._node))
        idle = _gpus(used[1] if used else "") - running.keys()
        if not idle:
            return []
        jobs = {*self._known, *(job for each in running.values() for job in each if job.isalnum())}
        found = self._describe(jobs)
        if idle.difference(*(allocation.gpus for allocation in found)):
            queue = _run("squeue", "--noheader", "--all", "--states=R,S", "--format=%A", f"--nodelist={self._node}")
            found += self._describe({*queue.split()} - jobs)
        self._known = [allocation.job for allocation in found]
        return found

    def _describe(self, jobs: Iterable[str]) -> list[Allocation]:
        found = []
        for job in sorted(jobs):
            text = _run("scontrol", "--details", "show", "job", job, may_fail=True)
            # For the first job of an array, scontrol also prints the array's other jobs.
            text = next((part for part in text.split("\n\n") if part.startswith(f"JobId={job} ")), "")
            gpus = frozenset(gpu for nodes, gres in _SHARE.findall(text) if self._is_in(nodes) for gpu in _gpus(gres))
            if gpus and _IS_RUNNING.search(text):
                found.append(Allocation(job, user[1] if (user := _USER.search(text)) else None, gpus))
        return found

    def _is_in(self, nodes: str) -> bool:
        names = _run("scontrol", "show", "hostnames", nodes).split() if "[" in nodes else nodes.split(",")
        return self._node in names


def _gpus(gres: str) -> set[int]:
    spans = (span for indices in _INDICES.findall(gres) for span in _SPAN.findall(indices))
    return {index for first, last in spans for index in range(int(first), int(last or first) + 1)}


def _run(*command: str, may_fail: bool = False) -> str:
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        raise SourceError(f"{command[0]} does not answer") from None
    if done.returncode and not may_fail:
        output = (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2]
        raise SourceError(f"{command[0]} failed ({output[:200]})")
    return done.stdout.decode(errors="replace")
