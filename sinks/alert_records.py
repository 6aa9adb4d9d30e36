"""Decodes the records of the alerts topic."""

from pydantic import ValidationError

from gpuvigil.broker.reader import Stored
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import first_problem


def read_alert(stored: Stored) -> Alert | str:
    """The alert, or the reason why the record is not a valid one."""
    try:
        return Alert.model_validate_json(stored.value)
    except ValidationError as error:
        return f"it is no alert: {first_problem(error)}"
