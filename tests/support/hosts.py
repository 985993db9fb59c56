"""Isolated test hosts in network namespaces, and the servers that run in them. Namespaces require root."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.cases import ROOT, Shell, kill_on_exit, wait_until

WEED = shutil.which("weed", path=os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"]]))
DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def has_namespaces():
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return (
        has_tools and os.geteuid() == 0 and subprocess.run(["unshare", "-nm", "true"], **DISCARD_OUTPUT).returncode == 0
    )


@contextlib.contextmanager
def make_short_directory():
    """Yield a temporary directory with a short path, since a Unix socket's path is limited to 107 bytes."""
    directory = tempfile.mkdtemp(dir="/tmp")
    try:
        yield Path(directory)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


class Host(Shell):
    """A shell in the network and mount namespaces of process `pid`. It reaches only loopback until it is connected."""

    def __init__(self, pid, environment, cwd):
        super().__init__(environment, ["nsenter", "-t", str(pid), "-n", "-m", f"--wdns={cwd}"])
        self.pid = pid

    def connect_to_host(self, address, other, other_address):
        """Join this host, at `address`, to the host `other`, at `other_address`, with a veth pair."""
        self.execute("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", other.pid)
        for host, host_address in ((self, address), (other, other_address)):
            host.execute("sh", "-c", f"ip address add {host_address}/24 dev wire && ip link set wire up")

    def mask_directory(self, directory):
        """Mount an empty tmpfs over `directory` on this host, to simulate the absence of a shared file system."""
        self.execute("mount", "-t", "tmpfs", "none", directory)


@contextlib.contextmanager
def start_host(environment=None):
    command = ["unshare", "-nm", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with make_short_directory() as directory, kill_on_exit(Shell().spawn(*command, stdin=subprocess.PIPE)) as holder:
        assert holder.stdout.readline() == "up\n"
        yield Host(holder.pid, {"TMPDIR": str(directory), **(environment or {})}, directory)


@contextlib.contextmanager
def start_ray_node(shell, *options):
    """Run `lensloop node` with `options` in `shell`, and yield its process and the head's address."""
    with shell.start("node", *options, stderr=subprocess.STDOUT) as process:
        line = process.stdout.readline()
        match = re.search(r"[\d.]+:\d+", line)
        assert match, line + process.stdout.read()
        yield process, match[0]
        process.terminate()
        process.wait(30)


def make_token_environment():
    return {"RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_AUTH_MODE": "token"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


_MAKE_BUCKET = """
import time, urllib.request
from obstore.store import S3Store
for _ in range(600):
    try:
        urllib.request.urlopen(urllib.request.Request("http://127.0.0.1:8888/buckets/runs/", method="POST")).close()
    except OSError:
        pass
    try:
        bucket = S3Store("runs", client_options={"allow_http": True}, retry_config={"max_retries": 0})
        bucket.put("probe", b"x" * 4096)
        break
    except Exception:
        time.sleep(0.2)
else:
    raise SystemExit("SeaweedFS did not start")
"""


@contextlib.contextmanager
def start_s3_host(environment=None):
    """Yield a loopback-only host with SeaweedFS and the bucket `runs`. Its `environment` gains the credentials."""
    credentials = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(8),
        "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with start_host(credentials | (environment or {})) as shell:
        directory = Path(shell.environment["TMPDIR"])
        keys = {"accessKey": "test", "secretKey": credentials["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = "-master.telemetry=false -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port.iceberg=0 -master.peers=none"
        flags += f" -master.volumeSizeLimitMB=1000 -volume.max=40 -s3.config={directory}/s3.json -dir={directory}"
        with kill_on_exit(shell.spawn(WEED, "server", *flags.split(), **DISCARD_OUTPUT)):
            shell.execute(sys.executable, "-c", _MAKE_BUCKET)
            yield shell


_SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
JobCompType=jobcomp/filetxt
JobCompLoc={directory}/jobs.txt
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=one NodeAddr=127.0.0.1 NodeHostname=localhost Port=6821 CPUs={cpus}
NodeName=two NodeAddr=127.0.0.1 NodeHostname=localhost Port=6822 CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def start_slurm_host(environment=None, cpus=1):
    """Yield a loopback-only host with `environment`, munged, slurmctld, and two slurmd nodes of `cpus` CPUs each."""
    with start_host(environment) as shell, contextlib.ExitStack() as daemons:
        directory = Path(shell.environment["TMPDIR"])
        shell.environment["SLURM_CONF"] = str(directory / "slurm.conf")
        (directory / "slurm.conf").write_text(_SLURM_CONF.format(directory=directory, cpus=cpus))
        (directory / "munge.key").write_bytes(secrets.token_bytes(64))
        (directory / "munge.key").chmod(0o600)
        # Slurm resolves names with AI_ADDRCONFIG, which finds nothing where 127.0.0.1 is the only address.
        shell.execute("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        daemons.enter_context(
            kill_on_exit(shell.spawn("munged", "-Ff", f"--socket={directory}/munge.socket", *files, **DISCARD_OUTPUT))
        )
        wait_until((directory / "munge.socket").exists)
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "one"], ["slurmd", "-D", "-N", "two"]):
            daemons.enter_context(kill_on_exit(shell.spawn(*command, **DISCARD_OUTPUT)))
        wait_until(lambda: shell.execute("sinfo", "-ho", "%D %t", code=None).stdout.strip() == "2 idle", 60, 0.3)
        try:
            yield shell
        finally:
            shell.execute("scancel", "--partition=all")
            wait_until(lambda: not shell.execute("squeue", "-h").stdout, interval=0.3)
