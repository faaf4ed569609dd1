"""On a GPU, plain operands are compared late. The last ones are compared as the job ends."""

import os
import subprocess
import sys

import emulator
import pytest
import torch
from emulator import Machine
from fresh import PATIENCE, Job, wait_for
from pool import build_emulator

import gnnscatter as gs
from gnnscatter.mesh import leave

DIFFERS = r"shape \[6, 2\] in mul differs between them"


def total(mesh, odd_rank):
    """The first operand of its shape is compared at once, and the second is not."""
    ones = torch.ones(6, 2, device=mesh.device)
    x = gs.DistTensor.from_global(ones) * ones
    return (x * (ones + (mesh.rank == odd_rank))).sum().item()


def shuts_down(mesh, odd_rank):
    total(mesh, odd_rank)
    if odd_rank is None:
        return gs.shutdown()
    with pytest.raises(ValueError, match=DIFFERS):
        gs.shutdown()


@pytest.mark.parametrize(("backend", "odd_rank"), [("nvshmem", 2), ("torch", 1), ("torch", None)])
def test_shutdown_raises_on_all_ranks_if_one_differs(backend, odd_rank):
    with Job(shuts_down, 3, odd_rank, machine=Machine(), backend=backend) as ranks:
        ranks.results()


def part_ways(mesh):
    ones = torch.ones(6, 2, device=mesh.device)
    x = gs.DistTensor.from_global(ones) * ones + ones
    (torch.mul if mesh.rank else torch.add)(x, ones)
    gs.shutdown()


def test_ranks_may_each_go_on_alone_at_the_end():
    with Job(part_ways, 2, machine=Machine(), backend="torch") as ranks:
        ranks.results()


def one_is_late(mesh, sign):
    total(mesh, 1)
    if mesh.rank == 1:
        leave(linger=False)  # as at an exit
        return sign.touch()
    wait_for(sign.exists)
    with pytest.raises(ValueError, match=DIFFERS):
        gs.shutdown()


@pytest.mark.slow
def test_a_rank_that_exits_does_not_await_one_that_compares_later(tmp_path):
    options = {"backend": "torch", "timeout": 2 * PATIENCE}
    with Job(one_is_late, 2, tmp_path / "left", machine=Machine(), **options) as ranks:
        ranks.results()


def leaves_early(mesh):
    total(mesh, None)
    if mesh.rank == 0:
        with pytest.raises(gs.RankFailure, match="rank 1 exited or shut down without calling"):
            gs.comm.barrier()


@pytest.mark.parametrize("backend", ["nvshmem", "torch"])
def test_a_rank_that_leaves_early_with_operands_to_compare_is_named(backend):
    with Job(leaves_early, 2, machine=Machine(), backend=backend) as ranks:
        ranks.results()
        ranks.join([0, 1])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["torchrun", "spawn"])
def test_a_script_that_never_shuts_down_fails(tmp_path, how):
    build_emulator()
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | emulator.environment()
    environment["PYTHONPATH"] += os.pathsep + os.pathsep.join(sys.path)
    command = [sys.executable, *(launcher if how == "torchrun" else []), __file__, how]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, timeout=PATIENCE
    )
    assert done.returncode == 1 and b"in mul differs between them" in done.stderr
    # What a rank has written is kept, and `spawn` returns nothing.
    assert any(log.read_text() for log in tmp_path.glob("*.log")) == (how == "torchrun")


if __name__ == "__main__":
    log = open(f"{os.getpid()}.log", "w")  # noqa: SIM115
    print(gs.spawn(total, 2, 1) if sys.argv[1] == "spawn" else total(gs.init(), 1), file=log)
