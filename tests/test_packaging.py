import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gpuvigil.dashboard.database import Database
from tests.support.commands import environment, run

ROOT = Path(__file__).parents[1]
FOLDERS = {"app": "gpuvigil"} | {
    name: f"gpuvigil/{name}"
    for name in ("broker", "collectors", "dashboard", "models", "schemas", "simulator", "sinks", "streams")
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # Through a source archive, so that nothing left in the checkout can hide a missing file.
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--installer", "uv", "--outdir", folder, ROOT]
    subprocess.run(build, check=True, capture_output=True, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_oldest_libraries_that_it_allows_give_the_same_alerts_and_open_a_history(wheel, traces, tmp_path):
    def oldest(*command, status=0):
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment())
        assert done.returncode == status, done.stderr
        return done

    uv, program = (sys.executable, "-m", "uv"), tmp_path / ".venv/bin/gpuvigil"
    oldest(*uv, "venv", "--python", sys.executable)
    install = (*uv, "pip", "install", "--python", tmp_path / ".venv")
    oldest(*install, "--resolution", "lowest-direct", "--requirement", ROOT / "pyproject.toml")
    oldest(*install, "--no-deps", wheel)
    Database.open(tmp_path / "history.gpu.duckdb").close()
    replay = "replay", "--json", *traces.glob("h100-training/020b*")

    assert oldest(program, *replay, "--html", "out.html").stdout == run(*replay).stdout != ""
    assert oldest(program, "replay", "--no-such-flag", status=2).stderr.count("\n") == 1
    oldest(program, "report", "--history", "history.gpu.duckdb")


def test_the_wheel_holds_every_source_file_under_one_import_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}

    sources = {
        f"{package}/{path.relative_to(ROOT / folder)}"
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    pages = {f"gpuvigil/{path.relative_to(ROOT)}" for path in (ROOT / "dashboard/static").iterdir()}
    assert packed == sources | pages | {"gpuvigil/py.typed"}


def test_the_image_is_built_from_every_folder():
    assert {f"!{folder}" for folder in FOLDERS} <= set((ROOT / ".dockerignore").read_text().split())
