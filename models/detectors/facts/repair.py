"""Evidence that a GPU has been reset, or its node rebooted. A fault that needs either does not end by going quiet."""

from gpuvigil.models.core.inventory import Sample
from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.kinds import Action
from gpuvigil.schemas.metrics import is_plausible

_ASKED = "recovery_action"
# A reset takes each of these back to nothing.
_CLEARED = (_ASKED, "energy_j", "ecc_uncorrected_total", "ecc_corrected_total", "remap_pending", "retirement_pending")


@state
class Repair:
    """Of one fault, since it last showed."""

    readings: dict[str, float] = stored("readings", factory=dict)
    was_reset: bool = stored("was_reset", default=False)
    was_rebooted: bool = stored("was_rebooted", default=False)

    def observe(self, sample: Sample, key: str, shown_at: float) -> None:
        now = _readings(sample, key)
        cleared = {name for name, value in now.items() if value < self.readings.get(name, 0) / 2}
        if sample.time <= shown_at:
            self.was_reset = self.was_rebooted = False
        elif sample.has_reloaded_driver_since(shown_at) or _ASKED in cleared:
            self.was_reset = self.was_rebooted = True
        elif cleared:
            # A source with no boot time cannot tell a reboot from a reset.
            self.was_reset, self.was_rebooted = True, self.was_rebooted or not sample.record.booted_at
        self.readings |= now

    def is_done(self, action: str) -> bool:
        """A GPU that has been replaced is gone, and its faults with it."""
        if action == Action.REBOOT:
            return self.was_rebooted
        return self.was_reset and action != Action.REPLACE


def _readings(sample: Sample, key: str) -> dict[str, float]:
    """Those of the first GPU stand for a whole node."""
    if not sample.gpus:
        return {}
    place = list(sample.gpus).index(key) if key in sample.gpus else 0
    values = ((name, sample.metrics[name][place]) for name in _CLEARED if name in sample.metrics)
    return {name: value for name, value in values if value is not None and is_plausible(name, value)}
