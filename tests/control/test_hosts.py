"""Two hosts: network namespaces joined by a cable, each with its own /dev/shm, under one name."""

import functools
import json
import os
import time
import warnings
from pathlib import Path

import pytest
import torch
from fresh import Host, Job, Torchrun, all_are_here, enter, wait_for
from gnnscatter_apps.bench._packets import packets_of
from relaying import agrees_and_crosses_once
from test_checkpoint_train import (
    assert_resumed_exactly,
    held_until_the_kill,
    kill_a_rank_after_a_save,
    training,
)

import gnnscatter as gs
from gnnscatter._control import header

ADDRESSES = "192.0.2.1", "192.0.2.2"
NETWORK = {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": "cable"}


@pytest.fixture
def hosts():
    with Host() as first, Host() as second:
        first.ip(f"link add cable type veth peer name cable netns {second.pid}")
        for host, address in zip((first, second), ADDRESSES, strict=True):
            host.ip(f"address add {address}/24 dev cable")
            host.ip("link set cable up")
        yield first, second


def _prepare(pids, rank):
    os.environ.update(NETWORK)
    enter(pids, rank)


def job_on(hosts, fn, size, *args, **options):
    prepare = functools.partial(_prepare, [host.pid for host in hosts])
    return Job(fn, size, *args, prepare=prepare, device="cpu", **options)


def _choices(mesh):
    chosen = []
    for columns in 2, 4:
        gs.shutdown()
        mesh = gs.init(columns, device="cpu")
        gs.testing.check_transport(mesh, rounds=1)
        assert (
            gs.comm.sendrecv(torch.tensor(mesh.rank), 3 - mesh.rank, axis="world") == 3 - mesh.rank
        )
        chosen.append(mesh.backend)
    gs.shutdown()
    with pytest.raises(RuntimeError, match=r"one Linux host.*rank 2 cannot open.*graph_parallel"):
        gs.init(backend="shm", device="cpu")
    assert not os.listdir("/dev/shm")
    return chosen


def test_auto_takes_shm_only_where_memory_is_shared(hosts):
    with job_on(hosts, _choices, 4) as job:
        assert job.results() == [["shm", "shm+torch"]] * 4


def _on_loopback():
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    return int(line.partition(":")[2].split()[0])


def _relayed(mesh):
    agrees_and_crosses_once(mesh, "aaabb", [120] * 5)
    x, plan = torch.ones(1000, 256), gs.Plan(torch.arange(5000), gs.Partition([1000] * 5))
    gs.dist_gather(x, plan)
    gs.comm.barrier()
    before = _on_loopback()
    gs.dist_gather(x, plan)
    gs.comm.barrier()
    assert _on_loopback() - before < x.nbytes / 100
    assert not os.listdir("/dev/shm")

    # More than the hosts' /dev/shm holds.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wide = torch.arange(1000.0)[:, None].expand(-1, 10_000) + 1000 * mesh.rank
        got = gs.dist_gather(wide, plan)
    assert torch.equal(got, torch.arange(5000.0)[:, None].expand_as(got))
    return mesh.backend, any("/dev/shm" in str(warning.message) for warning in caught)


@pytest.mark.slow
def test_rows_within_a_host_stay_in_its_memory_while_they_fit(hosts):
    with job_on(hosts, _relayed, 5) as job:
        assert job.results() == [("torch", True)] + [("torch", False)] * 4


def _headers(mesh):
    """Ranks 0 and 3 are the first on their hosts."""
    group = mesh._job.graph
    packets = packets_of(lambda: [gs.comm.barrier() for _ in range(50)])
    group.check_collective(header("flags"), flags=1 << mesh.rank)
    assert group.flags == 0b11111
    with pytest.raises(TypeError, match=r"on rank 4"):
        gs.comm.all_reduce("text" if mesh.rank == 4 else torch.ones(1))
    with pytest.raises(gs.CollectiveMismatch, match=r"\n  rank 2: barrier"):
        gs.comm.barrier() if mesh.rank == 2 else gs.comm.all_reduce(torch.ones(1))
    gs.shutdown()
    mesh = gs.init(device="cpu")
    all_are_here()
    mesh._job.graph.connections.timeout = 1
    if mesh.rank != 4:
        with pytest.raises(gs.RankFailure, match=r"^rank 4 did not arrive at barrier"):
            gs.comm.barrier()
    all_are_here()
    return packets >= 50


def test_only_one_rank_of_each_host_sends_headers(hosts):
    with job_on(hosts, _headers, 5) as job:
        assert job.results() == [True, False, False, True, False]


def _until_cut(mesh, folder):
    x, plan = torch.ones(4096, 64), gs.Plan(torch.arange(8192), gs.Partition([4096] * 2))
    gs.dist_gather(x, plan)
    gs.comm.barrier()
    mesh._job.graph.connections.timeout = 2
    (folder / str(mesh.rank)).touch()
    with pytest.raises(
        gs.RankFailure, match=f"^rank {1 - mesh.rank} did not arrive at dist_gather"
    ):
        while True:
            gs.dist_gather(x, plan)
    return time.monotonic()


def test_a_cut_link_is_a_rank_failure_on_both_sides(hosts, tmp_path):
    with job_on(hosts, _until_cut, 2, tmp_path) as job:
        wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
        hosts[1].ip("link set cable down")
        cut = time.monotonic()
        assert max(job.results()) - cut < 2 + 5
        job.join(range(2))


def torchrun_on(hosts, node, options, arguments, **environment):
    return Torchrun(f"--nnodes 2 {options}", arguments, hosts[node].prefix, NETWORK | environment)


@pytest.mark.slow
def test_the_benchmark_on_two_hosts(hosts, tmp_path):
    options = f"--master-addr {ADDRESSES[0]} --node-rank"
    arguments = ["bench", "gcn", "--num-vertices", 300, "--num-features", 16, "--num-epochs", 2]
    arguments += ["--json", tmp_path / "result.json"]
    with (
        torchrun_on(hosts, 0, f"{options} 0", arguments) as first,
        torchrun_on(hosts, 1, f"{options} 1", arguments) as second,
    ):
        first.output(), second.output()  # the benchmark checks its own result
    (result,) = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert (result["ranks"], result["backend"]) == (2, "torch")
    assert result["bytes_between_hosts"] == result["bytes_sent"] != [0, 0]


@pytest.mark.slow
def test_training_on_two_hosts_survives_a_killed_rank(hosts, pool, tmp_path):
    """Only the killed rank's host need count a restart, so the hosts may disagree on that."""
    options = f"--max-restarts 2 --rdzv-backend c10d --rdzv-id job --rdzv-endpoint {ADDRESSES[0]}"
    own = [f"{options} --local-addr {ADDRESSES[n]} --rdzv-conf is_host={1 - n}" for n in range(2)]
    arguments, held = training(tmp_path, "killed"), held_until_the_kill(tmp_path)
    with (
        torchrun_on(hosts, 0, own[0], arguments, **held) as first,
        torchrun_on(hosts, 1, own[1], arguments, **held) as second,
    ):
        kill_a_rank_after_a_save(second, tmp_path / "killed")
        output = first.output() + second.output()
    assert "1 x 2 ranks on torch" in output
    assert_resumed_exactly(pool, tmp_path, output)
