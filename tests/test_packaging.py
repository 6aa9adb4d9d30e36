import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"app": "gpuvigil"} | {
    name: f"gpuvigil/{name}"
    for name in ("broker", "collectors", "dashboard", "models", "schemas", "simulator", "sinks", "streams")
}


def test_the_wheel_holds_every_source_file_under_one_import_name(tmp_path):
    # Through a source archive, so that nothing left in the checkout can hide a missing file.
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True, cwd=tmp_path
    )

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}

    sources = {
        f"{package}/{path.relative_to(ROOT / folder)}"
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    pages = {f"gpuvigil/{path.relative_to(ROOT)}" for path in (ROOT / "dashboard/static").iterdir()}
    assert packed == sources | pages | {"gpuvigil/py.typed"}


def test_the_image_is_built_from_every_folder():
    assert {f"!{folder}" for folder in FOLDERS} <= set((ROOT / ".dockerignore").read_text().split())
