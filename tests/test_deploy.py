"""The files in deploy/, as far as they can be tried with no cluster and no running systemd."""

import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from gpuvigil.config import Settings
from tests.support.commands import GPUVIGIL
from tests.support.servers import require

DEPLOY = Path(__file__).parents[1] / "deploy"
DOCS = (DEPLOY.parent / "docs/operate/kubernetes.md").read_text(encoding="utf-8")


def manifest(name):
    return yaml.safe_load((DEPLOY / "kubernetes" / name).read_text())


@pytest.mark.parametrize("command", ["collect", "process", "notify", "serve"])
def test_systemd_accepts_the_unit_and_finds_it_little_exposed(tmp_path, command):
    require("systemd-analyze")
    unit = tmp_path / f"gpuvigil-{command}.service"
    unit.write_text((DEPLOY / "systemd" / unit.name).read_text().replace("/opt/gpuvigil/bin/gpuvigil", str(GPUVIGIL)))

    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    rated = subprocess.run(
        ["systemd-analyze", "security", "--offline=yes", "--threshold=30", unit], capture_output=True
    )

    assert (verified.returncode, unit.name in verified.stderr, rated.returncode) == (0, False, 0)


@pytest.mark.parametrize(
    "name", [*manifest("kustomization.yaml")["resources"], "notify.yaml", "notify-rbac.yaml", "init-container.yaml"]
)
def test_the_manifests_follow_the_schemas_of_kubernetes(name):
    for document in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()):
        assert kubernetes_validate.validate(document, "1.33", strict=True)


def test_each_path_of_the_host_has_its_reason_and_the_worker_has_none():
    collector, worker = (manifest(name)["spec"]["template"]["spec"] for name in ("collector.yaml", "worker.yaml"))
    paths = [volume["hostPath"]["path"] for volume in collector["volumes"] if "hostPath" in volume]

    assert paths
    assert [path for path in paths if f"`{path}`" not in DOCS] == []
    assert "host" not in str(worker).lower()


def test_every_variable_is_a_setting():
    text = "".join(path.read_text() for path in DEPLOY.rglob("*.*") if path.is_file())

    assert set(re.findall(r"GPUVIGIL_(\w+)", text)) < {"CONFIG", *map(str.upper, Settings.model_fields)}


def test_the_prometheus_rules_fire_when_they_should_and_not_otherwise():
    require("promtool")
    tested = subprocess.run(
        ["promtool", "test", "rules", "rules.test.yml"], cwd=DEPLOY / "prometheus", capture_output=True
    )

    assert tested.returncode == 0, tested.stdout + tested.stderr
