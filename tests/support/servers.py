"""Real S3, MLflow, Prefect and Ray servers on loopback, each with authentication enabled."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml
from pyarrow.fs import S3FileSystem

from flows.environment import override_environment
from hfr_core.storage.locations import parse_location
from tests.support.paths import BIN, ROOT
from tests.support.processes import find_descendants, list_descendants, wait_until

HOST, SECRET = "127.0.0.1", "a-secret-of-the-tests"


def find_free_ports(count):
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def reserve_closed_address():
    """Yield a HOST:PORT that refuses connections: its socket is bound, but does not listen."""
    with socket.socket() as reservation:
        reservation.bind((HOST, 0))
        yield f"{HOST}:{reservation.getsockname()[1]}"


def is_responding(url, max_status=499):
    with suppress(httpx.HTTPError):  # `url` is plain HTTP, and `verify=True` would load the CA bundle on each call
        return httpx.get(url, verify=False).status_code <= max_status
    return False


def kill_process_tree(process):
    """Send SIGKILL to `process` and its descendants."""
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *list_descendants(process)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
    process.wait()


def is_running_task(node, title):
    """Return whether a worker of the Ray `node` runs a task or actor whose name starts with `title`."""
    return bool(find_descendants(node, f"ray::{title}"))


class Servers(ExitStack):
    """Starts servers, and kills them on exit. `variables` holds the environment that connects hfr to them."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.variables = directory, {}

    def start(self, name, *command, **variables):
        with (self.directory / f"{name}.log").open("a") as log:
            env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | variables
            process = subprocess.Popen(list(map(str, command)), env=env, cwd=self.directory, stdout=log, stderr=log)
        self.callback(kill_process_tree, process)
        return process

    def start_s3(self, weed):
        """Start SeaweedFS with the command and environment of infra/compose.yaml, but on free loopback ports."""
        service = yaml.safe_load((ROOT / "infra/compose.yaml").read_text())["services"]["s3"]
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        keys = {"AWS_ACCESS_KEY_ID": "hfr", "AWS_SECRET_ACCESS_KEY": SECRET}
        sockets = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        options = [f"-{name}={port}" for name, port in ports.items()]
        options += [f"-{part}.localSocket={sockets}/{part}" for part in ("s3", "filer")]
        options += [f"-s3.ip.bind={HOST}", f"-dir={self.directory}", "-volume.max=50", "-volume.minFreeSpace=0"]
        options += ["-master.raftHashicorp", "-master.electionTimeout=1s"]  # for a faster start
        process = self.start("s3", weed, *service["command"].split(), *options, **service["environment"] | keys)
        self.aws_variables = keys | {"AWS_ENDPOINT_URL": f"http://{HOST}:{ports['s3.port']}", "AWS_REGION": "us-east-1"}
        self.variables |= self.aws_variables | {"HFR_STORE_URL": "s3://faces/hfr"}
        wait_until(lambda: is_responding(self.aws_variables["AWS_ENDPOINT_URL"]))
        endpoint = self.aws_variables["AWS_ENDPOINT_URL"]
        S3FileSystem(
            access_key="hfr", secret_key=SECRET, endpoint_override=endpoint, allow_bucket_creation=True
        ).create_dir("faces")
        return process

    @contextmanager
    def open_bucket(self):
        """Set the S3 credentials in this process, and yield the bucket."""
        with override_environment(self.aws_variables):
            yield parse_location("s3://faces")

    def start_mlflow(self, database_url):
        (port,) = find_free_ports(1)
        self.variables |= {
            "HFR_MLFLOW_URL": f"http://{HOST}:{port}",
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": SECRET,
        }
        return self.start(
            "mlflow",
            *("mlflow", "server", "--app-name", "basic-auth", "--port", port, "--workers", 1),
            *("--backend-store-uri", database_url.replace("postgresql:", "postgresql+psycopg:")),
            *("--artifacts-destination", "artifacts"),
            MLFLOW_AUTH_ADMIN_PASSWORD=SECRET,
            MLFLOW_AUTH_CONFIG_PATH=str(ROOT / "infra/mlflow-auth.ini"),
            MLFLOW_FLASK_SERVER_SECRET_KEY=SECRET,
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        )

    def start_prefect(self, database_url):
        (port,) = find_free_ports(1)
        self.variables |= {"HFR_PREFECT_URL": f"http://{HOST}:{port}", "PREFECT_API_AUTH_STRING": f"hfr:{SECRET}"}
        return self.start(
            "prefect",
            *("prefect", "server", "start", "--port", port, "--no-ui"),
            PREFECT_HOME=str(self.directory),
            PREFECT_SERVER_DATABASE_CONNECTION_URL=database_url.replace("postgresql:", "postgresql+asyncpg:"),
            PREFECT_SERVER_API_AUTH_STRING=f"hfr:{SECRET}",
            PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
        )

    def start_ray_head(self):
        port, self.agent_port, client_port = find_free_ports(3)
        self.ray_directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.variables |= {"HFR_RAY_ADDRESS": f"{HOST}:{port}", "RAY_AUTH_TOKEN": SECRET}
        options = ["--head", f"--port={port}", f"--temp-dir={self.ray_directory}", "--include-dashboard=false"]
        options += [f"--dashboard-agent-listen-port={self.agent_port}", f"--ray-client-server-port={client_port}"]
        return self._start_node("head", [], *options)

    def start_ray_worker(self, hidden_directory, *options):
        """Start a node that sees neither `hidden_directory` nor the head's files, and has no S3 credentials."""
        user_options = ["--map-root-user"] * (os.geteuid() != 0)
        mounts = f'mount -t tmpfs none "$0" && mount -t tmpfs none {self.ray_directory} && cd / && exec "$@"'
        unshare = ["unshare", *user_options, "--mount", "--pid", "--fork", "--mount-proc"]
        prefix = [*unshare, "sh", "-c", mounts, hidden_directory]
        address = f"--address={self.variables['HFR_RAY_ADDRESS']}"
        return self._start_node(
            "worker", prefix, address, "--node-ip-address=127.0.0.2", "--dashboard-agent-listen-port=0", *options
        )

    def start_serve(self, config):
        """Run `serve run config`, which starts a separate Ray instance, as infra/compose.yaml does."""
        home = self._create_home()
        return self.start("serve", "serve", "run", config, HOME=home, RAY_TMPDIR=home, **self.variables)

    def _create_home(self):
        home = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # otherwise Ray probes the cloud metadata addresses
        return home

    def _start_node(self, name, prefix, *options):
        log = self.directory / f"{name}.log"
        log.unlink(missing_ok=True)
        process = self.start(
            name,
            *(*prefix, "ray", "start", "--block", "--num-cpus=1", "--object-store-memory=500000000"),
            *("--min-worker-port=0", "--max-worker-port=0", *options),
            HOME=self._create_home(),
            RAY_AUTH_TOKEN=SECRET,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=str(int(name == "worker")),
            RAY_health_check_period_ms="500",
            GLOO_SOCKET_IFNAME="lo",
        )
        wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process
