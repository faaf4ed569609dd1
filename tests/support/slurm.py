"""A Slurm cluster of two nodes, in network namespaces that reach nothing but each other."""

import contextlib
import os
import shutil
import subprocess
import time

import pytest
from fresh import PATIENCE

PROGRAMS = "munged", "slurmctld", "slurmd", "srun", "sbatch", "salloc", "sinfo", "scancel"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost({first})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
MessageTimeout=60
NodeName=node[1-2] NodeAddr={first},{second} CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def slurm_on(hosts, addresses, folder):
    """Yields the variables with which Slurm's commands find it, on either host."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"needs {missing}: Debian's munge, slurmctld, slurmd and slurm-client")
    first, second = addresses
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(folder=folder, first=first, second=second)
    )
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    options = {"env": os.environ | variables, "stdin": subprocess.DEVNULL}
    with contextlib.ExitStack() as cleanup:
        log = cleanup.enter_context((folder / "log").open("a"))

        def start(host, *words):
            daemon = subprocess.Popen([*host.prefix, *words], stdout=log, stderr=log, **options)
            cleanup.callback(daemon.wait)
            cleanup.callback(daemon.terminate)
            daemons.append(daemon)

        def ask(*words):
            command = [*hosts[0].prefix, *words]
            return subprocess.run(command, capture_output=True, text=True, **options).stdout

        def wait_until(condition):
            deadline = time.monotonic() + PATIENCE
            while not condition():
                all_run = all(daemon.poll() is None for daemon in daemons)
                assert all_run and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.2)

        daemons = []
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start(hosts[0], "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start(hosts[0], "slurmctld", "-D", "-i")
        for number, host in enumerate(hosts, 1):
            (folder / f"node{number}").mkdir()
            start(host, "slurmd", "-D", "-N", f"node{number}")
        wait_until(lambda: ask("sinfo", "-h", "-o", "%D %t") == "2 idle\n")
        try:
            yield variables
        finally:
            ask("scancel", "--partition=all")
            wait_until(lambda: not ask("squeue", "-h"))
