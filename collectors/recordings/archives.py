"""Unpacks a zip or tar archive of logs, and names the node that each log is from."""

import re
import shutil
import tarfile
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from xopen import xopen

from gpuvigil.collectors.recordings.file_names import stem_of
from gpuvigil.schemas.errors import InputError

MAX_FILES = 10_000
MAX_BYTES = 16 << 30

_TAR_NAME = re.compile(r"\.(tar(\.\w+)?|t[gx]z|tbz2?|tzst)$", re.I)
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}
# Words that say what a log holds, not where it is from.
_CONTENT_WORDS = re.compile(
    r"(?:(?:^|[-_. ])(?:gpus?|nvidia|smi|q|query|table|dmon|dcgmi?|exporter|metrics|stats|telemetry|csv|bug|report|"
    r"dmesg|kern|kernel|journal|journalctl|var|(?:logs?|syslog|messages)(?:\.\d{1,2})?))+$",
    re.I,
)


class Member(NamedTuple):
    name: PurePosixPath
    saved_at: float
    path: Path  # where it was unpacked


class _Entry(NamedTuple):
    name: str
    size: int
    saved_at: float
    open: Callable[[], IO[bytes] | None]


def unpack(archive: Path, folder: Path) -> list[Member] | None:
    """None if this is no archive, or is a zip of one file. The members get numbers for names, so none can escape."""
    if not archive.is_file() or not (_TAR_NAME.search(archive.name) or zipfile.is_zipfile(archive)):
        return None
    members: list[Member] = []
    size = 0
    try:
        for entry in _tar_entries(archive) if _TAR_NAME.search(archive.name) else _zip_entries(archive):
            size += entry.size
            if size > MAX_BYTES or len(members) == MAX_FILES:
                raise InputError(f"it holds more than {MAX_FILES:,} files or {MAX_BYTES >> 30} GiB. Unpack the logs.")
            name, path = PurePosixPath(entry.name), folder / str(len(members))
            if not _is_metadata(entry.name) and (source := entry.open()):
                with source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
                members.append(Member(name, entry.saved_at, path))
    except InputError:
        raise
    except Exception as error:  # each decompressor has error classes of its own
        raise InputError(f"it is an archive that cannot be unpacked ({error}). Copy it again, or unpack it.") from None
    return sorted(members) if members or _TAR_NAME.search(archive.name) else None


def node_names(members: list[Member], default: str) -> list[str]:
    """`n1.csv`, `n1-dmesg.log` and `n1/var/log/syslog` are all of n1. `a/run.csv` and `b/run.csv` are two nodes."""
    places = []
    for member in members:
        parts = [_CONTENT_WORDS.sub("", stem_of(Path(part))) for part in member.name.parts if part not in ("/", "..")]
        places.append(("", default, *filter(None, parts))[-2:])
    folders = Counter(name for _, name in set(places))
    return [name if folders[name] == 1 else f"{folder}/{name}".lstrip("/")[:255] for folder, name in places]


def _tar_entries(archive: Path) -> Iterator[_Entry]:
    with xopen(archive, "rb", threads=0) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for each in tar:
            if each.isfile():
                yield _Entry(each.name, each.size, each.mtime, partial(tar.extractfile, each))


def _zip_entries(archive: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(archive) as zipped:
        if _WORKBOOK_PARTS.intersection(zipped.namelist()):
            raise InputError("it is a workbook, not one plain file. Save it as CSV.")
        files = [each for each in zipped.infolist() if not each.is_dir() and "__MACOSX" not in each.filename]
        # A zip of one file is only compression, and is streamed.
        for each in files if len(files) > 1 else ():
            saved_at = time.mktime((*each.date_time, 0, 0, -1))
            yield _Entry(each.filename, each.file_size, saved_at, partial(zipped.open, each))


def _is_metadata(name: str) -> bool:
    return PurePosixPath(name).name.startswith(("._", ".DS_Store"))
