import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from fresh import PATIENCE, Job, is_running, shared_memory, wait_for
from pool import CONTEXT

import gnnscatter as gs
from gnnscatter.launch import _share_of_cores


@pytest.fixture
def spawn(monkeypatch):
    """`gs.spawn` on ranks that start quickly. The scripts below use it as it is."""
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: CONTEXT)
    before = set(multiprocessing.active_children())
    yield lambda *args, **options: gs.spawn(*args, device="cpu", backend="torch", **options)
    assert set(multiprocessing.active_children()) <= before


def _place(mesh, offset):
    place = mesh.data_rank, mesh.graph_rank
    gs.shutdown()
    mesh = gs.init(device="cpu", backend="torch")  # anew, through the same store
    return *place, gs.comm.all_reduce(torch.tensor(mesh.rank + offset)).item()


def test_spawn_returns_results_in_rank_order(spawn):
    assert spawn(_place, 2, 10, graph_parallel=1) == [(0, 0, 21), (1, 0, 21)]


def _cores(mesh):
    return os.sched_getaffinity(0)


def test_ranks_are_bound_to_shares_that_cover_all_cores(spawn, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    first, second = spawn(_cores, 2)
    assert first | second == cores and len(first & second) == len(cores) % 2
    assert spawn(_cores, 2, bind=False) == [cores, cores]
    assert [_share_of_cores([*range(7)], rank, 3) for rank in (0, 2)] == [[0, 1, 6], [4, 5, 6]]
    assert _share_of_cores([4, 5], 2, 3) == [4, 5]


class Unpicklable(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


def _ends(mesh, how):
    if mesh.rank == 0:
        return time.sleep(PATIENCE) if how == "raises" else gs.comm.barrier()
    if how == "raises":
        return {}["the key"]
    if how == "unpicklable":
        raise Unpicklable(1, 2)
    if how == "exits":
        sys.exit(0)
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raises", KeyError, r'Raised on rank 1:\nTraceback(?s:.*)return \{\}\["the key"\]'),
        ("unpicklable", RuntimeError, "^Unpicklable: 1 and 2"),
        ("exits", gs.RankFailure, "^rank 1 exited"),
        ("killed", gs.RankFailure, "^rank 1 died with signal 9"),
        ("returns", gs.RankFailure, "^rank 1 exited or shut down without calling barrier"),
    ],
)
def test_spawn_raises_the_cause(spawn, how, kind, words):
    with pytest.raises(kind, match=words):
        spawn(_ends, 2, how)


def _sleeps(_mesh):
    time.sleep(PATIENCE)


def test_spawn_has_a_deadline(spawn):
    with pytest.raises(gs.RankFailure, match="rank 0, rank 1 did not finish in time"):
        spawn(_sleeps, 2, deadline=1)


def test_spawn_refuses_bad_options(spawn):
    with pytest.raises(ValueError, match="nprocs"):
        spawn(_sleeps, 0)
    with pytest.raises(ValueError, match="deadline"):
        spawn(_sleeps, 2, deadline="soon")
    with pytest.raises(ValueError, match=r"use one of \[1, 2\]"):
        spawn(_sleeps, 2, graph_parallel=3)


SCRIPT = """
import os, pathlib, signal, sys

def work(mesh):
    import torch, gnnscatter as gs
    gs.comm.barrier()
    pathlib.Path(f"{os.getpid()}.pid").touch()
    while True:
        gs.comm.all_reduce(torch.ones(1))

if __name__ == "__main__":
    signal.signal(signal.SIGINT, getattr(signal, sys.argv[1]))
    import gnnscatter as gs
    gs.spawn(work, 2, device="cpu")
"""


@pytest.mark.parametrize("how", ["ctrl-c", "launcher killed"])
@pytest.mark.slow
def test_spawn_leaves_nothing(tmp_path, how):
    before, script = shared_memory(), tmp_path / "job.py"
    script.write_text(SCRIPT)
    command = [sys.executable, script, "default_int_handler" if how == "ctrl-c" else "SIG_IGN"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as launcher:
        try:
            wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 2 or launcher.poll())
            os.killpg(launcher.pid, signal.SIGINT) if how == "ctrl-c" else launcher.kill()
            assert launcher.wait(PATIENCE) < 0
            ranks = [int(path.stem) for path in tmp_path.glob("*.pid")]
            wait_for(lambda: not any(map(is_running, ranks)))
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
    assert len(ranks) == 2 and shared_memory() <= before


def _alone(_mesh):
    gs.shutdown()
    gs.shutdown()
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match=r"call gs\.init\(\) first"):
        gs.comm.barrier()
    descriptors = []
    for _ in range(3):
        mesh = gs.init(device="cpu")
        assert (mesh.rank, mesh.size, mesh.graph_size, mesh.data_size) == (0, 1, 1, 1)
        assert gs.comm.all_gather(torch.ones(2)).tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="called twice"):
            gs.init()
        gs.shutdown()
        assert not dist.is_initialized()
        del mesh
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[0] == descriptors[-1]
    os.environ.update(RANK="1", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    with pytest.raises(ValueError, match="MASTER_PORT"):  # not two jobs of one rank
        gs.init(device="cpu")


def test_init_alone_and_again():
    with Job(_alone, 1) as job:
        job.results()


def _adopted(mesh):
    rank, one = mesh.rank, torch.ones(1)
    plan = gs.Plan(torch.tensor([0]), gs.Partition([1] * 4))
    gs.shutdown()
    dist.all_reduce(one)  # the adopted group is still there
    for kind, words, odd in [
        (ValueError, "backend must be one of .*'mpi'", {"backend": "mpi"}),
        (ValueError, "timeout must be .* 0", {"timeout": 0}),
        (ValueError, "device must be .*'cuda:99'", {"device": "cuda:99"}),
        (gs.CollectiveMismatch, r"rank 0 has \(4,.*rank 2 has \(2,", {"graph_parallel": 2}),
    ]:
        with pytest.raises(kind, match=words):
            gs.init(**{"device": "cpu"} | (odd if rank == 2 else {}))
    mesh = gs.init(2, "torch", "cpu", timeout=PATIENCE)
    assert (mesh.data_rank, mesh.graph_rank) == divmod(rank, 2)
    assert mesh.device_mesh["data"].mesh.tolist() == [rank % 2, rank % 2 + 2]
    dist.all_reduce(one, group=mesh.graph_group)
    assert one == 8
    with pytest.raises(ValueError, match=r"before gs\.shutdown"):
        gs.dist_gather(one, plan)
    gs.shutdown()
    gs.init(2, "torch", "cpu", timeout=0.5)  # which does not apply to starting
    if rank == 0:
        with pytest.raises(gs.RankFailure, match=r"rank 1 did not arrive at barrier within 0\.5 s"):
            gs.comm.barrier()
    dist.barrier()


def test_init_adopts_a_group_and_all_ranks_raise_on_bad_options():
    with Job(_adopted, 4, device="cpu", backend="torch") as job:
        job.results()


def test_a_rank_that_never_starts_is_named():
    store = dist.HashStore()
    for rank, missing in (1, "rank 0"), (0, "rank 1, rank 2"):  # rank 1's greeting is stale by then
        with pytest.raises(gs.RankFailure, match=rf"^{missing} did not arrive at gs\.init"):
            gs._control._connect.unused_store(store, rank, 3, 0.05)


def _late_to_rank_1(folder, rank):
    """Rank 3's last word of `gs.init`, which rank 0 does not need, reaches rank 1 after 0's end."""
    post = gs._control.PeerConnections.post

    def late(connections, peer, topic, message):
        if (rank, peer, topic) == (3, 1, "world"):
            wait_for((folder / "ending").exists)
            time.sleep(0.5)
            (folder / "delayed").touch()
        post(connections, peer, topic, message)

    gs._control.PeerConnections.post = late


def _ends_after_init(mesh, folder, how):
    if mesh.rank == 0:
        (folder / "ending").touch()
        if how == "was interrupted":
            return mesh._job.graph.connections.abandon("barrier", KeyboardInterrupt())
        os._exit(1)
    with pytest.raises(gs.RankFailure, match=f"^rank 0 {how}"):
        gs.comm.barrier()


@pytest.mark.parametrize("how", ["died", "was interrupted"])
def test_init_returns_on_all_ranks_once_it_has_on_one(tmp_path, how):
    prepare = functools.partial(_late_to_rank_1, tmp_path)
    with Job(_ends_after_init, 4, tmp_path, how, prepare=prepare, backend="torch") as job:
        job.results([1, 2, 3])
    assert (tmp_path / "delayed").exists()
