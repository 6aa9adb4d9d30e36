import gzip
import io
import tarfile
import zipfile

import pytest

from gpuvigil.collectors.recordings import archives
from gpuvigil.schemas.errors import InputError
from tests.support.smi_output import faults

CSV = b"timestamp, index, pci.bus_id, power.draw\n2026/01/05 13:00:00, 0, 00000000:10:00.0, 70\n"
DMESG = b"[Mon Jan  5 13:00:01 2026] NVRM: Xid (PCI:0000:10:00): 48, pid=1, An uncorrectable error\n"


def packed(name, files):
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for path, content in files.items():
                archive.writestr(path, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w" if name.endswith(".tar") else "w:gz") as archive:
            for path, content in files.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue(), name


@pytest.mark.parametrize("name", ["n1.zip", "n1.tar", "n1.tar.gz", "n1.tgz"])
def test_a_nodes_logs_are_joined_and_other_files_are_left_out(read, caplog, name):
    files = {"logs/gpu.csv.gz": gzip.compress(CSV), "logs/dmesg.txt": DMESG, "README": b"Our logs.", "._x": b"\0\5"}

    records = read(*packed(name, files))

    assert ({record.node for record in records}, faults(records)) == ({"n1"}, [("xid", [0])])
    assert "left out 1 of 3 files, first README" in caplog.text


@pytest.mark.parametrize(
    ("paths", "nodes"),
    [
        (["gpu01.csv", "gpu02.csv"], {"gpu01", "gpu02"}),
        (["./x/a/nvidia-smi.csv", "./x/b/nvidia-smi.csv"], {"a", "b"}),
        (["a/run.csv", "b/run.csv"], {"a/run", "b/run"}),
        (["a-gpu.csv", "a/var/log/gpu.log"], {"a"}),
        (["../a.csv", "/b.csv"], {"a", "b"}),
    ],
)
def test_nodes_are_named_by_their_files_or_folders(read, paths, nodes):
    assert {record.node for record in read(*packed("all.tar", dict.fromkeys(paths, CSV)))} == nodes


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (packed("a.zip", {"a.txt": b"one", "b.txt": b"two"}), "holds no recording. a.txt"),
        (packed("a.tar", {}), "no files"),
        (packed("a.zip", {"[Content_Types].xml": b"", "xl/sheet1.xml": b""}), "workbook"),
        (packed("a.tar", {"a.csv": CSV, "b.csv": CSV.replace(b"2026/01/05", b"01/05/2026")}), "b.csv: .*--date-order"),
        ((packed("a.tgz", {"a.csv": CSV})[0][:60], "a.tgz"), "cannot be unpacked"),
    ],
    ids=["no logs", "empty", "workbook", "a bad log", "cut short"],
)
def test_a_bad_archive_is_refused_with_the_cause(read, archive, cause):
    with pytest.raises(InputError, match=cause):
        read(*archive)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES"])
def test_an_archive_past_a_limit_is_refused(read, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 1)

    with pytest.raises(InputError, match="holds more than"):
        read(*packed("a.zip", {"a.csv": CSV, "b.csv": CSV}))
