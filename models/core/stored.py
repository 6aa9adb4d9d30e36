"""How a class declares the state that checkpoints keep.

Each field has a stored name that is separate from its Python name. A checkpoint with a field that no class
declares is an error, so a stored name can only be changed or dropped by a migration.
"""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from typing import Any, TypeVar, dataclass_transform

from pydantic import ConfigDict, with_config

State = TypeVar("State")


def stored(name: str, *, default: object = MISSING, factory: Callable[[], object] | None = None) -> Any:
    """A field that is added after a release needs a default, which older checkpoints then get."""
    metadata = {"alias": name}
    return field(default_factory=factory, metadata=metadata) if factory else field(default=default, metadata=metadata)


@dataclass_transform(field_specifiers=(stored,))
def state(cls: type[State]) -> type[State]:
    return with_config(ConfigDict(extra="forbid"))(dataclass(cls))
