"""Decides which nodes to hold and to release, and sees each decision through.

It looks at the alerts that are open now, never at a record as it passes, so reading the topic again does nothing.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial

from gpuvigil.broker.reader import TopicReader
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.alerts import Alert
from gpuvigil.sinks.actions import guards
from gpuvigil.sinks.actions.command import RunningCommand, require_command
from gpuvigil.sinks.actions.kubernetes import Kubernetes
from gpuvigil.sinks.actions.ledger import AT_THE_CAP, COMMAND, HOLD, RELEASE, Cause, Hold, Ledger
from gpuvigil.sinks.actions.scheduler import Nodes, Scheduler
from gpuvigil.sinks.actions.settings import ActionSettings
from gpuvigil.sinks.actions.signals import signal_jobs
from gpuvigil.sinks.actions.slurm import Slurm
from gpuvigil.sinks.actions.troubles import Troubles
from gpuvigil.sinks.history import read_alert
from gpuvigil.sinks.http import RefusedError, UnavailableError
from gpuvigil.sinks.shared import Shared
from gpuvigil.sinks.text import nodes_of

log = logging.getLogger(__name__)

ROUND_S = 1.0
LONGEST_PAUSE_S = 60.0
_FAILURES = (RefusedError, UnavailableError)
_SETTLED = ("done", "refused")


def acting(settings: ActionSettings, cluster: str) -> Callable[[Shared], None]:
    """Raises `InputError` here and now for settings that cannot work."""
    require_command(settings.command)
    schedulers: list[Scheduler] = [Slurm(settings.slurm)] if settings.slurm and settings.slurm.drain else []
    schedulers += [Kubernetes(settings.kubernetes)] if settings.kubernetes else []
    return lambda shared: Warden(settings, cluster, schedulers, shared).run()


class Warden:
    def __init__(self, settings: ActionSettings, cluster: str, schedulers: Sequence[Scheduler], shared: Shared) -> None:
        self._settings, self._cluster, self._schedulers, self._shared = settings, cluster, schedulers, shared
        self._ledger = Ledger(shared, cluster, dry_run=settings.dry_run)
        self._troubles = Troubles(cluster, settings.kinds)
        self._commands: dict[str, RunningCommand] = {}
        self._has_failed = False
        self._nodes_of = cache(_ask_for_nodes)

    def run(self) -> None:
        kafka, stop = self._shared.kafka, self._shared.stop
        pause_s, next_round_at = ROUND_S, 0.0
        with closing(TopicReader(kafka, Topics(kafka.topic_prefix).alerts, stop)) as reader:
            reader.start()
            while not stop.is_set():
                for stored in reader.read():
                    if not isinstance(alert := read_alert(stored), str):
                        self._troubles.note(alert, stored.written_at)
                if reader.has_caught_up and not reader.lag and time.monotonic() >= next_round_at:
                    self._make_a_round()
                    pause_s = min(2 * pause_s, LONGEST_PAUSE_S) if self._has_failed else ROUND_S
                    next_round_at = time.monotonic() + pause_s

    def _make_a_round(self) -> None:
        ledger, self._has_failed = self._ledger, False
        self._nodes_of.cache_clear()
        # The oldest first, so that at the cap it is the later ones that are left.
        for alert in sorted(self._troubles.open.values(), key=lambda each: (each.time, each.id)):
            if self._settings.slurm:
                signal_jobs(alert, self._settings.slurm, ledger, self._against_any_action(alert))
            self._consider(alert)
        for node, hold in list(ledger.holds.items()):
            self._attend_to(node, hold)
        refusals = (ledger.refusals.get(Cause.of(alert), {}) for alert in self._troubles.open.values())
        over_cap = {node for each in refusals for node, why in each.items() if why.startswith(AT_THE_CAP)}
        self._shared.metrics.nodes_over_cap.set(len(over_cap - ledger.holds.keys()))
        self._shared.metrics.nodes_held.set(len(ledger.holds))

    def _consider(self, alert: Alert) -> None:
        settings, ledger, cause = self._settings, self._ledger, Cause.of(alert)
        refused, served = ledger.refusals.get(cause, {}), ledger.served.get(alert.id, ())
        nodes = [each for each in nodes_of(alert) if each not in refused and (HOLD, each) not in served]
        if None in refused or not nodes or not (self._schedulers or settings.command):
            return
        if why := guards.against_holding(alert, settings) or self._against_any_action(alert):
            ledger.write(HOLD, "refused", cause, why)
            return
        fleets = {scheduler.name: self._nodes_of(scheduler) for scheduler in self._schedulers}
        known = {name: fleet for name, fleet in fleets.items() if isinstance(fleet, Nodes)}
        if len(known) < len(fleets):
            # Without the state of the fleet the cap cannot be kept, so this waits, at most until the alert is too old.
            self._has_failed = True
            return
        for node in nodes:
            why = None if node in ledger.holds else guards.against_one_more(node, ledger.holds, known, settings)
            ledger.write(HOLD, "refused" if why else "done", cause, why or f"{alert.kind}: {alert.summary}", node=node)

    def _against_any_action(self, alert: Alert) -> str | None:
        return guards.against_any_action(alert, self._settings, self._cluster, time.time())

    def _attend_to(self, node: str, hold: Hold) -> None:
        if self._command_runs(node, hold):
            return
        quiet_since = self._troubles.quiet_since(node, unknown=hold.since)
        if quiet_since is None:
            self._take_out(node, hold)
        elif not quiet_since:
            self._release(node, hold, "its alert was closed by hand")
        elif time.time() - quiet_since >= self._settings.quiet_s:
            self._release(node, hold, f"it has been quiet for {self._settings.quiet_s:g} s")

    def _release(self, node: str, hold: Hold, why: str) -> None:
        touched = [each for each in self._schedulers if each.taking_out in hold.steps]
        steps = [self._step(each, each.putting_back, each.put_back, node, hold, why) for each in touched]
        if all(steps):
            self._ledger.write(RELEASE, "done", hold.cause, why, node=node)

    def _take_out(self, node: str, hold: Hold) -> None:
        for each in self._schedulers:
            # A fault that returns while a release is half done takes the node out again.
            if hold.steps.pop(each.putting_back, None):
                hold.steps[each.taking_out] = "started"
        reason = f"{hold.reason} (alert {hold.cause.alert_id})"
        steps = [
            self._step(each, each.taking_out, partial(each.take_out, reason=reason), node, hold, hold.reason)
            for each in self._schedulers
        ]
        if all(steps) and self._settings.command and COMMAND not in hold.steps:
            self._start_command(node, hold)

    def _step(
        self, scheduler: Scheduler, action: str, do: Callable[[str], str | None], node: str, hold: Hold, why: str
    ) -> bool:
        """Returns whether it is settled. One that fails is tried again, and recorded once."""
        if hold.steps.get(action) in _SETTLED:
            return True
        write = partial(self._ledger.write, action, cause=hold.cause, node=node)
        if action not in hold.steps and not self._settings.dry_run:
            write("started", reason=why)
        try:
            fleet = self._nodes_of(scheduler)
            if not isinstance(fleet, Nodes):
                raise fleet
            name = fleet.find(node)
            refusal = f"it is no node of {scheduler.name}" if not name else None if self._settings.dry_run else do(name)
        except _FAILURES as error:
            self._has_failed = True
            if hold.steps.get(action) != "failed":
                write("failed", reason=f"{error}. It is tried again")
            return False
        write("refused" if refusal else "done", reason=refusal or why)
        return True

    def _start_command(self, node: str, hold: Hold) -> None:
        """At most once for a hold: a power cycle is not a thing to repeat."""
        settings, alert = self._settings, self._troubles.open.get(hold.cause.alert_id)
        write = partial(self._ledger.write, COMMAND, cause=hold.cause, node=node)
        subjects = [each for each in alert.subjects if each.node == node] if alert else []
        if not (alert and subjects):
            write("refused", reason="its alert is over")
        elif why := self._against_any_action(alert):
            write("refused", reason=why)
        elif settings.dry_run:
            write("done", reason=hold.reason)
        else:
            write("started", reason=hold.reason)
            try:
                own = alert.model_copy(update={"subjects": subjects})
                self._commands[node] = RunningCommand(settings.command, own, settings.command_timeout_s)
            except OSError as error:
                write("failed", reason=f"cannot run it: {error.strerror}")

    def _command_runs(self, node: str, hold: Hold) -> bool:
        if hold.steps.get(COMMAND) != "started":
            return False
        command = self._commands.get(node)
        result = command.result() if command else (False, "notify stopped while it ran, so its outcome is unknown")
        if result:
            self._commands.pop(node, None)
            self._ledger.write(COMMAND, "done" if result[0] else "failed", hold.cause, result[1], node=node)
        return not result


def _ask_for_nodes(scheduler: Scheduler) -> Nodes | RefusedError | UnavailableError:
    """A failure is kept like an answer, so that a scheduler that is away costs a round one wait."""
    try:
        return scheduler.nodes()
    except _FAILURES as error:
        log.warning("Cannot list the nodes of %s: %s. Actions wait for it.", scheduler.name, error)
        return error
