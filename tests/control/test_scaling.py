"""A rank's cost follows its neighbours, and faults are named among many: on real processes."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import threading
import time
from unittest import mock

import pytest
import torch
from fresh import Host, Job, all_are_here, wait_for
from gnnscatter_apps import bench
from gnnscatter_apps.bench._packets import packets_of
from test_apps import parse

import gnnscatter as gs
from gnnscatter._control._transfers import MAIL_BYTES
from gnnscatter.transport import Outgoing, Route
from gnnscatter.transport._torch import TorchTransport

ON_GLOO = {"backend": "torch", "device": "cpu"}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def use_headers(kind, _rank=None):
    os.environ["GNNSCATTER_HEADERS"] = kind


def again(headers, **options):
    """A new job on the same processes, which saves starting them."""
    gs.shutdown()
    use_headers(headers)
    try:
        return gs.init(**ON_GLOO | {"timeout": 120} | options)
    finally:
        use_headers("auto")


def control_sockets(mesh):
    return len(mesh._job.graph.connections._network._by_file)


def ring(mesh):
    rank, size = mesh.graph_rank, mesh.graph_size
    index = torch.tensor([rank - 1, rank + 1]) % size
    return torch.tensor([[float(rank)]]), gs.Plan(index, gs.Partition([1] * size)), index


def _ring_costs(mesh):
    costs = []
    for headers in "sockets", "auto":
        mesh = again(headers) if costs else mesh
        figures = bench.measure(mesh, parse(bench, "ring --num-epochs 1"))
        costs.append(max(figures["packets_per_gather"]))
    return *costs, len(mesh._job.graph.connections._network.partners)


def ring_costs(size):
    prepare = functools.partial(use_headers, "sockets")
    with Job(_ring_costs, size, prepare=prepare, **ON_GLOO) as job:
        return [max(each) for each in zip(*job.results(), strict=True)]


@pytest.mark.slow
def test_a_gather_on_a_ring_costs_at_most_two_and_a_half_times_as_much_at_32_ranks_as_at_4():
    few, many = ring_costs(4), ring_costs(32)
    print(f"packets with socket headers and with shared ones, and sockets: {few} -> {many}")
    assert 0 < many[0] <= 2.5 * few[0] and 0 < many[1] <= 2.5 * few[1] and many[2] <= 5 + 2


def _gather_packets(mesh):
    x, plan, index = ring(mesh)
    assert gs.dist_gather(x, plan)[:, 0].tolist() == index.tolist()
    packets = packets_of(lambda: [gs.dist_gather(x, plan) for _ in range(20)]) / 20
    gs.comm.barrier()
    return packets


def _two_talk(mesh):
    """Whether this rank sends packets for rows, and for set-up data, if only 0 and 1 have any."""
    x, index = torch.ones(1, 1), torch.tensor([1 - mesh.rank] * (mesh.rank < 2), dtype=torch.int64)
    group, counts = mesh._job.graph, [int(mesh.rank + peer == 1) for peer in range(4)]
    plan = gs.Plan(index, gs.Partition([1] * 4))
    gs.dist_gather(x, plan)
    all_are_here()
    rows = packets_of(lambda: [gs.dist_gather(x, plan) for _ in range(20)])
    ids = packets_of(lambda: [group.all_to_all(index, counts, counts) for _ in range(20)])
    all_are_here()
    return [packets >= 20 for packets in (rows, ids)]


def test_on_gloo_ranks_with_no_rows_for_each_other_send_nothing(pool):
    assert pool.run(_two_talk, 4, **ON_GLOO) == [[True, True]] * 2 + [[False, False]] * 2


def _barrier_packets(mesh):
    all_are_here()
    return packets_of(lambda: [gs.comm.barrier(axis) for axis in ["graph", "data", "world"] * 20])


def test_ranks_on_one_host_send_no_packets_for_headers_whatever_moves_their_rows(pool):
    assert max(pool.run(_barrier_packets, 4, graph_parallel=2, **ON_GLOO)) < 10  # stray ACKs


def test_without_usable_shared_memory_headers_take_the_sockets():
    with Host(size="4k") as host:
        with open(f"/proc/{host.pid}/root/dev/shm/full", "wb") as file:
            file.write(bytes(4096))
        with Job(_barrier_packets, 2, prepare=host.enter, **ON_GLOO) as job:
            assert min(job.results()) >= 40
        assert os.listdir(f"/proc/{host.pid}/root/dev/shm") == ["full"]


def _with_a_wrong_setting(mesh):
    with pytest.raises(ValueError, match=r"GNNSCATTER_HEADERS must be .* but is 'tcp'; unset it"):
        again("tcp" if mesh.rank else "auto")
    again("auto")


def test_a_wrong_setting_on_one_rank_raises_on_all(pool):
    pool.run(_with_a_wrong_setting, 2, **ON_GLOO)
    pool.job = None


def _faults(mesh, headers, folder):
    """Three jobs on the same 16 processes. Rank 9 differs, then stalls, and then is killed."""
    odd, messages = mesh.rank == 9, []
    x, plan, _ = ring(mesh)
    assert len(mesh._job.graph.connections._network.partners) <= 4 + 2
    packets = _gather_packets(mesh)
    with pytest.raises(gs.CollectiveMismatch) as caught:
        gs.dist_gather(x.double() if odd else x, plan)
    messages.append(str(caught.value))

    mesh = again(headers)
    all_are_here()
    mesh._job.graph.connections.timeout = 2
    if odd:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(gs.RankFailure) as caught:
        gs.comm.barrier()
        gs.comm.barrier()  # the rank that was stopped finds that all have entered the first
    messages.append(str(caught.value))
    (folder / f"stalled-{mesh.rank}").touch()

    mesh = again(headers)
    partners = gs._control.Grid(9, 16, 16).partners([None] * 16)
    all_are_here()
    if odd:
        (folder / "killed").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    if mesh.rank in partners:  # they compute until all the others know
        wait_for(lambda: len(list(folder.glob("knows-*"))) >= 15 - len(partners))
    with pytest.raises(gs.RankFailure) as caught:
        gs.comm.barrier()
    (folder / f"knows-{mesh.rank}").touch()
    return packets, *messages, str(caught.value), time.monotonic()


@pytest.fixture(scope="module", params=["sockets", slow("auto")])
def sixteen(request, tmp_path_factory):
    """The kind of headers, what `_faults` returns on each survivor, and when rank 9 was killed."""
    headers, folder = request.param, tmp_path_factory.mktemp("sixteen")
    prepare = functools.partial(use_headers, headers)
    with Job(_faults, 16, headers, folder, prepare=prepare, **ON_GLOO) as job:
        wait_for(lambda: len(list(folder.glob("stalled-*"))) == 15 or job.pipes[0].poll())
        os.kill(job.processes[9].pid, signal.SIGCONT)
        results = job.results([rank for rank in range(16) if rank != 9])
    return headers, results, float((folder / "killed").read_text())


def test_every_survivor_among_16_names_the_rank_at_fault(sixteen):
    _, results, killed = sixteen
    for _, mismatch, stall, death, when in results:
        assert "\n  rank 9: dist_gather(" in mismatch and "float64" in mismatch
        assert stall.startswith("rank 9 did not arrive at barrier within 2 s")
        assert death.startswith("rank 9 died; noticed in barrier")
        assert when - killed < 5


def _packets_with(_mesh, headers):
    return _gather_packets(again(headers))


def test_a_gather_on_a_ring_costs_at_most_twice_as_much_at_16_ranks_as_at_4(pool, sixteen):
    headers, results, _ = sixteen
    few = max(pool.run(_packets_with, 4, headers, **ON_GLOO))
    pool.job = None  # not the job that the pool started
    assert 0 < max(packets for packets, *_ in results) <= 2 * few


def _all_hold_the_gil(mesh):
    all_are_here()
    if mesh.rank == 0:
        with pytest.raises(gs.RankFailure, match=r"^rank 6 died"):
            gs.comm.barrier()
        return
    if mesh.rank == 6:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    ctypes.PyDLL(None).sleep(200)


@pytest.mark.slow
def test_a_death_is_found_though_no_other_rank_can_pass_it_on():
    with Job(_all_hold_the_gil, 8, **ON_GLOO) as job:
        job.results([0])


def _distant_pairs(mesh):
    rank, size, before = mesh.rank, mesh.size, len(mesh._job.graph.connections._network.partners)
    listener = mesh._job.graph.connections._network._listeners[rank]
    with socket.create_connection(listener[:2]) as stranger, contextlib.suppress(ConnectionError):
        stranger.sendall(bytes(100))  # not the job's token
        assert stranger.recv(1) == b""
    for shift in range(1, size):
        got = gs.comm.sendrecv(torch.tensor(rank), (rank + shift) % size, (rank - shift) % size)
        assert got == (rank - shift) % size
    wait_for(lambda: control_sockets(mesh) == before < size - 1)
    gs.comm.barrier()
    if rank not in (0, 3):
        return gs.mesh._leave()
    wait_for(lambda: not mesh._job.graph.connections._network.partners)
    assert gs.comm.sendrecv(torch.tensor(rank), 3 - rank) == 3 - rank


def _many_callers(mesh):
    """As after a long call that held the GIL, while the others looked whether this rank lives."""
    connections, most = mesh._job.graph.connections, 0
    with connections._lock:
        for _ in range(100):
            socket.create_connection(connections._network._listeners[0][:2]).close()
        for _ in range(10):
            connections.poll()
            most = max(most, control_sockets(mesh))
    return most, control_sockets(mesh)


def test_callers_that_have_piled_up_do_not_use_up_the_file_descriptors(pool):
    ((most, left),) = pool.run(_many_callers, 1, **ON_GLOO)
    assert 0 < most <= 32 and left == 0


@pytest.mark.slow
def test_distant_ranks_are_connected_only_while_they_send_and_need_nobody_between():
    with Job(_distant_pairs, 6, **ON_GLOO) as job:
        job.results()
        job.join(range(6))


def route_for(group, receives):
    """With only the fields that TorchTransport reads."""
    return Route(group.all_to_all_json(receives), receives, [], [], 0, 0)


def started(group, receives, value, width=1 << 18):
    """What awaits an exchange in flight. The rows are more than the sockets hold."""
    route, transport = route_for(group, receives), TorchTransport(group)
    outgoing = Outgoing(torch.float64, (width,), lambda out, _: out.fill_(value))
    return functools.partial(transport.wait, transport.start(route, outgoing))


def _in_flight(mesh):
    group, rank = mesh._job.graph, mesh.rank
    sources = [(rank + shift) % 3 for shift in (1, 2, 1, 2)]
    waits = [
        started(group, [4 * (peer == source) for peer in range(3)], 10 * n + rank)
        for n, source in enumerate(sources)
    ]
    assert gs.comm.all_reduce(torch.ones(())) == 3
    for n in [(0, 1, 2, 3), (3, 1, 0), ()][rank]:
        inbox = waits[n]()
        assert len(inbox) == 4 and (inbox == 10 * n + sources[n]).all()
    last = started(group, [4 * (rank == 0 and peer == 2) for peer in range(3)], 7)
    if rank == 0:
        assert (last() == 7).all()
    gs.mesh._leave()  # rank 2 exits without waiting for its rows to leave


def test_exchanges_in_flight_are_awaited_in_any_order_or_never(pool):
    pool.run(_in_flight, 3, **ON_GLOO)
    pool.job = None


def _unfinished(mesh):
    group = mesh._job.graph
    route = route_for(group, [int(peer != mesh.rank) for peer in range(2)])
    all_are_here()
    if mesh.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    transport = TorchTransport(group)
    outgoing = Outgoing(torch.float32, (1,), lambda out, _: out.zero_())
    tickets = [transport.start(route, outgoing) for _ in range(3)]
    group.connections.timeout = 0.5
    with pytest.raises(gs.RankFailure, match=r"^rank 1 did not arrive"):
        transport.wait(tickets[1])
    gs.shutdown()
    return [thread.name for thread in threading.enumerate()]


def test_a_failure_with_exchanges_in_flight_leaves_no_thread():
    with Job(_unfinished, 2, **ON_GLOO) as job:
        assert job.results([0]) == [["MainThread"]]
        job.join([0])


def _small_and_large_parts(mesh):
    """Parts on both sides of the limit, in one exchange and in turns between two ranks."""
    group, rank, limit = mesh._job.graph, mesh.rank, MAIL_BYTES // 8
    sizes, waits = [1, limit + 1, limit, 0, 3 * limit, 2], []

    def counts(sender, receiver, n):
        return sizes[(n + sender + 2 * receiver) % len(sizes)] * (sender != receiver)

    def rows(sender, receiver, n):
        return torch.arange(counts(sender, receiver, n)) + 10**6 * (
            100 * n + 10 * sender + receiver
        )

    for n in range(len(sizes)):
        sends, receives = zip(
            *[(counts(rank, p, n), counts(p, rank, n)) for p in range(3)], strict=True
        )
        leaving = torch.cat([rows(rank, peer, n) for peer in range(3)])
        inbox = torch.empty(sum(receives), dtype=torch.int64)
        waits.append(group.start_all_to_all(inbox, leaving, sends, receives))
    for n in [(0, 1, 2, 3, 4, 5), (5, 3, 0, 4, 1, 2), (4, 5)][rank]:
        assert torch.equal(waits[n](), torch.cat([rows(peer, rank, n) for peer in range(3)]))


def test_small_parts_and_large_ones_keep_their_order(pool):
    pool.run(_small_and_large_parts, 3, **ON_GLOO)


def _mail_to_a_distant_rank(mesh, folder):
    """Rank 3 is no partner of rank 0, which then does not read or write its sockets for a while."""
    connections, x = mesh._job.graph.connections, torch.full((1, 1), float(mesh.rank))
    plan = gs.Plan(torch.tensor([(mesh.rank + 3) % 6]), gs.Partition([1] * 6))
    wait_for(lambda: connections._network._to.keys() == connections._network.partners)
    with connections._lock:
        handle = gs.dist_gather(x, plan, async_op=True)
        if mesh.rank == 0:
            wait_for((folder / "3").exists)
    assert handle.wait() == (mesh.rank + 3) % 6
    (folder / str(mesh.rank)).touch()


@pytest.mark.slow
def test_mail_has_left_when_its_exchange_has_begun(pool, tmp_path):
    pool.run(_mail_to_a_distant_rank, 6, tmp_path, **ON_GLOO)


def _small_gather(mesh):
    x = torch.arange(4.0)[:, None] + 4 * mesh.rank
    waiter = mesh._job.graph.waiter
    with mock.patch.object(waiter, "add", wraps=waiter.add) as on_gloo:
        assert gs.dist_gather(x, torch.tensor([0, 11, 5])).view(-1).tolist() == [0, 11, 5]
    assert on_gloo.called and not any(call.args[0] for call in on_gloo.call_args_list)


def test_a_small_gather_posts_nothing_on_gloo(pool):
    pool.run(_small_gather, 3, **ON_GLOO)
