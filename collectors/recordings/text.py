"""A file's lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import zstandard

from gpuvigil.schemas.errors import InputError

log = logging.getLogger(__name__)

MAX_LINE = 1 << 20
_PROGRESS_LINES = 4096
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError, zipfile.BadZipFile)

Line = tuple[int, str]


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    members = [each for each in archive.infolist() if not each.is_dir() and "__MACOSX" not in each.filename]
    if len(members) != 1 or members[0].flag_bits & 1:
        raise InputError("it is a workbook or an archive, not one plain file. Unpack it, or save it as CSV.")
    return archive.open(members[0])


_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
    b"PK\x03\x04": _only_member,
}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("gpuvigil-cp1252", _as_windows_1252)


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, zeros, letters in (
        ("utf-16-le", start[1:8:2], start[:8:2]),
        ("utf-16-be", start[:8:2], start[1:8:2]),
    ):
        if zeros and not any(zeros) and all(letters):
            return encoding
    return "utf-8"


def read_lines(path: Path, advance: Callable[[int], None]) -> Iterator[Line]:
    """Yields the lines that are not blank, numbered. `advance` is told of the file's bytes as they are read."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"{error.strerror}. Check the path and its permissions.") from None
        number = reported = 0
        try:
            for number, line in enumerate(iter(partial(_decoded(file, stack).readline, MAX_LINE), ""), 1):
                if len(line) == MAX_LINE and line.strip("\0"):
                    raise InputError(f"line {number} is longer than {MAX_LINE:,} characters. Is this a recording?")
                if line := _plain(line).strip("\r\n\0\x1a\ufeff "):
                    yield number, line
                if number % _PROGRESS_LINES == 0 and file.seekable():
                    advance(file.tell() - reported)
                    reported = file.tell()
        except (*_DAMAGE, UnicodeError, NotImplementedError) as error:
            if not number:
                raise InputError(f"it is damaged ({error}). Copy it again.") from None
            log.warning("%s is cut short or damaged after line %d (%s). Using what came before.", path, number, error)


def _plain(line: str) -> str:
    """Without a terminal's colours, or the hard spaces of a page that it was copied from."""
    if "\x1b" in line:
        line = _TERMINAL_CODE.sub("", line)
    return line if line.isascii() or line.startswith("{") else line.replace("\N{NO-BREAK SPACE}", " ")


def _decoded(file: io.BufferedReader, stack: ExitStack) -> io.TextIOWrapper:
    start = file.peek(8)
    unpack = next((unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), None)
    if unpack:
        file = io.BufferedReader(stack.enter_context(unpack(file)))
    return io.TextIOWrapper(file, _encoding(file.peek(8)), errors="gpuvigil-cp1252")
