"""A table's column that holds a metric."""

from gpuvigil.collectors.recordings.smi.fields import Field

# The unit of an activity whose heading states none. DCGM gives it from 0 to 1, and other loggers in percent.
RATIO_OR_PERCENT = "ratio, or percent once a value is above 1"


class ValueColumn:
    def __init__(self, place: int, field: Field, unit: str, *, decimal_comma: bool) -> None:
        self.place, self.field = place, field
        self.may_be_ratio = unit == RATIO_OR_PERCENT
        self._unit = "" if self.may_be_ratio else unit
        self._decimal_comma = decimal_comma

    def read(self, cell: str) -> float | None:
        value = self.field.read(cell, self._unit, decimal_comma=self._decimal_comma)
        if value is None or not self.may_be_ratio:
            return value
        self.may_be_ratio = value <= 1 and "%" not in cell
        return round(value * 100, 6) if self.may_be_ratio else value

    def read_into(self, values: dict[str, float], cells: list[str]) -> None:
        metric = self.field.metric
        if (value := self.field.joined(values.get(metric), self.read(cells[self.place]))) is not None:
            values[metric] = value
