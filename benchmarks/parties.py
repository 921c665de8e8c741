"""A deployment's programs on loopback, ours and stock Flower's, with the same kits."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import tomli_w

from fedthorn.core.kits import kit as files
from fedthorn.core.kits.keys import public_key_text, read_private_key
from fedthorn.core.offline import QUIET_ENVIRONMENT
from fedthorn.server.run_folder import RunFolder

HERE = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 900


class Parties:
    def __init__(self, folder: Path, scenario: str, *, with_helper: bool = False) -> None:
        self.folder, self.port = folder, free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.log = folder / "output.log"
        self.environment = {
            **os.environ,
            **QUIET_ENVIRONMENT,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(HERE),
            "FLWR_HOME": str(folder),
        }
        (folder / "scenario.toml").write_text(scenario)
        options = {"address": self.address, "out": "kits"}
        if with_helper:
            self.run("fedthorn", "keygen", "helper.key")
            options["helper_key"] = "helper.key.pub"
        self.run("fedthorn", "provision", "scenario.toml", **options)
        self.server = folder / "kits" / "server"
        self.clients = sorted((folder / "kits").glob("client-*"))

    @contextmanager
    def serving(self, out: str, *options: str) -> Iterator[subprocess.Popen[bytes]]:
        """Gives `fedthorn server`, once it waits for its clients."""
        self.log.write_text("")
        with self.start("fedthorn", "server", self.server, *options, out=out) as server:
            self.await_line("waiting up to", server)
            (self.folder / "signature").write_text(RunFolder(self.folder / out).roster().model)
            yield server

    def helper(self):
        return self.start("fedthorn", "helper", "kits/helper", key="helper.key", out="record")

    def swarm(self, kits: Sequence[Path]):
        """One process that is all these clients, and trains none."""
        return self.start(sys.executable, HERE / "contenders" / "swarm.py", *kits)

    @contextmanager
    def stock_flower(self) -> Iterator[subprocess.Popen[bytes]]:
        """Gives the SuperLink, once it has a SuperNode for each kit."""
        ca = self.clients[0] / files.CA_CERTIFICATE
        connection = {"address": self.address, "root-certificates": str(ca)}
        (self.folder / "config.toml").write_text(
            tomli_w.dumps({"superlink": {"stock": connection}})
        )
        superlink = self.start(
            "flower-superlink",
            "--enable-supernode-auth",
            port=self.port,
            ssl_ca_certfile=ca,
            ssl_certfile=self.server / files.CERTIFICATE,
            ssl_keyfile=self.server / files.CERTIFICATE_KEY,
        )
        with superlink as process, ExitStack() as running:
            wait_until(lambda: listens(self.port))
            for kit in self.clients:
                key = read_private_key(kit / files.NODE_KEY).public_key()
                (kit / "node.pub").write_text(public_key_text(key))
                self.run("flwr", "supernode", "register", kit / "node.pub", "stock")
            for kit in self.clients:
                supernode = self.start(
                    "flower-supernode",
                    superlink=self.address,
                    port=free_port(),
                    root_certificates=ca,
                    auth_supernode_private_key=kit / files.NODE_KEY,
                    node_config=f'kit="{kit}"',
                )
                running.enter_context(supernode)
            yield process

    def run_bundle(self, module: Path, **config: object) -> None:
        """Runs the `server_app` and `client_app` of that file on stock Flower."""
        apps = {"serverapp": f"{module.stem}:server_app", "clientapp": f"{module.stem}:client_app"}
        project = {"name": "stock", "version": "1.0.0", "description": "A benchmark"}
        settings = {
            "project": project | {"license": "MIT", "dependencies": []},
            "tool": {"flwr": {"app": {"publisher": "x", "components": apps, "config": config}}},
        }
        (bundle := self.folder / "bundle").mkdir()
        (bundle / "pyproject.toml").write_text(tomli_w.dumps(settings))
        shutil.copy(module, bundle)
        self.run("flwr", "run", bundle, "stock", "--stream")

    def records(self, name: str, per_round: int) -> list[dict]:
        """Those of a finished run, in which every sampled client's reply reached the rule."""
        run = RunFolder(self.folder / name)
        counts = {sum(one["admitted"] for one in record["clients"]) for record in run.records()}
        if not run.summary_file.exists() or counts != {per_round}:
            sys.exit(f"{self.log.read_text()}\nThe run {name} did not hear from every client.")
        return run.records()

    def await_line(self, text: str, process: subprocess.Popen[bytes]) -> None:
        wait_until(lambda: text in self.log.read_text() or process.poll() is not None)
        if text not in self.log.read_text():
            sys.exit(f"{self.log.read_text()}\nIt ended before it said {text!r}.")

    def run(self, *command: object, **options: object) -> None:
        with self.start(*command, **options) as process:
            if process.wait(TIMEOUT_SECONDS):
                sys.exit(f"{self.log.read_text()}\n{command[0]} failed.")

    @contextmanager
    def start(self, *command: object, **options: object) -> Iterator[subprocess.Popen[bytes]]:
        """In a process group of its own, because Flower's programs start further ones."""
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with self.log.open("a") as log:
            process = subprocess.Popen(
                [*map(str, command), *flags],
                cwd=self.folder,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("a program did not come up")
        time.sleep(0.2)
