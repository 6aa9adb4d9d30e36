"""Asks the Slurm jobs on a GPU that degrades to save their work."""

from functools import partial

from gpuvigil.schemas.alerts import Alert
from gpuvigil.sinks.actions.ledger import SIGNAL, Cause, Ledger
from gpuvigil.sinks.actions.settings import SlurmSettings
from gpuvigil.sinks.actions.slurm import Slurm
from gpuvigil.sinks.http import UnavailableError
from gpuvigil.sinks.text import nodes_of


def signal_jobs(alert: Alert, settings: SlurmSettings, ledger: Ledger, objection: str | None) -> None:
    """At most once for each job of an alert."""
    if alert.kind not in settings.checkpoint_kinds:
        return
    slurm = Slurm(settings)
    for job in (each for each in alert.jobs if (SIGNAL, each) not in ledger.served.get(alert.id, ())):
        write = partial(ledger.write, SIGNAL, cause=Cause.of(alert), job=job)
        try:
            if why := objection or slurm.why_not_signal(job, nodes_of(alert)):
                write("refused", reason=why)
                continue
            if not ledger.dry_run:
                write("started", reason=alert.summary)
                slurm.signal(job)
            write("done", reason=alert.summary)
        except UnavailableError as error:
            write("failed", reason=str(error))
