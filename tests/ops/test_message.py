"""dist_message against the plain formula in one process."""

import contextlib
import functools
from unittest import mock

import pytest
import reference
import torch
import torch.nn.functional as F
from pool import counting_sweeps
from pool import formulas_everywhere as tiles_of
from reference import REDUCTIONS, close, exact
from torch import nn
from torch.utils.checkpoint import checkpoint

import gnnscatter as gs
from gnnscatter.ops._formulas import _program, _run

NODES, EDGES, WIDTH = 12, 70, 4


class Problem:
    """With a hub and with nodes that lack edges. A third rank has no nodes."""

    def __init__(self, mesh, batch=()):
        self.edges = torch.stack([torch.randint(n, NODES, (EDGES,)) for n in (1, 2)])
        self.edges[1, :25] = 7
        owners = torch.arange(NODES) % min(mesh.size, 2)
        self.graph = gs.DistGraph.from_global(self.edges, NODES, partitioner=owners)
        self.dim, self.device = len(batch), mesh.device
        self.x, self.e = (torch.randn(*batch, n, WIDTH).double() for n in (NODES, EDGES))

    def by_node(self, whole):
        return self.graph.shard(whole, self.dim)

    def by_edge(self, whole):
        return whole.to(self.device).index_select(self.dim, self.graph.edge_ids)

    def plainly(self, fn, x, e, reduce="sum"):
        ends = (x.index_select(self.dim, end.to(x.device)) for end in self.edges)
        messages = fn(*ends, e.clone())
        y = reference.scatter(messages.movedim(self.dim, 0), self.edges[1], NODES, reduce)
        return y.movedim(0, self.dim), messages

    def compare(self, fn, parameters=(), reduce="sum", order=1, wrap=lambda f: f, **options):
        """The value and its derivatives. A rank's parameters get its share of their gradients."""

        def derivatives(y, inputs, factors, total):
            found, loss = [y], (y.sin() * factors).sum()
            for more in reversed(range(order)):
                wanted = [*inputs, *parameters]
                grads = torch.autograd.grad(
                    loss, wanted, create_graph=bool(more), allow_unused=True
                )
                grads = [0 * t if g is None else g for g, t in zip(grads, wanted, strict=True)]
                found += [*grads[:2], *(total(g.detach()) for g in grads[2:])]
                loss = sum(g.square().sum() for g in grads[:2])
            return found

        wholes = [t.to(self.device).clone().requires_grad_() for t in (self.x, self.e)]
        want = self.plainly(fn, *wholes, reduce)[0]
        factors = torch.randn(want.shape, dtype=want.dtype).to(self.device)
        theirs = derivatives(want, wholes, factors, lambda g: g)
        x, e = self.by_node(self.x).requires_grad_(), self.by_edge(self.e).requires_grad_()
        with tiles_of(8):
            y = wrap(gs.dist_message)(fn, x, self.graph, e.clone(), reduce=reduce, dim=self.dim)
            ours = derivatives(y, [x, e], self.by_node(factors), gs.comm.all_reduce)
        parts = [self.by_node, self.by_edge, *[lambda g: g] * len(parameters)] * order
        theirs = [take(t) for take, t in zip([self.by_node, *parts], theirs, strict=True)]
        close(ours, theirs, **options)
        return ours


class Doubled(torch.autograd.Function):
    """With a gradient that the forward's own steps would not give."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).flatten(0, -2).sum(0)


def functions(device):
    """Parameters, and three tables of functions. Only those of the last hold rows per edge."""
    mlp = nn.Sequential(nn.Linear(3 * WIDTH, 5), nn.SiLU(), nn.Linear(5, 3))
    normed = nn.Sequential(nn.Linear(2 * WIDTH, 5), nn.ReLU(True), nn.Linear(5, 3), nn.LayerNorm(3))
    lin = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
    w = nn.Parameter(torch.randn(2 * WIDTH, WIDTH).double().to(device))
    modules = nn.ModuleList([mlp, normed, lin]).double().to(device)

    def in_place(u, v, e):
        h = u * 2
        h += e
        v *= 3
        return h.tanh_() * v

    def through_a_view(u, v, e):
        h = u * e
        h[..., :2] *= 3
        return h

    def by_a_mask(u, v, e):
        out, chosen = e.clone(), u[..., 0] > 1
        if chosen.any():
            out[chosen] = lin(v[chosen])
        return out

    def partly_without_grad(u, v, e):
        with torch.no_grad():
            gate = lin(e).sigmoid()
        return gate * u

    traced = {
        "mlp": lambda u, v, e: mlp(torch.cat([u, v, e], -1)),
        "edge conv": lambda u, v, e: normed(torch.cat([v, u - v], dim=-1)),
        "filter": lambda u, v, e: u * lin(e),
        "gated": lambda u, v, e: (lin(u) + lin(v) + e).sigmoid() * lin(u),
        "source": lambda u, v, e: u,
        "linear source": lambda u, v, e: lin(u),
        "target": lambda u, v, e: v.tanh() * e,
        "edge": lambda u, v, e: e,
        "matmul": lambda u, v, e: torch.cat([e, u], -1) @ w,
        "tied weights": lambda u, v, e: torch.cat([u, v], -1) @ w @ w.sin().T,
        "distance": lambda u, v, e: (u[..., :2] - v[..., 2:]).norm(dim=-1, keepdim=True) * u,
        "heads": lambda u, v, e: (u * v).view(*u.shape[:-1], 2, 2).sum(-1).softmax(-1),
        "scalar": lambda u, v, e: (u.chunk(2, -1)[1] * e[..., :2]).sum(-1),
        "in place": in_place,
    }
    recorded = {
        "einsum": lambda u, v, e: torch.einsum("...i,...j->...ij", lin(u), e),
        "sort": lambda u, v, e: (v * e).sort(-1).values,
        "partly without grad": partly_without_grad,
    }
    opaque = {
        "function": lambda u, v, e: Doubled.apply(lin(u) * e) * Doubled.apply(w)[0],
        "function with a weight": lambda u, v, e: Doubled.apply(Scaled.apply(u * e, w[0])),
        "through a view": through_a_view,
        "by a mask": by_a_mask,
    }
    return [w, *modules.parameters()], traced, recorded, opaque


@contextlib.contextmanager
def noting(*what):
    try:
        yield
    except Exception as error:
        error.add_note(f"in the case {what}")
        raise


def all_functions(mesh, batch, reductions, order):
    problem, (parameters, *tables) = Problem(mesh, batch), functions(mesh.device)
    for kind, table in enumerate(tables):
        for name, fn in table.items():
            for reduce in reductions:
                with noting(name, reduce):
                    with gs.profile() as profile:
                        problem.compare(fn, parameters, reduce, order)
                    assert bool(profile.held) == (kind == 2), profile.held


def test_values_and_gradients(run):
    run(all_functions, 3, (), REDUCTIONS, 1)


def test_second_derivatives(pool):
    pool.run(all_functions, 3, (), ["mean", "max"], 2)


def test_a_batch_before_the_rows(pool):
    pool.run(all_functions, 2, (2,), ["sum", "min"], 1)


def what_is_moved(mesh):
    problem, (_, traced, *_) = Problem(mesh), functions(mesh.device)

    def left(name):
        x, e, made = problem.by_node(problem.x), problem.by_edge(problem.e), []

        def noted(*args):
            made.append(_program.Program(*args))
            return made[-1]

        with tiles_of(8), mock.patch.object(_run, "Program", noted):
            gs.dist_message(traced[name], x, problem.graph, e)
        (program,) = made
        steps = [step.function.__name__ for step in program.steps]
        return steps, program.factor is not None, program.finish is not None

    assert left("mlp") == (["_add_linear", "silu"], False, True)
    assert left("filter") == (["linear"], True, False)
    assert left("linear source") == ([], False, False)


def test_work_on_one_end_moves_to_the_nodes(pool):
    pool.run(what_is_moved, 1)


def traffic(mesh):
    problem, (_, traced, recorded, _) = Problem(mesh), functions(mesh.device)
    x, e = problem.by_node(problem.x), problem.by_edge(problem.e)
    sources, targets = problem.edges % 2
    ghosts = len(problem.edges[0, (sources == mesh.rank) & (targets != mesh.rank)].unique())
    for name, rows in ("gated", ghosts), ("einsum", ghosts), ("target", 0), ("sort", 0):
        with gs.profile() as profile:
            gs.dist_message((traced | recorded)[name], x, problem.graph, e)
        assert [(r.op, r.rows_sent) for r in profile.records] == [("dist_message", rows)], name


def test_a_remote_row_is_fetched_once_and_only_if_it_is_used(pool):
    pool.run(traffic, 2)


def closures(mesh):
    problem = Problem(mesh)
    layers = [nn.Linear(WIDTH, WIDTH).double().to(mesh.device) for _ in range(2)]
    for after in torch.tanh, lambda t: t.flip(1):
        results = []
        for ours in False, True:
            whole = problem.x.to(mesh.device)
            x = h = (problem.by_node(whole) if ours else whole.clone()).requires_grad_()
            for layer in layers:  # by the backward, `layer` and `mean` are the last ones
                mean = gs.comm.all_reduce(h.sum(0)) if ours else h.sum(0)
                twice = mean.sin()

                def fn(u, v, *_):
                    return after(layer(u * mean + v * twice)) / 9

                with tiles_of(8):
                    h = (
                        gs.dist_message(fn, h, problem.graph)
                        if ours
                        else problem.plainly(fn, h, problem.e)[0]
                    )
            results.append(torch.autograd.grad(h.sin().sum(), [x, layers[0].weight]))
        close(results[1][0], problem.by_node(results[0][0]))
        close(gs.comm.all_reduce(results[1][1]), results[0][1])


def test_gradients_reach_what_fn_closed_over_at_the_time(pool):
    pool.run(closures, 3)


def unused_nodes(mesh):
    problem, (parameters, traced, *_) = Problem(mesh), functions(mesh.device)
    problem.x[0] = torch.nan
    x, e = problem.by_node(problem.x).requires_grad_(), problem.by_edge(problem.e)
    y = gs.dist_message(traced["mlp"], x, problem.graph, e)
    grads = torch.autograd.grad(y.sum(), [x, *parameters[1:5]])
    assert all(t.isfinite().all() for t in (y, *grads))


def test_a_nan_in_a_node_without_edges_reaches_nothing(pool):
    pool.run(unused_nodes, 2)


def messages_too(mesh):
    problem, (parameters, traced, _, opaque) = Problem(mesh), functions(mesh.device)
    wholes = problem.x.to(mesh.device), problem.e.to(mesh.device)

    def with_messages(fn, x, graph, e, **options):
        y, messages = gs.dist_message(fn, x, graph, e, return_messages=True, **options)
        close(messages, problem.by_edge(problem.plainly(fn, *wholes)[1]))
        return (y + 2 * gs.dist_scatter(messages, graph.dst)) / 3

    for fn in traced["mlp"], traced["filter"], opaque["through a view"]:
        for order in 1, 2:
            problem.compare(fn, parameters, order=order, wrap=lambda _: with_messages)


def test_the_messages_are_returned_with_their_gradients(pool):
    pool.run(messages_too, 3)


def other_inputs(mesh):
    edges = torch.stack([torch.randint(5, (40,)), torch.randint(8, (40,))])
    graph = gs.DistGraph.from_global(edges, (5, 9))
    a, b, kinds = torch.randint(-9, 9, (5, 3)), torch.randint(9, (9, 3)), torch.randint(4, (40,))
    table, own_kinds = torch.randint(5, (4, 3)), kinds[graph.edge_ids.cpu()].to(mesh.device)
    for dtype in torch.int32, torch.bfloat16, torch.float32:
        pair, rows = (
            (graph.shard(a).to(dtype), graph.shard(b).to(dtype)),
            table.to(mesh.device, dtype),
        )
        messages = (a[edges[0]] * table[kinds] + b[edges[1]]).to(mesh.device, dtype)
        for reduce in REDUCTIONS:
            with tiles_of(8):
                y = gs.dist_message(
                    lambda u, v, k: u * rows[k] + v, pair, graph, own_kinds, reduce=reduce
                )
            exact(y, gs.dist_scatter(messages[graph.edge_ids], graph.dst, reduce=reduce))
    spread = gs.DistTensor(pair[0], graph.src_partition)
    y = gs.dist_message(lambda u, v: u if v is None else None, (spread, None), graph)
    assert y.partition == graph.partition
    exact(y.local, graph.shard(reference.aggregate(a.float(), edges, 9)))


def test_bipartite_graphs_integers_and_halves_are_as_in_dist_scatter(pool):
    pool.run(other_inputs, 2)


def dropouts(mesh, size):
    torch.manual_seed(0)
    problem, results = Problem(mesh), []
    drop = gs.nn.Dropout(0.5).to(mesh.device)
    for fn in (
        lambda u, v, e: F.dropout(u, 0.5) + nn.Dropout(0.5, inplace=True)(v * e),
        lambda u, v, e: drop(u * e).flip(1),
        lambda u, v, e: Doubled.apply(drop(u * e)),
    ):
        for wrap in lambda f: f, lambda f: functools.partial(checkpoint, f, use_reentrant=False):
            x, e = problem.by_node(problem.x).requires_grad_(), problem.by_edge(problem.e)
            torch.manual_seed(1)
            with tiles_of(size):
                y, messages = wrap(gs.dist_message)(fn, x, problem.graph, e, return_messages=True)
                (grad,) = torch.autograd.grad(y.sum(), x)
            # Each function is linear in x, so this holds only if both directions had one mask.
            sums = gs.comm.all_reduce(torch.stack([y.sum(), (grad * x).sum()]).detach())
            close(sums[0] * (2 if "Doubled" in fn.__code__.co_names else 1), sums[1])
            assert 0.15 < (messages == 0).double().mean() < 0.65
            assert not torch.equal(y, gs.dist_message(fn, x, problem.graph, e))
            results.append(problem.graph.unshard(torch.cat([y, grad], 1)).detach().cpu())
    return results


def test_dropout_goes_by_the_edge_and_not_by_the_tile_or_the_rank(pool):
    close(pool.run(dropouts, 2, 8)[0], pool.run(dropouts, 1, 1000)[0])


def autocast(mesh):
    problem, (parameters, traced, recorded, _) = Problem(mesh), functions(mesh.device)
    problem.x, problem.e = problem.x.float(), problem.e.float()
    for p in parameters:
        p.data = p.data.float()
    for fn in traced["mlp"], traced["filter"], traced["gated"], recorded["einsum"]:
        results = []
        for ours in True, False:
            x, e = problem.by_node(problem.x).requires_grad_(), problem.by_edge(problem.e)
            with torch.autocast(mesh.device.type, torch.bfloat16), tiles_of(8):
                if ours:
                    y = gs.dist_message(fn, x, problem.graph, e)
                else:
                    u, v = (
                        gs.dist_gather(x, end) for end in (problem.graph.src, problem.graph.dst)
                    )
                    y = gs.dist_scatter(fn(u, v, e), problem.graph.dst)
            grads = torch.autograd.grad(y.sum(), [x, *parameters], allow_unused=True)
            results.append([y, *(g for g in grads if g is not None)])
        for a, b in zip(*results, strict=True):
            close(a, b, rtol=0, atol=0.04 * float(b.detach().abs().max()))


def test_autocast(pool):
    pool.run(autocast, 2)


def compiled(mesh, backend, fullgraph):
    problem, (parameters, traced, recorded, _) = Problem(mesh), functions(mesh.device)
    for fn in traced["mlp"], recorded["sort"]:
        torch.compiler.reset()

        def wrap(call):
            def step(*args, **options):
                return call(*args, **options) * 1

            return torch.compile(step, backend=backend, fullgraph=fullgraph)

        with counting_sweeps() as tiled:
            problem.compare(fn, parameters, wrap=wrap)
        assert tiled.called != fullgraph
    x, e = problem.by_node(problem.x), problem.by_edge(problem.e)
    problem.compare(lambda u, v, e: u - u.mean(0), wrap=wrap)
    drop = nn.Dropout(0.5)
    _, kept = torch.compile(
        lambda: gs.dist_message(lambda u, v: drop(u), x, problem.graph, return_messages=True),
        backend=backend,
        fullgraph=fullgraph,
    )()
    assert 0.3 < (kept == 0).double().mean() < 0.7
    inner = torch.compile(traced["filter"], backend=backend)
    close(*(gs.dist_message(fn, x, problem.graph, e) for fn in (inner, traced["filter"])))


@pytest.mark.parametrize("fullgraph", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_torch_compile(pool, compiler, fullgraph):
    if pool.emulated and compiler == "inductor":
        pytest.skip("Inductor needs a real card")
    pool.run(compiled, 2, compiler, fullgraph)


def large(mesh):
    """With the tiles and kernels of a real call, and on several threads."""
    edges = torch.randint(500, (2, 30_000))
    graph = gs.DistGraph.from_global(edges, 500)
    x, e = (torch.randn(n, 45).to(mesh.device).requires_grad_() for n in (500, 30_000))
    lin, threads = nn.Linear(90, 45).to(mesh.device), torch.get_num_threads()

    def fn(u, v, e):
        return u * (lin(torch.cat([u, v], 1)) + e).tanh()

    def with_gradients(y):
        return y, *torch.autograd.grad(y.sin().sum(), [x, e])

    u, v = x[edges.to(mesh.device)]
    want = with_gradients(torch.zeros_like(x).index_add(0, edges[1].to(mesh.device), fn(u, v, e)))
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            first, second = (
                with_gradients(gs.dist_message(fn, x, graph, e[graph.edge_ids])) for _ in "12"
            )
            close(first, want, rtol=1e-3, atol=1e-3)
            exact(first, second)
    finally:
        torch.set_num_threads(threads)


def test_large_calls_are_right_and_their_bits_repeat(pool):
    pool.run(large, 1)


def mixing(mesh):
    problem = Problem(mesh)
    problem.e[40] += 1000
    norm = nn.BatchNorm1d(WIDTH, track_running_stats=False).double().to(mesh.device)
    table = nn.Embedding(3, WIDTH, scale_grad_by_freq=True).double().to(mesh.device)
    for fn in (
        lambda u, v, e: norm(u * e),
        lambda u, v, e: u - u.mean(0),
        lambda u, v, e: u.softmax(0),
        lambda u, v, e: u.flip(0),
        lambda u, v, e: u.cumsum(0),
        lambda u, v, e: u / len(u),
        lambda u, v, e: u / max(u.size(0), 32),
        lambda u, v, e: u if u.size(0) > 50 else v,
        lambda u, v, e: u * torch.tensor(len(u)),
        lambda u, v, e: u / u.max().item(),
        lambda u, v, e: u @ v.T @ e / 1e4,
        lambda u, v, e: u + (e > 100) * u.mean(0),
        lambda u, v, e: u * e / (e.abs().max() / 50).clamp(min=1),
        lambda u, v, e: u + 1e-6 * v.std(0),
        lambda u, v, e: u * table((e[:, 0] > 0).long() + 1 - 1),
        lambda u, v, e: u[:, :3].cross(v[:, :3], -1) + torch.zeros(u.size(0), 3).to(u),
        lambda u, v, e: torch.ones(len(u), 2).to(u).cumsum(0) * u[:, :2],
    ):
        with noting(fn.__code__.co_firstlineno):
            problem.compare(fn, [*norm.parameters(), table.weight])


def test_a_function_that_mixes_rows_is_exact(pool):
    pool.run(mixing, 3)


def bad_input(mesh):
    problem = Problem(mesh)
    x, e, graph = problem.by_node(problem.x), problem.by_edge(problem.e), problem.graph
    norm = nn.BatchNorm1d(WIDTH).double().to(mesh.device)
    marked = e + 1000 * (mesh.rank == 1)
    for fn in (lambda u, v, e: u[1:], lambda u, v, e: u.sum(), lambda u, v, e: u[e[:, 0] < 100]):
        with pytest.raises(ValueError, match="a row for each edge"):
            gs.dist_message(fn, x, graph, marked)
    with pytest.raises(RuntimeError, match="must match the size"):
        gs.dist_message(lambda u, v, e: u[:, :3] + v, x, graph, e)
    good = {"fn": lambda u, v, e: norm(u), "x": x, "graph": graph, "e": e}
    norm.eval()
    for name, bad, kind, text in (
        ("fn", lambda u, v, e: (u, v), TypeError, "must return a tensor"),
        ("fn", x, TypeError, "function or a module"),
        ("x", x[1:], ValueError, "source nodes"),
        ("x", (x, x[1:]), ValueError, "destination nodes"),
        ("x", (x, x, x), ValueError, "sources, destinations"),
        ("e", e[1:], ValueError, "graph.edge_ids"),
    ):
        with pytest.raises(kind, match=text):
            gs.dist_message(*(good | ({name: bad} if mesh.rank == 1 else {})).values())
    problem.compare(good["fn"], list(norm.parameters()))


def test_bad_input_raises_on_all_ranks(pool):
    pool.run(bad_input, 3)


def crossed(mesh):
    graph = gs.DistGraph.from_global(torch.randint(20, (2, 90)), 20)
    leaves = [graph.shard(torch.randn(20, 3)).requires_grad_() for _ in range(2)]
    results = [gs.dist_message(lambda u, _: u, x, graph) for x in leaves]
    nodes = [results[mesh.rank].grad_fn]  # as if each rank's autograd had come to another one first
    for node in nodes:
        nodes += [below for below, _ in node.next_functions if below is not None]
    table = next(node for node in nodes if node.name() == "_TableBackward")
    with pytest.raises(gs.CollectiveMismatch, match=r"backward.* of call"):
        table.apply(torch.ones(table.end.nodes, 3, device=mesh.device))


def test_the_backwards_of_two_messages_are_never_paired(pool):
    pool.run(crossed, 2)
