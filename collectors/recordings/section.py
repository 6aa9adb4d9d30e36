"""What a format is. A file may hold several, one after another, as a pasted terminal session does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from gpuvigil.collectors.recordings.clock import Clock
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.rows import GpuIndices, Parsed


class File:
    """What the sections of one file share."""

    def __init__(self, options: ReadOptions, node: str, latest: dict[str, float], saved_at: float) -> None:
        self.options = options
        self.node = node  # for lines that name none
        self.saved_at = saved_at
        self.notes: dict[str, None] = {}
        self.clock = Clock(options, latest, self.note)
        self.indices = GpuIndices()

    def note(self, text: str) -> None:
        """Tells the user, once, of something that was assumed. The text follows the file's name."""
        self.notes[text] = None


class Section(ABC):
    def __init__(self, file: File) -> None:
        self._file = file

    @classmethod
    @abstractmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        """A reader for what begins with this line, which it is given next."""

    @abstractmethod
    def read(self, line: str) -> Sequence[Parsed]:
        """Raises `BadLineError` for a line that is damaged, or of another format."""

    def read_block(self, lines: Sequence[str]) -> Sequence[Parsed] | None:
        """A quicker way, for lines of which none is unusual. After None, they are read one by one."""
        return None

    def close(self) -> Sequence[Parsed]:
        """What it has held back."""
        return ()
