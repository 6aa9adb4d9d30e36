"""Decides which nodes to hold and to release, and carries out each decision.

It acts on the alerts that are open now, not on each record as it arrives, so rereading the topic repeats no action.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial

from gpuvigil.broker.reader import TopicReader
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.actions import HOLD, RELEASE
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Severity
from gpuvigil.sinks.actions import guards
from gpuvigil.sinks.actions.action_log import CAP_REACHED, COMMAND, PASSED, RELAPSE, ActionLog, AlertRevision, Hold
from gpuvigil.sinks.actions.command import RunningCommand, require_command
from gpuvigil.sinks.actions.kubernetes import Kubernetes
from gpuvigil.sinks.actions.open_alerts import OpenAlerts
from gpuvigil.sinks.actions.scheduler import Nodes, Scheduler
from gpuvigil.sinks.actions.settings import ActionSettings
from gpuvigil.sinks.actions.signals import signal_jobs
from gpuvigil.sinks.actions.slurm import Slurm
from gpuvigil.sinks.alert_records import read_alert
from gpuvigil.sinks.context import NotifyContext
from gpuvigil.sinks.http import RefusedError, UnavailableError
from gpuvigil.sinks.text import nodes_of

log = logging.getLogger(__name__)

ROUND_S = 1.0
MAX_BACKOFF_S = 60.0
_FAILURES = (RefusedError, UnavailableError)
_FINISHED = ("done", "refused")


def action_task(settings: ActionSettings, cluster: str) -> Callable[[NotifyContext], None]:
    """Raises `InputError` at once for settings that cannot work, before the task starts."""
    require_command(settings.command)
    schedulers: list[Scheduler] = [Slurm(settings.slurm)] if settings.slurm and settings.slurm.drain else []
    schedulers += [Kubernetes(settings.kubernetes)] if settings.kubernetes else []
    return lambda context: ActionRunner(settings, cluster, schedulers, context).run()


class ActionRunner:
    def __init__(
        self, settings: ActionSettings, cluster: str, schedulers: Sequence[Scheduler], context: NotifyContext
    ) -> None:
        self._settings, self._cluster, self._schedulers, self._context = settings, cluster, schedulers, context
        self._action_log = ActionLog(context, cluster, dry_run=settings.dry_run)
        self._alerts = OpenAlerts(cluster, settings.kinds)
        self._commands: dict[str, RunningCommand] = {}
        self._has_failed = False
        self._nodes_of = cache(_list_nodes)

    def run(self) -> None:
        kafka, stop = self._context.kafka, self._context.stop
        backoff_s, next_round_at = ROUND_S, 0.0
        with closing(self._action_log), closing(TopicReader(kafka, Topics(kafka.topic_prefix).alerts, stop)) as reader:
            reader.start()
            while not stop.is_set():
                self._action_log.read_verdicts()
                for stored in reader.read():
                    if not isinstance(alert := read_alert(stored), str):
                        self._alerts.update(alert, stored.written_at)
                if reader.has_caught_up and not reader.lag and time.monotonic() >= next_round_at:
                    self._reconcile()
                    backoff_s = min(2 * backoff_s, MAX_BACKOFF_S) if self._has_failed else ROUND_S
                    next_round_at = time.monotonic() + backoff_s

    def _reconcile(self) -> None:
        action_log, self._has_failed = self._action_log, False
        self._nodes_of.cache_clear()
        # The oldest alerts go first, so that at the cap it is the newer ones whose nodes stay in service.
        for alert in sorted(self._alerts.open.values(), key=lambda each: (each.time, each.id)):
            if self._settings.slurm:
                signal_jobs(alert, self._settings.slurm, action_log, self._why_not_act(alert))
            self._hold_relapses(alert)
            self._hold_nodes(alert)
        for node, hold in list(action_log.holds.items()):
            self._advance_hold(node, hold)
        refusals = (action_log.refusals.get(AlertRevision.of(alert), {}) for alert in self._alerts.open.values())
        over_cap = {node for each in refusals for node, why in each.items() if why.startswith(CAP_REACHED)}
        self._context.metrics.nodes_over_cap.set(len(over_cap - action_log.holds.keys()))
        self._context.metrics.nodes_held.set(len(action_log.holds))

    def _hold_relapses(self, alert: Alert) -> None:
        """No guard protects a node on probation. A relapse is likeliest after a boot, when alerts are suppressed."""
        action_log, settings = self._action_log, self._settings
        if alert.cluster != self._cluster or alert.kind not in settings.kinds or alert.severity is Severity.INFO:
            return
        for node in nodes_of(alert):
            since = action_log.probation_since.get(node)
            if since and node not in action_log.holds and 0 <= alert.time.timestamp() - since < settings.probation_s:
                reason = f"{RELAPSE}: {alert.kind}: {alert.summary}"
                action_log.write(HOLD, "done", AlertRevision.of(alert), reason, node=node)

    def _hold_nodes(self, alert: Alert) -> None:
        settings, action_log, cause = self._settings, self._action_log, AlertRevision.of(alert)
        refused, handled = action_log.refusals.get(cause, {}), action_log.handled.get(alert.id, ())
        nodes = [each for each in nodes_of(alert) if each not in refused and (HOLD, each) not in handled]
        if None in refused or not nodes or not (self._schedulers or settings.command):
            return
        if why := guards.why_not_hold(alert, settings) or self._why_not_act(alert):
            action_log.write(HOLD, "refused", cause, why)
            return
        fleets = {scheduler.name: self._nodes_of(scheduler) for scheduler in self._schedulers}
        known = {name: fleet for name, fleet in fleets.items() if isinstance(fleet, Nodes)}
        if len(known) < len(fleets):
            # The cap cannot be checked without the list of nodes. The alert is retried until it is older than
            # max_age_s.
            self._has_failed = True
            return
        for node in nodes:
            why = (
                None
                if node in action_log.holds
                else guards.why_not_hold_another(node, action_log.holds, known, settings)
            )
            action_log.write(
                HOLD, "refused" if why else "done", cause, why or f"{alert.kind}: {alert.summary}", node=node
            )

    def _why_not_act(self, alert: Alert) -> str | None:
        return guards.why_not_act(alert, self._settings, self._cluster, time.time())

    def _advance_hold(self, node: str, hold: Hold) -> None:
        if self._is_command_running(node, hold):
            return
        quiet_since = self._alerts.quiet_since(node, default=hold.since)
        if quiet_since is None:
            self._take_out(node, hold)
        elif self._action_log.passed_at.get(node, 0) > max(hold.since, self._alerts.faulty_since.get(node, 0)):
            self._release(node, hold, PASSED)
        elif self._settings.needs_verify or hold.reason.startswith(RELAPSE):
            return
        elif not quiet_since:
            self._release(node, hold, "its alert was closed by hand")
        elif time.time() - quiet_since >= self._settings.quiet_s:
            self._release(node, hold, f"it has been quiet for {self._settings.quiet_s:g} s")

    def _release(self, node: str, hold: Hold, why: str) -> None:
        taken_out_of = [each for each in self._schedulers if each.take_out_action in hold.steps]
        steps = [self._step(each, each.put_back_action, each.put_back, node, hold, why) for each in taken_out_of]
        if all(steps):
            self._action_log.write(RELEASE, "done", hold.cause, why, node=node)

    def _take_out(self, node: str, hold: Hold) -> None:
        for each in self._schedulers:
            # A fault that returns while a release is half done takes the node out again.
            if hold.steps.pop(each.put_back_action, None):
                hold.steps[each.take_out_action] = "started"
        reason = f"{hold.reason} (alert {hold.cause.alert_id})"
        steps = [
            self._step(each, each.take_out_action, partial(each.take_out, reason=reason), node, hold, hold.reason)
            for each in self._schedulers
        ]
        if all(steps) and self._settings.command and COMMAND not in hold.steps:
            self._start_command(node, hold)

    def _step(
        self, scheduler: Scheduler, action: str, do: Callable[[str], str | None], node: str, hold: Hold, why: str
    ) -> bool:
        """Returns whether the step is finished. A failing step is retried, and its failure is recorded only once."""
        if hold.steps.get(action) in _FINISHED:
            return True
        write = partial(self._action_log.write, action, cause=hold.cause, node=node)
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
        """Runs at most once for a hold, since the command may do something drastic such as a power cycle."""
        settings, alert = self._settings, self._alerts.open.get(hold.cause.alert_id)
        write = partial(self._action_log.write, COMMAND, cause=hold.cause, node=node)
        subjects = [each for each in alert.subjects if each.node == node] if alert else []
        if not (alert and subjects):
            write("refused", reason="its alert is over")
        elif why := self._why_not_act(alert):
            write("refused", reason=why)
        elif settings.dry_run:
            write("done", reason=hold.reason)
        else:
            write("started", reason=hold.reason)
            try:
                for_node = alert.model_copy(update={"subjects": subjects})
                self._commands[node] = RunningCommand(settings.command, for_node, settings.command_timeout_s)
            except OSError as error:
                write("failed", reason=f"cannot run it: {error.strerror}")

    def _is_command_running(self, node: str, hold: Hold) -> bool:
        if hold.steps.get(COMMAND) != "started":
            return False
        command = self._commands.get(node)
        result = command.result() if command else (False, "notify stopped while it ran, so its outcome is unknown")
        if result:
            self._commands.pop(node, None)
            self._action_log.write(COMMAND, "done" if result[0] else "failed", hold.cause, result[1], node=node)
        return not result


def _list_nodes(scheduler: Scheduler) -> Nodes | RefusedError | UnavailableError:
    """Returns a failure instead of raising it, so that it is cached and each round waits for a timeout only once."""
    try:
        return scheduler.nodes()
    except _FAILURES as error:
        log.warning("Cannot list the nodes of %s: %s. Actions wait for it.", scheduler.name, error)
        return error
