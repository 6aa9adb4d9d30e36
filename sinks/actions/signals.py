"""Signals the Slurm jobs on a degrading GPU, so that they can save a checkpoint."""

from functools import partial

from gpuvigil.net.http import UnavailableError
from gpuvigil.schemas.alerts import Alert
from gpuvigil.sinks.actions.action_log import SIGNAL, ActionLog, AlertRevision
from gpuvigil.sinks.actions.settings import SlurmSettings
from gpuvigil.sinks.actions.slurm import Slurm
from gpuvigil.sinks.text import nodes_of


def signal_jobs(alert: Alert, settings: SlurmSettings, action_log: ActionLog, refusal: str | None) -> None:
    """Signals each job at most once for an alert. With a `refusal`, it only records that reason."""
    if alert.kind not in settings.checkpoint_kinds:
        return
    slurm = Slurm(settings)
    for job in (job for job in alert.jobs if (SIGNAL, job) not in action_log.handled.get(alert.id, ())):
        write = partial(action_log.write, SIGNAL, cause=AlertRevision.of(alert), job=job)
        try:
            if why := refusal or slurm.why_not_signal(job, nodes_of(alert)):
                write("refused", reason=why)
                continue
            if not action_log.dry_run:
                write("started", reason=alert.summary)
                slurm.signal(job)
            write("done", reason=alert.summary)
        except UnavailableError as error:
            write("failed", reason=str(error))
