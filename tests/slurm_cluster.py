"""Two real Slurm nodes on loopback, with a controller and a munge daemon of their own."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from runs import free_port, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
CONFIGURATION = """\
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=8000
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=8000
PartitionName=main Nodes=node[1-2] Default=YES State=UP
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=180).stdout


@contextmanager
def two_nodes():
    """Slurm's commands reach this cluster while it lasts. Where there can be none it skips the test, except in CI."""
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, and Slurm and munge installed")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short, for the sockets
        folder.chmod(0o755)
        (key := folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        host, ports = socket.gethostname().split(".")[0], [free_port() for _ in range(3)]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder))
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        for node in ("node1", "node2"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: slurm("sinfo", "-h", "-o", "%D %t").split() == ["2", "idle"], 60)
        stack.callback(wait_until, lambda: not slurm("squeue", "-h"), 60)
        stack.callback(slurm, "scancel", "--partition=main")
        yield
