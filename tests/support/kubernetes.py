"""A real kube-apiserver with etcd, on loopback, and its clients. micromamba fetches them from conda-forge."""

import fcntl
import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import requests
import yaml

from tests.support.commands import eventually
from tests.support.kafka import free_ports
from tests.support.servers import require, running

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / ".kubernetes/programs"
_PACKAGES = ("kubernetes-server", "kubernetes-client", "kubernetes-helm", "etcd")
_ADMIN = "admin-token"
_ACCOUNT = "/api/v1/namespaces/gpuvigil/serviceaccounts"
_PATHS = {
    "Namespace": "/api/v1/namespaces",
    "ServiceAccount": _ACCOUNT,
    "ClusterRole": "/apis/rbac.authorization.k8s.io/v1/clusterroles",
    "ClusterRoleBinding": "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
}


class Cluster:
    def __init__(self, folder, url):
        self._folder, self.url = folder, url
        self.ca_file, self.token_file = folder / "apiserver.crt", folder / "token"

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {_ADMIN}", "Content-Type": kind}
        response = requests.request(
            method, self.url + path, json=body, headers=headers, verify=self.ca_file, timeout=30
        )
        response.raise_for_status()
        return response

    def run(self, program, *arguments, text=None):
        """kubectl or helm, as the admin."""
        command = [PROGRAMS / "bin" / program, "--kubeconfig", self._folder / "kubeconfig", *map(str, arguments)]
        env = os.environ | {"HOME": str(self._folder)}
        done = subprocess.run(command, input=text or "", env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *what):
        return json.loads(self.run("kubectl", "get", *what, "--output", "json"))

    @contextmanager
    def running_daemon_sets(self):
        """Their controller makes pods for the nodes that they fit, though no kubelet runs them."""
        flags = "--kubeconfig=kubeconfig --controllers=daemonset --leader-elect=false --secure-port=0"
        with running(["kube-controller-manager", *flags.split()], self._folder, _environment()):
            yield

    def write_kubeconfig(self):
        entries = {
            "cluster": {"server": self.url, "certificate-authority": str(self.ca_file)},
            "user": {"token": _ADMIN},
            "context": {"cluster": "test", "user": "test"},
        }
        config = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        (self._folder / "kubeconfig").touch(0o600)
        (self._folder / "kubeconfig").write_text(json.dumps(config | {"current-context": "test"}))

    def is_ready(self):
        try:
            return bool(self.call("GET", "/readyz"))
        except OSError:
            return False

    def apply_the_shipped_rbac(self):
        for name in ("namespace.yaml", "notify-rbac.yaml"):
            for document in yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text()):
                self.call("POST", _PATHS[document["kind"]], document)
        self.token_file.write_text(self.call("POST", f"{_ACCOUNT}/gpuvigil-notify/token", {}).json()["status"]["token"])

    def reset(self, names):
        self.call("DELETE", "/api/v1/nodes")
        for name in names:
            self.call(
                "POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": {"nvidia.com/gpu.present": "true"}}}
            )

    def cordon(self, name, *, value=True):
        self.call("PATCH", f"/api/v1/nodes/{name}?fieldManager=kubectl", {"spec": {"unschedulable": value}})

    def cordoned(self):
        return [node["metadata"]["name"] for node in self._nodes() if node["spec"].get("unschedulable")]

    def at_fault(self):
        """The message of each node's condition."""
        return {
            node["metadata"]["name"]: condition["message"]
            for node in self._nodes()
            for condition in node["status"].get("conditions", ())
            if (condition["type"], condition["status"]) == ("GPUFault", "True")
        }

    @property
    def settings(self):
        return {"url": self.url, "token_file": str(self.token_file), "ca_file": str(self.ca_file)}

    @property
    def admin_settings(self):
        (file := self._folder / "admin-token").write_text(_ADMIN)
        return self.settings | {"token_file": str(file)}

    def _nodes(self):
        return self.call("GET", "/api/v1/nodes").json()["items"]


def _environment():
    return os.environ | {"PATH": f"{PROGRAMS / 'bin'}:{os.environ['PATH']}"}


def _install():
    PROGRAMS.parent.mkdir(exist_ok=True)
    # The tests run in several processes.
    with PROGRAMS.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (PROGRAMS / "bin/helm").exists():
            require("micromamba")
            install = ["micromamba", "create", "-q", "-y", "-p", PROGRAMS, "-c", "conda-forge", *_PACKAGES]
            subprocess.run(install, check=True, stdin=subprocess.DEVNULL)


@contextmanager
def kubernetes(folder):
    _install()
    port, clients, peers = free_ports(3)
    store, peer = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
    (folder / "tokens.csv").write_text(f"{_ADMIN},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "signing.key", "2048"], check=True, capture_output=True)
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    server = f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=.
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --authorization-mode=RBAC --token-auth-file=tokens.csv --service-account-issuer=https://127.0.0.1
        --allow-privileged --service-account-key-file=signing.key --service-account-signing-key-file=signing.key"""
    cluster = Cluster(folder, f"https://127.0.0.1:{port}")
    with ExitStack() as stack:
        for command in (etcd, server):
            stack.enter_context(running(command.split(), folder, _environment()))
        eventually(cluster.is_ready, lambda: (folder / "kube-apiserver.log").read_text()[-2000:])
        cluster.write_kubeconfig()
        cluster.apply_the_shipped_rbac()
        yield cluster
