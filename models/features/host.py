"""What a host is short of, when its GPUs wait."""

from collections.abc import Sequence

from gpuvigil.schemas.surroundings import Host

# Of all the host's cores, of which the loaders are a few.
WAITING_FOR_DISK_PCT = 5.0
CPUS_FULL_PCT = 90.0
DROPS_PER_S = 100.0


def bottleneck(hosts: Sequence[Host]) -> tuple[str, str] | None:
    """Its name and a clause, for the worst of these hosts."""
    if (iowait := max((host.iowait_pct or 0 for host in hosts), default=0)) >= WAITING_FOR_DISK_PCT:
        return "storage", f"the host waits for storage {iowait:.0f} % of the time"
    if (cpu := max((host.cpu_pct or 0 for host in hosts), default=0)) >= CPUS_FULL_PCT:
        return "cpu", f"the host's CPUs are {cpu:.0f} % busy"
    if (drops := max((host.network_drops_per_s or 0 for host in hosts), default=0)) >= DROPS_PER_S:
        return "network", f"the host's network drops {drops:,.0f} packets a second"
    return None
