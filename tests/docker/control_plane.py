"""Kubernetes without a kubelet, on the loopback of a network of its own."""

import json
import os
import secrets
import subprocess
import time
from contextlib import ExitStack

from fedthorn.core.kits.certificates import create_authority
from tests.docker.helm import require
from tests.support import toys
from tests.support.commands import BIN
from tests.support.network import Machine

CONTROLLERS = "job,garbagecollector,serviceaccount,persistentvolume-binder,pvc-protection"
NAMESPACE, NODE = "trial", "node"


def eventually(condition):
    """With longer pauses, since each look starts kubectl."""
    return toys.eventually(lambda: condition() or time.sleep(0.5))


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        require("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
        require("kubectl", "helm")
        self.folder = folder
        self.environment = os.environ | {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "HOME": str(folder),
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }

    def start(self):
        self.machine = Machine(self)
        self._write_credentials()
        self._serve("etcd", "--data-dir=etcd")
        api = self._serve(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=trial",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=TaintNodesByCondition",  # no kubelet says that it is ready
        )
        log = self.folder / "kube-apiserver.log"
        eventually(lambda: api.poll() is not None or "Serving securely" in log.read_text())
        assert api.poll() is None, log.read_text()
        eventually(lambda: not self.attempt("kubectl", "get", "--raw=/readyz").returncode)
        client = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self._serve("kube-controller-manager", *client, f"--controllers={CONTROLLERS}")
        self._serve("kube-scheduler", *client)

        levels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.create("Namespace", NAMESPACE, labels=levels)
        room = {"cpu": "100", "memory": "100Gi", "pods": "100"}
        self.create("Node", NODE, {"kubernetes.io/hostname": NODE}, status={"allocatable": room})
        eventually(lambda: self.get("serviceaccounts"))
        return self

    def attempt(self, *command, stdin=None):
        command = [*self.machine.prefix, *map(str, command)]
        options = {"cwd": self.folder, "env": self.environment, "timeout": 300}
        return subprocess.run(command, input=stdin, capture_output=True, text=True, **options)

    def run(self, *command, stdin=None):
        done = self.attempt(*command, stdin=stdin)
        assert done.returncode == 0 and "PodSecurity" not in done.stderr, done.stderr
        return done.stdout

    def create(self, kind, name, labels=None, **fields):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels}}
        self.run("kubectl", "create", "--filename=-", stdin=json.dumps(manifest | fields))

    def get(self, kind, release=None):
        selector = [f"--selector=app.kubernetes.io/instance={release}"] if release else []
        return json.loads(self.run("kubectl", "get", kind, *selector, "--output=json"))["items"]

    def add_volume(self, name):
        spec = {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"]}
        self.create("PersistentVolume", name, spec=spec | {"hostPath": {"path": f"/{name}"}})

    def report(self, pod, **status):
        """What the pod's kubelet would say."""
        patch = ["--subresource=status", "--patch", json.dumps({"status": status})]
        self.run("kubectl", "patch", "pod", pod["metadata"]["name"], *patch)

    def _write_credentials(self):
        token = secrets.token_hex()
        (self.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        signer = create_authority("accounts")
        (self.folder / "accounts.key").write_bytes(signer.key_pem + signer.certificate_pem)
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
        context = {"cluster": "trial", "user": "admin", "namespace": NAMESPACE}
        config = {
            "clusters": [{"name": "trial", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "trial", "context": context}],
            "current-context": "trial",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        (self.folder / "kubeconfig").chmod(0o600)

    def _serve(self, program, *options):
        with (self.folder / f"{program}.log").open("w") as log:
            command = [*self.machine.prefix, program, *options]
            process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process
