"""The Helm chart, the kustomize files and the discovery of exporters, on a real kube-apiserver. No kubelet runs."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest
import requests
import yaml

from gpuvigil.collectors.prometheus import pods
from gpuvigil.collectors.prometheus.targets import Target
from gpuvigil.collectors.settings import PodSettings
from tests.support.commands import error_of, eventually
from tests.support.kubernetes import kubernetes
from tests.support.servers import Exporter

DEPLOY = Path(__file__).parents[1] / "deploy"
CLIENT = "nvidia.com/gpu.deploy.client"
SCRAPE = 'DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="u0",Hostname="exporter-pod"} 40\n'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        apply(cluster, {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}, "nvidia")
        for kind in ("ServiceMonitor", "PrometheusRule"):
            # These stand for the Prometheus Operator's, and take any fields.
            schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
            spec = {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            }
            definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
            apply(cluster, definition, f"{kind.lower()}s.monitoring.coreos.com")
        yield cluster


def apply(cluster, document, name, **metadata):
    cluster.run("kubectl", "apply", "-f", "-", text=json.dumps(document | {"metadata": {"name": name, **metadata}}))


def install(cluster, namespace, **values):
    values = {"image": {"repository": "registry.example/gpuvigil"}, "brokers": "kafka:9092"} | values
    command = ["upgrade", "--install", "gpuvigil", DEPLOY / "helm/gpuvigil", "--create-namespace", "-n", namespace]
    return cluster.run("helm", *command, "--values", "-", text=json.dumps(values))


def pod_of(cluster, namespace, workload):
    return cluster.get(workload, "-n", namespace)["spec"]["template"]


def start_as_its_pod_would(cluster, namespace, workload, start, folder, env):
    """Runs a workload's own arguments, variables and mounted secrets, on loopback and with `folder` as its root."""

    def secret(name):
        data = cluster.get("secret", name, "-n", namespace).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    pod = pod_of(cluster, namespace, workload)["spec"]
    (container,), volumes = pod["containers"], {each["name"]: each for each in pod["volumes"]}
    for mount in container["volumeMounts"]:
        (place := Path(f"{folder}{mount['mountPath']}")).mkdir(parents=True, exist_ok=True)
        if source := volumes[mount["name"]].get("secret"):
            for name, text in secret(source["secretName"]).items():
                (place / name).write_text(text)
    own = {name: text for each in container["envFrom"] for name, text in secret(each["secretRef"]["name"]).items()}
    for each in container["env"]:
        source = each.get("valueFrom", {}).get("secretKeyRef")
        own[each["name"]] = secret(source["name"]).get(source["key"], "") if source else each.get("value", "")
    own = {name: f"{folder}{text}" if text.startswith("/") else text for name, text in own.items()}
    arguments = [
        re.sub(r"0\.0\.0\.0(:?)\d*", lambda at: "127.0.0.1" + ":0" * len(at[1]), each) for each in container["args"]
    ]
    return start(*arguments, *["--port", 0] * (arguments[0] == "serve"), env=own | env(own)), own


def add_exporter(cluster, name, node, address, app="nvidia-dcgm-exporter"):
    spec = {"nodeName": node, "serviceAccountName": "gpuvigil-notify", "containers": [{"name": "e", "image": "e"}]}
    pod = {"metadata": {"name": name, "labels": {"app": app}}, "spec": spec}
    cluster.call("POST", "/api/v1/namespaces/gpuvigil/pods", pod)
    cluster.call("PATCH", f"/api/v1/namespaces/gpuvigil/pods/{name}/status", {"status": {"podIP": address}})


def remove_exporter(cluster, name):
    cluster.call("DELETE", f"/api/v1/namespaces/gpuvigil/pods/{name}?gracePeriodSeconds=0")


def test_the_charts_own_commands_take_an_xid_from_a_discovered_pod_to_the_dashboard_and_a_receiver(
    cluster, kafka, prefix, start, inbox, tmp_path
):
    with Exporter(SCRAPE) as exporter:
        values = {
            "brokers": kafka.plain,
            "config": f'topic_prefix = "{prefix}"\npartitions = 1',
            "secrets": {"env": {"GPUVIGIL_CURRENCY": "CHF"}},
            "collector": {"mode": "dcgm", "dcgm": {"port": exporter.server_port, "intervalSeconds": 0.5}},
            "notify": {"enabled": True, "mayCordon": True, "alertmanagers": [inbox.url]},
            "monitoring": {"serviceMonitor": True, "rules": True},
        }
        assert "port-forward service/gpuvigil-serve" in install(cluster, "all", **values)
        cluster.reset(["gpu-1"])
        cluster.run("kubectl", "label", "node", "gpu-1", "topology.kubernetes.io/zone=eu-1a")
        add_exporter(cluster, "first", "gpu-1", "127.0.0.1")
        (token := tmp_path / "token").write_text(
            cluster.run("kubectl", "create", "token", "gpuvigil-collector", "-n", "all")
        )

        def outside_a_pod(own):
            access = cluster.settings | {"token_file": str(token)}
            return {"GPUVIGIL_DCGM_PODS": json.dumps(json.loads(own.get("GPUVIGIL_DCGM_PODS", "{}")) | access)}

        running = {
            name: start_as_its_pod_would(
                cluster, "all", f"deployment/gpuvigil-{name}", start, tmp_path / name, outside_a_pod
            )
            for name in ("worker", "collector", "notify", "serve")
        }
        running["collector"][0].wait_for_log("Publishing")
        exporter.text = SCRAPE + SCRAPE.replace("GPU_TEMP", "XID_ERRORS").replace(" 40", " 48")
        serve, env = running["serve"]

        (post,) = running["notify"][0].wait_for(lambda: inbox.posts["/api/v2/alerts"][:1])
        (labels,) = (each["labels"] for each in json.loads(post.body))
        assert (labels["alertname"], labels["node"], labels["zone"]) == ("xid", "gpu-1", "eu-1a")
        url = serve.wait_for(lambda: re.search(r"dashboard is at (\S+)\.", serve.stderr))[1]
        login = {"Authorization": f"Bearer {env['GPUVIGIL_TOKEN']}"}
        assert requests.get(f"{url}/page/fleet", headers=login, timeout=60).json()["currency"] == "CHF"
        assert all(eventually(Path(own["GPUVIGIL_HEALTH_FILE"]).exists) for _, own in running.values())
    remove_exporter(cluster, "first")

    assert cluster.get("prometheusrule/gpuvigil", "-n", "all")["spec"] == yaml.safe_load(
        (DEPLOY / "prometheus/rules.yml").read_text()
    )
    ports = {port["name"] for each in cluster.get("services", "-n", "all")["items"] for port in each["spec"]["ports"]}
    assert {each["port"] for each in cluster.get("servicemonitor/gpuvigil", "-n", "all")["spec"]["endpoints"]} == ports
    assert "yes" in cluster.run(
        "kubectl", "auth", "can-i", "patch", "nodes", "--as=system:serviceaccount:all:gpuvigil-notify"
    )
    install(cluster, "all", **values)
    assert (
        base64.b64decode(cluster.get("secret/gpuvigil-token", "-n", "all")["data"]["token"]).decode()
        == env["GPUVIGIL_TOKEN"]
    )


def test_collectors_leave_a_node_while_the_gpu_operator_needs_its_driver_closed(cluster):
    def nodes_watched():
        """It does the scheduler's part, and binds each new pod to the node that it was made for."""
        found = cluster.call("GET", "/api/v1/pods?labelSelector=app.kubernetes.io/component=collector").json()["items"]
        for pod in (each for each in found if "nodeName" not in each["spec"]):
            (required,) = pod["spec"]["affinity"]["nodeAffinity"].values()
            (node,) = required["nodeSelectorTerms"][0]["matchFields"][0]["values"]
            path = "/api/v1/namespaces/{namespace}/pods/{name}/binding".format(**pod["metadata"])
            cluster.call("POST", path, {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}})
        return sorted(each["spec"].get("nodeName", "") for each in found if "deletionTimestamp" not in each["metadata"])

    cluster.reset(["new", "old"])
    cluster.run("kubectl", "label", "node", "new", f"{CLIENT}=true")
    install(cluster, "nvml")
    apply(cluster, {"apiVersion": "v1", "kind": "ServiceAccount"}, "default", namespace="gpuvigil")
    assert "service/gpuvigil-serve created" in cluster.run("kubectl", "apply", "-k", DEPLOY / "kubernetes")

    with cluster.running_daemon_sets():
        eventually(lambda: nodes_watched() == ["new", "new", "old", "old"])
        # The Operator waits only for the pods that have its label in their nodeSelector.
        on_new = cluster.get("pods", "-A", "--field-selector=spec.nodeName=new")["items"]
        assert [each["spec"]["nodeSelector"].get(CLIENT) for each in on_new] == ["true", "true"]
        cluster.run("kubectl", "label", "--overwrite", "node", "new", f"{CLIENT}=paused-for-driver-upgrade")
        eventually(lambda: nodes_watched() == ["old", "old"])


@pytest.mark.parametrize("with_kernel_log", [False, True])
def test_nri_mode_and_mig_can_be_asked_for_both_ways(cluster, tmp_path, with_kernel_log):
    install(cluster, "nri", collector={"nvml": {"nri": True, "mig": True, "kernelLog": with_kernel_log}})
    shutil.copytree(DEPLOY / "kubernetes", tmp_path, dirs_exist_ok=True)
    text = re.sub(r"^# (patches|  - )", r"\1", (tmp_path / "kustomization.yaml").read_text(), flags=re.MULTILINE)
    (tmp_path / "kustomization.yaml").write_text(
        text if with_kernel_log else text.replace("  - path: kernel-log.yaml", "")
    )
    applied = json.loads(cluster.run("kubectl", "apply", "-k", tmp_path, "--dry-run=server", "-o", "json"))["items"]

    patched = [each["spec"]["template"] for each in applied if each["kind"] == "DaemonSet"]
    charted = [pod_of(cluster, "nri", f"daemonset/gpuvigil-collector{suffix}") for suffix in ("", "-client")]
    assert len(patched) == 2
    for pod in (*charted, *patched):
        (container,) = pod["spec"]["containers"]
        rights = container["securityContext"]
        assert "runtimeClassName" not in pod["spec"]
        assert f"nvidia.cdi.k8s.io/container.{container['name']}" in pod["metadata"]["annotations"]
        assert {"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"} in container["env"]
        assert rights["privileged"] if with_kernel_log else rights["capabilities"]["add"] == ["SYS_ADMIN"]


def test_a_node_whose_exporter_is_away_stays_until_the_node_goes(cluster, monkeypatch):
    monkeypatch.setattr(pods, "PAGE_ITEMS", 1)
    cluster.reset(["a", "b"])
    cluster.run("kubectl", "label", "node", "a", "example.com/rack=r7")
    add_exporter(cluster, "on-a", "a", "127.0.0.1")
    add_exporter(cluster, "on-b", "b", "::1", app="nvidia-dcgm-exporter-dra")
    finder = pods.PodFinder(PodSettings(**cluster.admin_settings, node_labels={"rack": "example.com/rack"}))

    assert finder.find() == [
        Target("http://127.0.0.1:9400/metrics", "a", {"rack": "r7"}),
        Target("http://[::1]:9400/metrics", "b"),
    ]
    for name in ("on-a", "on-b"):
        remove_exporter(cluster, name)
    cluster.call("DELETE", "/api/v1/nodes/b")
    assert finder.find() == [Target(None, "a", {"rack": "r7"})]
    monkeypatch.setattr(pods, "AWAY_S", 0)
    assert finder.find() == []


def test_discovery_without_the_right_or_outside_a_pod_says_so(cluster):
    collect = ("collect", "--dcgm-pods", "--stdout")

    assert "cannot list resource" in error_of(
        *collect, env={"GPUVIGIL_DCGM_PODS": json.dumps(cluster.settings)}, status=1
    )
    assert "Outside a pod" in error_of(*collect, env={"GPUVIGIL_DCGM_PODS": '{"token_file": "absent"}'})
