"""A real Ray cluster, Slurm and Kubernetes API server, each on hosts of the test's own."""

import itertools
import json
import os
import secrets
import shlex
import shutil
import socket
import sys
import sysconfig
import tempfile
import venv
from contextlib import ExitStack
from pathlib import Path

from brainscale.runtime.ray_runtime import NO_REPORTS
from tests.support.cohorts import save_yaml, write
from tests.support.commands import ROOT, Background, command_on
from tests.support.hosts import Host, neutral_environment, until

LOGIN = "10.77.0.1"
WORKER = "ray::RayTrainWorker"  # in a rank's command line
RAY = Path(sys.executable).with_name("ray")


class Site(ExitStack):
    """`login` is the host that the user works on."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.environment = neutral_environment() | {
            "PYTHONPATH": str(ROOT),
            "XDG_STATE_HOME": str(folder / "user"),
        }

    def __enter__(self):
        try:
            self.login = self.enter_context(Host())
            self.login.be_switch(LOGIN)
            self.set_up()
        except BaseException:
            self.close()
            raise
        return self

    def run(self, *command, check=True, env=None, **options):
        return self.login.run(*command, check=check, env=self.environment | (env or {}), **options)

    def brainscale(self, *arguments, check=True, env=None):
        result = command_on(self.login, self.environment | (env or {}), *arguments)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def background(self, *arguments):
        return Background(*arguments, prefix=self.login.prefix, env=self.environment)

    def daemon_logs(self):
        return "\n".join(path.read_text()[-3000:] for path in self.folder.glob("*.log"))


def environment_without_brainscale(folder):
    """Makes a virtual environment that links to all the other packages of this one. Returns its Python."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for installed in Path(sysconfig.get_path("purelib")).iterdir():
        if "brainscale" not in installed.name:
            (packages / installed.name).symlink_to(installed)
    return folder / "bin/python"


def _has_started(host, log):
    def gave_up():
        raylets = host.path("/mnt/ray").glob("session_2*/logs/raylet.out")
        return any("Timed out waiting for file" in each.read_text() for each in raylets)

    def started():
        return "Ray runtime started" in log.read_text()

    until(lambda: started() or gave_up(), 600, explain=log.read_text)
    return started()


class RayCluster(Site):
    """A head without cores, and at first two nodes.

    They share MinIO and none of the test's folders, and brainscale is not installed on them.
    """

    HEAD = "10.77.0.2"

    def __init__(self, folder, minio):
        super().__init__(folder)
        self.minio, self.token = minio, secrets.token_hex(32)

    def set_up(self):
        self.python = environment_without_brainscale(Path(self.enter_context(tempfile.TemporaryDirectory())))
        self.enter_context(self.login.relay(LOGIN, self.minio.port))
        self.environment |= self.minio.environment() | {
            "AWS_ENDPOINT_URL": f"http://{LOGIN}:{self.minio.port}",
            "RAY_AUTH_TOKEN": self.token,
        }
        settings = {
            # So that a dead node is noticed in seconds.
            "health_check_period_ms": 1000,
            "health_check_timeout_ms": 2000,
            "health_check_failure_threshold": 5,
            # All the nodes share this machine's cores, so they spend none on statistics.
            "enable_metrics_collection": False,
            "event_stats": False,
            "task_events_report_interval_ms": 0,
            "memory_monitor_refresh_ms": 0,
            "raylet_report_resources_period_milliseconds": 500,
        }
        options = ["--num-cpus=0", "--no-monitor", f"--dashboard-host={self.HEAD}"]
        self.head = self.add_node(self.HEAD, "--head", *options, f"--system-config={json.dumps(settings)}")
        until(lambda: self.head.listens(self.HEAD, 8265), explain=self.daemon_logs)
        self.nodes, self._numbers = [], itertools.count(3)
        self.resize(2)

    def resize(self, count):
        """Kills the oldest nodes, or adds new ones."""
        while len(self.nodes) > count:
            self.nodes.pop(0).kill()
        while len(self.nodes) < count:
            address = f"10.77.0.{next(self._numbers)}"
            self.nodes.append(self.add_node(address, f"--address={self.HEAD}:6379", "--num-cpus=1"))

    def job_log(self, name):
        """Straight from the head's disk."""
        logs = self.head.path("/mnt/ray").glob(f"session_2*/logs/job-driver-{name}.log")
        return "".join(log.read_text(errors="replace") for log in logs)

    def drain(self):
        """What Kubernetes does to a pod that it deletes, here to the oldest node. Returns that node."""
        node = self.nodes.pop(0)
        node.find("ray start").terminate()
        return node

    def add_node(self, address, *options):
        """A raylet gives its agent a fixed time to start, so on a busy machine it may need another try."""
        log = self.folder / f"{address}.log"
        for _ in range(5):
            log.write_text("")
            host = self._start_node(address, options, log)
            if _has_started(host, log):
                return host
            host.unplug_for_good()
            host.kill()
        raise RuntimeError(f"Ray does not start on {address}: {log.read_text()}")

    def _start_node(self, address, options, log):
        host = self.enter_context(Host())
        host.plug_into(self.login, address)
        for private in (self.folder.parent, "/dev/shm", "/mnt"):
            host.run("mount", "-t", "tmpfs", "tmpfs", private)
        host.run("sh", "-c", "echo 'provider: {type: local}' > /mnt/ray_bootstrap_config.yaml")
        # Without bytecode, each process would compile the code that was sent.
        left_out = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        environment = {name: value for name, value in self.environment.items() if name not in left_out} | {
            "HOME": "/mnt",
            "TMPDIR": "/mnt",
            "PATH": f"{self.python.parent}:{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            **NO_REPORTS,
            "RAY_worker_niceness": "0",
            "RAY_raylet_start_wait_time_s": "180",
            "REPORTER_UPDATE_INTERVAL_MS": "60000",  # nobody looks at the dashboard
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "300",
        }
        start = [self.python, RAY, "start", "--block", f"--node-ip-address={address}"]
        start += ["--object-store-memory=100000000", "--include-log-monitor=false"]
        host.start(*start, *options, log=log, env=environment)
        return host


class Slurm(Site):
    """A controller and two slurmd on one host."""

    def set_up(self):
        folder, name = self.folder, socket.gethostname().partition(".")[0]
        # Slurm resolves IPv4 names only on a host that has an address besides 127.0.0.1.
        self.run("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")
        settings = f"""\
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
NodeName=n1 NodeHostname={name} NodeAddr=127.0.0.1 Port=17001 CPUs=4 RealMemory=16000
NodeName=n2 NodeHostname={name} NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=16000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=120 State=UP GraceTime=600
PartitionName=urgent Nodes=n1,n2 MaxTime=120 State=UP PriorityTier=2
"""
        self.environment["SLURM_CONF"] = write(folder / "slurm.conf", settings)
        Path(write(folder / "munge.key", secrets.token_bytes(128))).chmod(0o600)
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        self._daemon("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        until((folder / "munge").exists, explain=self.daemon_logs)
        self._daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            self._daemon("slurmd", "-D", "-N", node)
        idle = ["sinfo", "--noheader", "--partition=main", "--states=idle", "--format=%D"]
        until(lambda: self.run(*idle, check=False).stdout.strip() == "2", 120, explain=self.daemon_logs)

    def _daemon(self, *command):
        self.login.start(*command, log=self.folder / f"{command[0]}.log", env=self.environment)

    def programs(self):
        """A folder for the PATH, whose commands reach this Slurm from the test's own process."""
        folder = self.folder / "bin"
        for name in ("sbatch", "scontrol", "scancel"):
            program = shutil.which(name, path=self.environment["PATH"])
            # A job has this PATH too, and is on the host already.
            script = f"""#!/bin/sh
[ -z "$SLURMD_NODENAME" ] || exec {program} "$@"
exec {shlex.join(self.login.prefix)} {program} "$@"
"""
            Path(write(folder / name, script)).chmod(0o700)
        return folder

    def shown(self, number):
        return self.run("scontrol", "--oneliner", "show", "job", number).stdout


class Kubernetes(Site):
    """An API server that knows RayJob by its schema. There is no operator and no node, so nothing runs."""

    def __init__(self, folder, schema):
        super().__init__(folder)
        self.schema = schema

    def set_up(self):
        folder, token = self.folder, secrets.token_hex(16)
        self.run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
        self.login.start("etcd", f"--data-dir={folder}/etcd", log=folder / "etcd.log", env=self.environment)
        options = {
            "etcd-servers": "http://127.0.0.1:2379",
            "bind-address": "127.0.0.1",
            "advertise-address": LOGIN,
            "service-cluster-ip-range": "10.78.0.0/24",
            "cert-dir": folder,
            "token-auth-file": write(folder / "tokens.csv", f"{token},admin,1,system:masters\n"),
            "service-account-issuer": "https://127.0.0.1",
            "service-account-key-file": folder / "accounts.key",
            "service-account-signing-key-file": folder / "accounts.key",
            "disable-admission-plugins": "ServiceAccount",
        }
        flags = (f"--{name}={value}" for name, value in options.items())
        self.login.start("kube-apiserver", *flags, log=folder / "api.log", env=self.environment)
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": str(folder / "apiserver.crt")}
        access = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.environment |= {"KUBECONFIG": save_yaml(folder / "config", access), "HOME": str(folder)}
        until(lambda: self.login.listens("127.0.0.1", 6443), explain=self.daemon_logs)
        ready = ["kubectl", "get", "--raw=/readyz"]
        until(lambda: not self.run(*ready, check=False).returncode, pause=1, explain=self.daemon_logs)
        served = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": self.schema}}
        names = {"kind": "RayJob", "plural": "rayjobs", "singular": "rayjob"}
        self.create(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": "rayjobs.ray.io"},
                "spec": {"group": "ray.io", "scope": "Namespaced", "names": names, "versions": [served]},
            }
        )
        until(lambda: not self.run("kubectl", "get", "rayjobs", check=False).returncode, pause=1)

    def create(self, resource):
        self.run("kubectl", "create", "--filename=-", input=json.dumps(resource))
