"""torch.compile sees whole models, and keeps the ranks' exchanges paired."""

import functools

import pytest
import torch
from operations import cases
from reference import close, exact
from test_torch_features import NODES, WIDTH, Around, Custom, plainly, problem, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import gnnscatter as gs

slow = pytest.mark.slow
COMPILERS = ["aot_eager", pytest.param("inductor", marks=slow)]


class Compiler:
    """`compiler(function)` compiles it as one graph. `graphs` counts the compilations."""

    def __init__(self, backend):
        torch.compiler.reset()
        self.backend, self.graphs = backend, 0

    def __call__(self, function, fullgraph=True, **options):
        return torch.compile(function, backend=self.compile, fullgraph=fullgraph, **options)

    def compile(self, module, examples):
        self.graphs += 1
        return torch._dynamo.lookup_backend(self.backend)(module, examples)


def operations(mesh, backend, names):
    table = cases(mesh)
    for name in list(table)[names] if isinstance(names, slice) else names:
        case, results = table[name], []
        factors = torch.randn_like(case.theirs(case.whole))
        own_factors = case.output_part(factors)

        def ours(x, case=case, factors=own_factors):
            return gs.mean_loss(case.ours(x).sin() * factors)

        x, whole = (t.clone().requires_grad_() for t in (case.input_part(case.whole), case.whole))
        try:
            results = Compiler(backend)(ours)(x), (case.theirs(whole).sin() * factors).mean()
            close(*results)
            for loss in results:
                loss.backward()
            close(x.grad, case.input_part(whole.grad))
        except Exception as error:
            error.add_note(f"in the case {name!r}")
            raise


@pytest.mark.parametrize(
    ("backend", "names"),
    [
        ("aot_eager", ["scatter by a tensor", "all_gather", "all_to_all"]),
        pytest.param("aot_eager", slice(None), marks=slow),
        # In batches, since the pool takes a call that outlasts its deadline for a hang.
        *(pytest.param("inductor", slice(at, None, 4), marks=slow) for at in range(4)),
    ],
)
def test_each_operation_compiles_whole(pool, backend, names):
    pool.run(operations, 3, backend, names)


def one_cache_for_all_ranks(mesh):
    """The ranks' forwards are alike. Rank 1 must not load the backward that rank 0 has cached."""

    def step(x):
        return gs.comm.broadcast(x * 2, 1).sin()

    def compile_in_turn(module, examples):
        for turn in range(mesh.size):
            if turn == mesh.rank:
                compiled = torch._dynamo.lookup_backend("inductor")(module, examples)
            torch.distributed.barrier()
        return compiled

    torch.compiler.reset()
    x = torch.ones(3, device=mesh.device, requires_grad=True)
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        steps = step, torch.compile(step, backend=compile_in_turn, fullgraph=True)
        close(*(torch.autograd.grad(gs.mean_loss(each(x)), x) for each in steps))


@slow
def test_a_rank_does_not_get_anothers_backward_from_the_cache(pool):
    pool.run(one_cache_for_all_ranks, 2)


def whole_model(mesh, backend, checkpointed):
    model, x, graph = problem(mesh)
    model, x = model.double(), x.double()
    if checkpointed:
        model = Around(model, lambda m: functools.partial(checkpoint, m, use_reentrant=False))
    expected = train(model, x, graph, plainly)
    compiler = Compiler(backend)
    results = train(model, x, graph, plainly, compiler)
    close(results, expected)
    assert compiler.graphs == 1
    exact(train(model, x, graph, plainly, compiler), results)


@pytest.mark.parametrize("checkpointed", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("backend", COMPILERS)
def test_a_model_of_all_layers_compiles_whole_and_its_bits_repeat(pool, backend, checkpointed):
    pool.run(whole_model, 2, backend, checkpointed)


def around_data_parallel(mesh):
    """DDP's own code breaks the graph."""
    model, x, graph = problem(mesh)
    compiler = Compiler("aot_eager")

    def call(model, x, graph):
        return compiler(model, fullgraph=False)(x, graph)

    close(train(model, x, graph, call), train(model, x, graph, plainly))
    assert compiler.graphs


@slow
def test_a_wrapped_model_compiles_in_pieces(pool):
    pool.run(around_data_parallel, 2)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = gs.nn.GCNConv(WIDTH, WIDTH), Custom()

    def forward(self, x, graph):
        return self.second(self.first(x, graph), graph)


def five_graphs(mesh):
    model, compiler = Small().to(mesh.device), Compiler("aot_eager")
    compiled = compiler(model)
    for nodes in range(NODES, NODES + 50, 10):
        graph = gs.DistGraph.from_global(torch.randint(nodes, (2, 4 * nodes)), nodes)
        x = graph.shard(torch.randn(nodes, WIDTH)).requires_grad_()
        results = [
            (y := call(x, graph), *torch.autograd.grad(gs.mean_loss(y), x))
            for call in (model, compiled)
        ]
        close(*results)
    return compiler.graphs


@pytest.mark.slow
def test_five_graphs_compile_at_most_twice(pool):
    assert set(pool.run(five_graphs, 2)) <= {1, 2}


def opposite_sizes(mesh):
    """Left alone, Inductor runs the call that frees the most memory first."""
    sizes = [2000, 10] if mesh.rank else [10, 2000]
    wholes = torch.randn(2, 2010, 8).unbind()
    indexes = [torch.randint(2010, (2, 2010)).split(sizes[::step], 1)[0] for step in (1, -1)]
    partitions = [gs.Partition([10, 2000]), gs.Partition([2000, 10])]
    plans = [gs.Plan(i[mesh.rank], p) for i, p in zip(indexes, partitions, strict=True)]
    xs = [
        whole.split(p.sizes)[mesh.rank].to(mesh.device).requires_grad_()
        for whole, p in zip(wholes, partitions, strict=True)
    ]

    def two(a, b, plans):
        first, second = gs.dist_gather(a * 2, plans[0]), gs.dist_gather(b * 3, plans[1])
        return first.square().sum(0) + second.square().sum(0)

    results = [
        (y := call(*xs, plans), *torch.autograd.grad(y.sum(), xs))
        for call in (two, Compiler("inductor")(two))
    ]
    close(*results, rtol=1e-4, atol=1e-4)


@slow
def test_ranks_of_opposite_sizes_exchange_in_one_order(pool):
    pool.run(opposite_sizes, 2)


def unused_and_equal_calls(mesh, backend):
    case = cases(mesh)["gather"]

    def three(x):
        first, second, third = case.ours(x), case.ours(x), case.ours(x * 2)
        return (first + second + third) if mesh.rank else first

    y = Compiler(backend)(three)(case.input_part(case.whole))
    close(y, case.output_part(case.theirs(case.whole)) * (4 if mesh.rank else 1))


@pytest.mark.parametrize("backend", COMPILERS)
def test_an_exchange_that_only_a_peer_needs_is_kept(pool, backend):
    pool.run(unused_and_equal_calls, 2, backend)


def two_forwards(mesh):
    case = cases(mesh)["scatter max"]
    compiled, results = Compiler("aot_eager")(case.ours), []
    for call in case.ours, compiled:
        xs = [(case.input_part(case.whole) * sign).requires_grad_() for sign in (1, -1)]
        ys = [call(x) for x in xs]
        results.append(
            [torch.autograd.grad(y.square().sum(), x) for x, y in zip(xs, ys, strict=True)]
        )
    close(*results)

    ys = [compiled(x) for x in xs]
    with pytest.raises(gs.CollectiveMismatch):
        ys[mesh.rank].sum().backward()


def test_backwards_are_paired_with_their_forwards(pool):
    pool.run(two_forwards, 2)


def forces(mesh):
    """A derivative within the compiled function, and then one of that."""
    case = cases(mesh)["softmax"]

    def loss(x):
        slope = torch.func.grad(lambda x: gs.mean_loss(case.ours(x).square()))(x)
        return gs.mean_loss(slope.sin() * case.ours(x))

    x = case.input_part(case.whole).requires_grad_()
    close(*[(y := f(x), *torch.autograd.grad(y, x)) for f in (loss, Compiler("aot_eager")(loss))])


@slow
def test_func_grad_within_compiled_code(pool):
    pool.run(forces, 2)


def bad_input(mesh):
    graph = gs.DistGraph.from_global(torch.randint(NODES, (2, 50)), NODES)
    layer, x = gs.nn.GCNConv(WIDTH, 2).to(mesh.device), graph.shard(torch.randn(NODES, WIDTH))

    def step(x, index):
        gs.comm.all_reduce(x.sum(), "world")
        return gs.dist_gather(layer(x, graph), index)

    index, bad = torch.tensor([0, 1]), mesh.rank == 1
    compiled = Compiler("aot_eager")(step)
    for _ in range(2):  # the first compilation, and a later one with symbolic sizes
        with pytest.raises(ValueError, match=r"GCNConv's 4 input channels.*on rank 1"):
            compiled(x[:, : WIDTH - bad], index)
        with pytest.raises(ValueError, match=r"source nodes.*on rank 1"):
            compiled(x[bad:], index)
        with pytest.raises(IndexError, match=r"99.*on rank 1"):
            compiled(x, index + 98 * bad * index)
        close(compiled(x, index), step(x, index))


def test_one_ranks_bad_input_raises_on_all_and_the_job_goes_on(pool):
    pool.run(bad_input, 2)
