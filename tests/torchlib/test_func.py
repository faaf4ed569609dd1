"""torch.func, forward mode and opcheck see the operations as they see torch's own."""

import pytest
import torch
from operations import cases
from reference import close
from torch import func
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import gnnscatter as gs


def losses(case):
    """Functions of the whole input. The ranks' derivatives of ours add up to those of theirs."""

    def ours(whole):
        return gs.mean_loss(case.ours(case.input_part(whole)).sin()) ** 2

    return ours, lambda whole: case.theirs(whole).sin().mean() ** 2


def summed(mesh, t):
    return gs.comm.all_reduce(t.to(mesh.device))


def grad(mesh, case):
    ours, theirs = losses(case)
    close(summed(mesh, func.grad(ours)(case.whole)), func.grad(theirs)(case.whole))


def jvp(mesh, case):
    """`register_autograd` would silently give zeros here."""
    tangent = torch.randn_like(case.whole)
    expected = case.output_part(func.jvp(case.theirs, (case.whole,), (tangent,))[1])
    x, mine = case.input_part(case.whole), case.input_part(tangent)
    close(func.jvp(case.ours, (x,), (mine,))[1], expected)
    with forward_ad.dual_level():
        y = case.ours(forward_ad.make_dual(x, mine))
        close(forward_ad.unpack_dual(y).tangent, expected)


def vmap(mesh, case):
    samples = [torch.randn_like(case.whole) for _ in range(3)]
    batch = torch.stack([case.input_part(whole) for whole in samples], -1)
    expected = torch.stack([case.output_part(case.theirs(whole)) for whole in samples])
    close(func.vmap(case.ours, -1)(batch), expected)

    calls = []
    for function, x in (func.vmap(case.ours, -1), batch), (case.ours, batch[..., 0]):
        before = mesh._job.graph.calls
        function(x)
        calls.append(mesh._job.graph.calls - before)
    return calls


def per_sample_gradients(mesh, case):
    ours, theirs = losses(case)
    batch = torch.randn(2, *case.whole.shape, dtype=torch.float64)
    close(summed(mesh, func.vmap(func.grad(ours))(batch)), func.vmap(func.grad(theirs))(batch))


def functionalize(mesh, case):
    def changing(x):
        return case.ours(x.clone().mul_(2)).add_(1)

    y = func.functionalize(changing)(case.input_part(case.whole))
    close(y, case.output_part(case.theirs(case.whole * 2) + 1))


def hessians(mesh, case):
    ours, theirs = losses(case)
    expected = func.hessian(theirs)(case.whole)
    close(summed(mesh, func.hessian(ours)(case.whole)), expected)
    vectorized = torch.autograd.functional.hessian(ours, case.whole, vectorize=True)
    close(summed(mesh, vectorized), expected)


def each_case(mesh, check):
    results = {}
    for name, case in cases(mesh).items():
        try:
            results[name] = check(mesh, case)
        except Exception as error:
            error.add_note(f"in the case {name!r}")
            raise
    return results


@pytest.mark.parametrize(
    "check",
    [
        grad,
        jvp,
        per_sample_gradients,
        functionalize,
        pytest.param(hessians, marks=pytest.mark.slow),
    ],
)
def test_a_transform_gives_plain_torchs_values(pool, check):
    pool.run(each_case, 3, check)


def messages_in_batches(mesh):
    graph, counts = gs.DistGraph.from_global(torch.randint(9, (2, 30)), 9), []
    for samples in 1, 1, 3:
        x = graph.shard(torch.randn(9, samples, 2))
        before = mesh._job.graph.calls
        func.vmap(lambda x: gs.dist_message(lambda u, v: u * v.cos(), x, graph), 1)(x)
        counts.append(mesh._job.graph.calls - before)
    return counts[1:]  # the first call also makes room on the heap


def test_a_batch_under_vmap_costs_the_calls_of_one_sample(run):
    calls = run(each_case, 3, vmap)[0]
    assert calls["gather"] == calls["scatter sum"] == calls["aggregate sum"] == [1, 1]
    # On shm, a plain gather by a tensor needs no plan.
    del calls["gather by a tensor"]
    # Under a transform, messages are computed in another way, for one sample too.
    assert len(set(run(messages_in_batches, 3)[0])) == 1
    del calls["message"]
    assert {name: pair for name, pair in calls.items() if pair[0] != pair[1]} == {}


def indexes_in_a_batch(mesh):
    whole, indexes = torch.randn(6, 2), torch.randint(6, (mesh.graph_size, 4, 5))
    x = whole.chunk(mesh.graph_size)[mesh.graph_rank].to(mesh.device)
    mine = indexes[mesh.graph_rank]
    close(func.vmap(gs.dist_gather, (None, 0))(x, mine), whole[mine])


def test_vmap_over_indexes(run):
    run(indexes_in_a_batch, 3)


def unequal_batches(mesh):
    case = cases(mesh)["gather"]
    x = case.input_part(case.whole)
    with pytest.raises(gs.CollectiveMismatch, match="row_shape"):
        func.vmap(case.ours)(x.expand(1 + mesh.rank, -1, -1))


def test_unequal_batches_raise_on_all_ranks(pool):
    pool.run(unequal_batches, 2)


def layers(mesh):
    from test_torch_features import problem

    model, x, graph = problem(mesh)
    model, x = model.double().eval(), x.double()
    weights = dict(model.named_parameters())

    def loss(weights, x):
        y, balance = func.functional_call(model, weights, (x, graph))
        return gs.mean_loss(y.square()) + balance

    gradients = func.grad(loss)(weights, x)
    close(list(gradients.values()), torch.autograd.grad(loss(weights, x), list(weights.values())))
    tangent = torch.randn_like(x)
    slope = func.jvp(lambda x: loss(weights, x), (x,), (tangent,))[1]
    close(slope, summed(mesh, (func.grad(loss, 1)(weights, x) * tangent).sum()))


def test_a_model_under_grad_and_jvp(pool):
    pool.run(layers, 3)


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gnnscatter":
            self.calls.setdefault(operator, args)
        return operator(*args, **kwargs or {})


# Their results are new numbers in each call, so two runs cannot be compared.
NEW_HANDLES = "gnnscatter::plan", "gnnscatter::with_self_loops"


def opchecked(mesh, checks):
    from test_torch_features import problem

    table, (model, x, graph) = cases(mesh), problem(mesh)
    with Recorder() as recorder:
        for case in table.values():
            losses(case)[0](case.whole.clone().requires_grad_()).backward()
        model(x.requires_grad_(), graph)[0].sum().backward()
        whole = (attention := table["attention"]).whole.clone().requires_grad_()
        torch.autograd.grad(losses(attention)[0](whole), whole, create_graph=True)
    for operator, args in recorder.calls.items():
        args = tree_map_only(torch.Tensor, lambda t: t.detach(), args)
        differentiable = operator.name() != "gnnscatter::attend_backward"
        if differentiable and args[0] is not None and args[0].is_floating_point():
            args[0].requires_grad_()
        if operator.name() in NEW_HANDLES and "test_aot_dispatch_dynamic" in checks:
            continue
        try:
            with gs._backward.backward_from_whole_loss():  # opcheck gives all ranks equal gradients
                torch.library.opcheck(operator, args, test_utils=checks)
        except Exception as error:
            error.add_note(f"in {operator}")
            raise
    return {operator.__name__.removesuffix(".default") for operator in recorder.calls}


@pytest.mark.parametrize(
    "checks",
    [
        ("test_schema", "test_autograd_registration", "test_faketensor"),
        pytest.param(("test_aot_dispatch_dynamic",), marks=pytest.mark.slow),
    ],
    ids=["eager", "traced"],
)
def test_opcheck(pool, checks):
    names = pool.run(opchecked, 2, checks)[0]
    assert names >= {
        *("gather", "scatter", "softmax", "aggregate", "mean_loss", "edge_sum", "dropout"),
        *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"),
        *("attend", "attend_backward", "edge_rows"),
    }
