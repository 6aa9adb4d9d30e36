"""Follows the alerts topic, and pages for critical alerts.

GPUVIGIL_BROKERS=kafka:9092 python examples/page_on_critical.py
"""

import gpuvigil


def page(alert: gpuvigil.Alert) -> None:
    """Call your pager here. The alert's id is a good key for it, since the id never changes."""
    print(f"{alert.state.upper()} {alert.id}: {alert.summary}. Action: {alert.action}", flush=True)


# With a group, a restart resumes after the last alert that was handled.
for alert in gpuvigil.subscribe(group="example-pager", from_beginning=True):
    if alert.severity is gpuvigil.Severity.CRITICAL and not alert.suppressed:
        page(alert)
