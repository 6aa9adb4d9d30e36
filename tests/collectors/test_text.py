"""Compression and encodings, from files and from pipes."""

import bz2
import gzip
import io
import lzma
import random
import subprocess
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from gpuvigil.collectors.recordings.text import BUFFER_BYTES, read_lines
from gpuvigil.schemas.compression import zstd
from gpuvigil.schemas.errors import InputError

LINES = ["timestamp, node, temperature.gpu [°C]", *(f"2026/04/21 16:13:1{n}, müller, 27" for n in range(5))]
TEXT = "\n".join(LINES) + "\n"


def zipped(content, *other_names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", content)
        for name in other_names:
            archive.writestr(name, "other")
    return buffer.getvalue()


STREAMS = {
    "gzip": gzip.compress,
    "bzip2": lambda data: bz2.compress(data, 1),
    "xz": lzma.compress,
    "zstd": zstd.compress,
}
FORMATS = STREAMS | {"plain": bytes, "zip": lambda data: zipped(data, "__MACOSX/._log.csv")}
ENCODED = {name: TEXT.encode(name) for name in ("utf-8", "cp1252", "utf-16-le", "utf-16-be")} | {
    f"{name} with a BOM": f"\ufeff{TEXT}".encode(name)
    for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
}


def lines_of(path):
    return [line for _, line in read_lines(path, lambda _: None)]


def ascii_lines(size):
    noise = random.Random(0)
    return [noise.randbytes(50).hex() for _ in range(size // 100)]


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="log"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return saved


@pytest.mark.parametrize("compression", FORMATS)
@pytest.mark.parametrize("encoding", ENCODED)
def test_each_encoding_reads_in_each_compression_whatever_the_file_is_called(saved, compression, encoding):
    assert lines_of(saved(FORMATS[compression](ENCODED[encoding]), "log.gz")) == LINES


@pytest.mark.parametrize("encoding", ENCODED)
def test_nul_padding_does_not_hide_the_encoding(saved, encoding):
    assert lines_of(saved(ENCODED[encoding] + bytes(4096))) == LINES


@pytest.mark.parametrize("compression", [*STREAMS, "plain"])
def test_a_pipe_of_several_compressed_parts_reads_whole(saved, compression):
    path = saved(FORMATS[compression](ENCODED["utf-16-le"]))

    with subprocess.Popen(["cat", path, path], stdout=subprocess.PIPE) as cat:
        assert lines_of(Path(f"/dev/fd/{cat.stdout.fileno()}")) == LINES * 2


@pytest.mark.parametrize(("encoding", "last"), [("utf-8", "müller"), ("cp1252", "m\ufffdller")])
def test_text_after_an_ascii_sample_is_utf_8(saved, encoding, last):
    start = ascii_lines(BUFFER_BYTES + 1000)

    assert lines_of(saved("\n".join([*start, "müller"]).encode(encoding))) == [*start, last]


@pytest.mark.parametrize(("compression", "size"), [("gzip", BUFFER_BYTES // 2), *((each, 10**6) for each in STREAMS)])
def test_a_file_that_is_cut_short_gives_its_whole_lines_and_a_warning(saved, caplog, compression, size):
    lines = ascii_lines(size)
    whole = STREAMS[compression]("\n".join(lines).encode())

    found = lines_of(saved(whole[: len(whole) * 3 // 4]))

    assert len(found) > len(lines) / 3
    assert found == lines[: len(found)]
    assert "cut short" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(zipped(TEXT)[:-30], "cut short"), (zipped(TEXT, "second.csv"), "not one plain file"), (b"BZh junk", "damaged")],
    ids=["cut zip", "two files", "junk"],
)
def test_what_cannot_be_unpacked_is_refused_with_the_cause(saved, content, cause):
    with pytest.raises(InputError, match=cause):
        lines_of(saved(content))


@pytest.mark.parametrize("compression", ["plain", "gzip", "zip"])
def test_a_large_file_is_streamed_and_reports_its_progress(saved, compression):
    line, count, steps = b"0123456789" * 20 + b"\n", 200_000, []
    path = saved(FORMATS[compression](line * count))

    tracemalloc.start()
    try:
        found = sum(1 for _ in read_lines(path, steps.append))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert found == count
    assert peak < len(line) * count / 3
    assert sum(steps) == pytest.approx(path.stat().st_size, rel=0.1)
