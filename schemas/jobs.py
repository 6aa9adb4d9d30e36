"""What a job's name says. The pods of one Kubernetes workload have names of their own, but are one job."""

import re
from functools import lru_cache

# Kubernetes draws generated suffixes from these characters.
_DRAWN = "[bcdfghjklmnpqrstvwxz2456789]"
_REPLICA = re.compile(rf"(.+/.+)-{_DRAWN}{{6,10}}-{_DRAWN}{{5}}")
_RANK = re.compile(rf"(.+/.+?)(-(master|chief|worker|node))?(-\d+)+(-{_DRAWN}{{5}})?")


@lru_cache(maxsize=1 << 16)
def workload_of(job: str) -> str:
    match = _REPLICA.fullmatch(job) or _RANK.fullmatch(job)
    return match[1] if match else job


def is_replica(job: str) -> bool:
    """The pods of a Deployment do not wait for each other."""
    return bool(_REPLICA.fullmatch(job))
