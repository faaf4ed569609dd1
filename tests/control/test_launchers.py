"""Real launchers, and the examples of the guide. All run in network namespaces of their own."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fresh import PATIENCE, Host
from slurm import slurm_on

import gnnscatter as gs

PAGE = Path(__file__).parents[2] / "docs/guide/clusters.md"
ADDRESSES = "192.0.2.1", "192.0.2.2"
MPIRUN = {"Open MPI": "mpirun.openmpi", "MPICH": "mpiexec.hydra"}
PROGRAMS = {
    # It joins twice, and in between asks a child for its place.
    "train.py": """
import os, subprocess, sys, torch, gnnscatter as gs
gs.init(device="cpu", backend="torch", timeout=150)
gs.shutdown()
child = subprocess.check_output([sys.executable, "place.py"], text=True)
assert child == "<alone>\\n", child
mesh = gs.init(device="cpu", backend="torch", timeout=150)
share = max(len(os.sched_getaffinity(0)) // mesh.size, 1)
assert torch.get_num_threads() <= share
total = gs.comm.all_reduce(torch.tensor(mesh.rank + 1))
os.write(1, f"<{mesh.rank}/{mesh.size} {total}>\\n".encode())
gs.shutdown()
""",
    # This one spares the import of torch.
    "place.py": f"""
import os, runpy, sys
task = runpy.run_path({gs._launchers.__file__!r})["launched_task"]()
place = task and (task.job if sys.argv[1:] else f"{{task.rank}}/{{task.size}} {{task.local_rank}}")
os.write(1, f"<{{place or 'alone'}}>\\n".encode())
""",
    "own_group.py": """
import os, torch.distributed as dist, gnnscatter as gs
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=1 - rank, world_size=2)
os.write(1, f"<{rank} is {gs.init(device='cpu', backend='torch').rank}>\\n".encode())
gs.shutdown()
""",
}
TWO, FOUR = ["0/2 3", "1/2 3"], [f"{rank}/4 10" for rank in range(4)]


def example(heading):
    """The one block of code in this section of the guide."""
    section = PAGE.read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    (block,) = re.findall(r"```\w+\n(.*?)```", section, re.S)
    return block


def test_every_example_of_the_guide_is_run():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_launch*.py"))
    sections = [each for each in PAGE.read_text().split("\n## ") if "```" in each]
    assert {each.partition("\n")[0] for each in sections} == set(
        re.findall(r'example\("([\w ]+)"\)', tests)
    )


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    names = tmp_path_factory.mktemp("etc") / "hosts"
    own = f"127.0.0.1 localhost {os.uname().nodename}\n"
    names.write_text(own + "".join(f"{at} node{n}\n" for n, at in enumerate(ADDRESSES, 1)))
    with Host() as first, Host() as second:
        first.ip(f"link add cable type veth peer name cable netns {second.pid}")
        for host, address in zip((first, second), ADDRESSES, strict=True):
            host.ip(f"address add {address}/24 dev cable")
            host.ip("link set cable up")
            subprocess.run([*host.prefix, "mount", "--bind", names, "/etc/hosts"], check=True)
        yield first, second


@pytest.fixture
def shell(hosts, tmp_path):
    """Runs a script beside the programs above. Returns what they printed in <>, sorted."""
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "bin").mkdir()
    for name, module in ("torchrun", "torch.distributed.run"), ("gnnscatter", "gnnscatter_apps"):
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec python -m {module} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "cable",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
    }

    def run(script, host=0, **more):
        command = ["timeout", str(PATIENCE), "bash", "-ec", f"cd {tmp_path}\n{script}"]
        done = subprocess.run(
            [*hosts[host].prefix, *command],
            env=os.environ | variables | more,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return sorted(re.findall(r"<(.*?)>", done.stdout))

    return run


def use_mpi(name, folder):
    if not (program := shutil.which(MPIRUN[name])):
        pytest.skip(f"needs {MPIRUN[name]}: Debian's openmpi-bin and mpich")
    (folder / "bin/mpirun").write_text(f'#!/bin/sh\nexec {program} "$@"\n')
    (folder / "bin/mpirun").chmod(0o755)


@pytest.mark.slow
@pytest.mark.parametrize("mpi", MPIRUN)
def test_the_tasks_of_mpirun_are_one_job(shell, tmp_path, mpi):
    use_mpi(mpi, tmp_path)
    assert shell("unset OMP_NUM_THREADS\n" + example("With mpirun")) == TWO


@pytest.mark.slow
@pytest.mark.parametrize("mpi", MPIRUN)
def test_each_mpirun_has_its_own_name_also_behind_a_wrapper(shell, tmp_path, mpi):
    use_mpi(mpi, tmp_path)
    a, b, c, d = shell("mpirun -n 2 sh -c 'python place.py job; true'\n" * 2)
    assert a == b != c == d and "alone" not in (a, c)
    assert shell("mpirun -n 1 python place.py") == ["alone"]


@pytest.mark.slow
def test_a_command_joins_the_tasks_of_mpirun(shell, tmp_path):
    use_mpi("Open MPI", tmp_path)
    words = "bench gather --num-rows 9 --out-rows 9 --num-cols 1 --num-epochs 1 --device cpu"
    shell(f"mpirun -n 2 sh -c 'gnnscatter {words} --json $OMPI_COMM_WORLD_RANK.json'")
    (path,) = tmp_path.glob("*.json")
    assert (path.name, json.loads(path.read_text())["runs"][0]["ranks"]) == ("0.json", 2)


@pytest.mark.slow
def test_mpirun_on_two_hosts(shell, hosts, tmp_path):
    use_mpi("MPICH", tmp_path)
    ssh = tmp_path / "bin/to_host"  # called as: -x HOST COMMAND
    enter = f"[ $2 = node1 ] || enter='{' '.join(hosts[1].prefix)}'"
    ssh.write_text(f'#!/bin/sh\n{enter}\nshift 2\nexec $enter sh -c "$*"\n')
    ssh.chmod(0o755)
    mpirun = f"mpirun -launcher ssh -launcher-exec {ssh} -iface cable -hosts node1,node2 -n 2"
    assert shell(f"{mpirun} python train.py", MASTER_ADDR="node1", MASTER_PORT="29500") == TWO


@pytest.mark.slow
def test_torchrun(shell):
    assert shell(example("With torchrun")) == TWO


@pytest.mark.slow
def test_torchrun_on_two_hosts(shell):
    def on(host):
        own = f"--local-addr {ADDRESSES[host]} --rdzv-conf is_host={1 - host}"
        return shell(example("On several hosts").replace("train.py", f"{own} train.py"), host)

    with ThreadPoolExecutor(2) as threads:
        assert sorted(line for lines in threads.map(on, range(2)) for line in lines) == FOUR


@pytest.fixture(scope="module")
def cluster(hosts, tmp_path_factory):
    with slurm_on(hosts, ADDRESSES, tmp_path_factory.mktemp("slurm")) as variables:
        yield variables


@pytest.fixture
def sbatch(shell, cluster, tmp_path):
    def run(script, options=""):
        (tmp_path / "job.sh").write_text(script if "#!" in script else f"#!/bin/sh -e\n{script}")
        command = f"sbatch --wait -o job.out {options} job.sh || {{ cat job.out; false; }}"
        return shell(f"{command}\ncat job.out", **cluster)

    return run


@pytest.mark.slow
def test_the_tasks_of_srun_are_one_job(sbatch):
    assert sbatch(example("With srun")) == FOUR


@pytest.mark.slow
def test_two_steps_share_a_node(sbatch):
    step = "srun --overlap python train.py"
    script = f"export MASTER_ADDR=node1 MASTER_PORT=29500\n{step} &\n{step}\nwait $!"
    assert sbatch(script, "-N1 -n2") == sorted(TWO * 2)


@pytest.mark.slow
def test_a_lone_process_of_an_allocation_is_a_job_of_one(shell, sbatch, cluster, tmp_path):
    assert sbatch("python place.py\nsrun -n1 python place.py", "-N1 -n2") == ["alone"] * 2
    (tmp_path / "next.sh").write_text('#!/bin/sh\necho "<$SLURM_STEP_NUM_TASKS>"; python place.py')
    submit = "[ $SLURM_PROCID = 1 ] || sbatch --wait -n2 -o next.out next.sh"
    assert shell(f"srun -N1 -n2 sh -c '{submit}'; cat next.out", **cluster) == ["2", "alone"]
    for command in "salloc -n2", "srun -n2 --pty bash":
        typed = "(echo 'python place.py; exit'; until [ -e typed ]; do sleep 0.2; done)"
        terminal = f"script -qec '{command}; touch typed' /dev/null"
        assert shell(f"rm -f typed; {typed} | {terminal}", SHELL="/bin/sh", **cluster) == ["alone"]


@pytest.mark.slow
@pytest.mark.parametrize("mpi", MPIRUN)
def test_mpirun_in_a_batch_script(sbatch, tmp_path, mpi):
    use_mpi(mpi, tmp_path)
    options = "-iface cable" if mpi == "MPICH" else "-H node2:3"
    nodes = "-N1 -n3" if mpi == "MPICH" else "-N2 --ntasks-per-node=3"
    places = sbatch(f"mpirun {options} -n 3 python place.py", nodes)
    assert places == [f"{rank}/3 {rank}" for rank in range(3)]


@pytest.mark.slow
def test_open_mpi_on_two_nodes(sbatch, tmp_path):
    use_mpi("Open MPI", tmp_path)
    assert sbatch("mpirun -x MASTER_ADDR=node1 python train.py", "-N2") == TWO


@pytest.mark.slow
def test_torchrun_and_a_group_of_ones_own_under_srun(sbatch):
    torchrun = "torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr node1 train.py"
    script = f"srun sh -c '{torchrun}'\nsrun python own_group.py"
    assert sbatch(script, "-N2") == sorted([*TWO, "0 is 1", "1 is 0"])


@pytest.mark.slow
def test_a_torchrun_on_each_node(sbatch):
    # Both nodes have this machine's name, so each is told which one it is.
    own = "--local-addr node$((SLURM_NODEID + 1)) --rdzv-conf is_host=$((1 - SLURM_NODEID))"
    torchrun = f"""srun sh -c 'exec torchrun {own} "$@"' torchrun"""
    assert sbatch(example("With restarts under Slurm").replace("srun torchrun", torchrun)) == FOUR
