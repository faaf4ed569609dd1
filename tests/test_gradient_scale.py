"""A value that all ranks hold counts once: each recipe is exact, and each mistake warns."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch_geometric.nn as G
from pyg_reference import WIDTH, Sample, doubles
from reference import close
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

import gnnscatter as gs


@contextlib.contextmanager
def silent():
    with warnings.catch_warnings(action="error", category=gs.GradientScaleWarning):
        yield


def loud(fix):
    return pytest.warns(gs.GradientScaleWarning, match=fix)


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = G.EdgeConv(nn.Linear(2 * WIDTH, 5), "sum"), nn.Linear(5, 1)

    def forward(self, pos, edge_index, batch):
        return self.head(G.global_add_pool(self.conv(pos, edge_index).sin(), batch, 3).tanh())


def forces(mesh):
    with doubles():
        s, plain = Sample.make(mesh), Energy()
        pos, batch = s.nodes(), s.batch()
    model = gs.DataParallel(gs.parallelize(copy.deepcopy(plain).to(mesh.device)))
    whole, rows = pos.whole.requires_grad_(), pos.part(pos.whole.detach()).requires_grad_()
    energy = plain(whole, s.edge_index, batch.whole)
    (want,) = torch.autograd.grad(energy.sum(), whole, create_graph=True)
    (want.square().mean() + energy.square().mean()).backward()
    with silent():
        energy = model(rows, s.graph, batch.part(batch.whole))
        (got,) = torch.autograd.grad(gs.count_once(energy.sum()), rows, create_graph=True)
        (gs.mean_loss(got.square()) + gs.mean_loss(energy.square())).backward()
    close(got, pos.part(want))
    close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])

    def pooled():
        return model.module(rows, s.graph, batch.part(batch.whole))

    for wrong in (
        lambda: pooled().sum(),
        lambda: gs.mean_loss(rows.square()) + 2 * pooled().square().mean(),
        lambda: gs.comm.all_reduce(rows.square().sum()),
        lambda: s.graph.unshard(rows).sin().mean(),
    ):
        with loud("gs.count_once"):
            torch.autograd.grad(wrong(), rows)
    with loud("gs.count_once"):
        torch.autograd.grad(energy := pooled(), rows, torch.ones_like(energy))
    with silent():
        rows.square().sum().backward()
        (rows - gs.comm.all_reduce(rows.sum(0))).square().sum().backward()
        (rows.sum() / gs.comm.all_reduce(rows.square().sum())).backward()


def test_forces_of_a_pooled_energy(pool):
    pool.run(forces, 3)


def regression(mesh):
    with doubles():
        plain, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(11, 3)
    return plain, copy.deepcopy(plain).to(mesh.device), x, x[mesh.rank :: mesh.size].to(mesh.device)


def penalties(mesh):
    plain, ours, x, rows = regression(mesh)
    model, weight = gs.DataParallel(ours), ours[0].weight
    (plain(x).square().mean() + 0.1 * plain[0].weight.square().sum()).backward()
    for once in gs.mean_loss, lambda value: gs.count_once(value, "world"):
        model.zero_grad()
        with silent():
            (gs.mean_loss(model(rows).square()) + 0.1 * once(weight.square().sum())).backward()
        close([p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()])
    with silent():
        model(rows).sum().backward()
        (gs.mean_loss(model(rows)) + model(rows).sum()).backward()
        torch.optim.SGD(model.parameters(), 0.0).step()
    for wrong in (
        lambda loss: loss + weight.square().sum() / 2,
        lambda loss: torch.stack([loss, sum(p.abs().sum() for p in ours.parameters())]).sum(),
        lambda loss: loss * weight[0, 0].exp(),
    ):
        with loud(r"gs.mean_loss\(penalty\)"):
            wrong(gs.mean_loss(model(rows).square())).backward()
    with loud("goes through one of them again"):
        gs.mean_loss(gs.mean_loss(model(rows).square()) + weight.square().sum()).backward()
    gs.mean_loss(model.module(rows)).backward()
    with loud("DataParallel has not summed"):
        torch.optim.SGD(model.parameters(), 0.0).step()


@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"graph_parallel": 2})])
def test_a_penalty_on_the_parameters(pool, size, options):
    pool.run(penalties, size, **options)


def compiled(mesh):
    plain, ours, x, rows = regression(mesh)
    weight, mean = ours[0].weight, gs.mean_loss
    (plain(x).square().mean() + plain[0].weight.square().sum()).backward()

    def whole(function):
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def right(y):
        penalty = weight.square().sum()
        return mean(y.square()) + mean(penalty), penalty, gs.comm.all_reduce(y.sum())

    with silent():
        whole(right)(ours(rows))[0].backward()
    close(gs.comm.all_reduce(weight.grad), plain[0].weight.grad)
    for wrong, fix in (
        (lambda y: mean(y.square()) + weight.square().sum(), r"gs.mean_loss\(penalty\)"),
        (lambda y: mean(y.square()) + gs.comm.all_reduce(y.sum()), "gs.count_once"),
        (lambda y: mean(mean(y.square()) + weight.sum()), "goes through one of them again"),
    ):
        with loud(fix):
            whole(wrong)(ours(rows)).backward()
    loss = whole(lambda y: mean(y.square()))
    with silent():
        (loss(ours(rows)) + mean(weight.square().sum())).backward()
    with loud(r"gs.mean_loss\(penalty\)"):
        (loss(ours(rows)) + weight.square().sum()).backward()
    stock = nn.parallel.DistributedDataParallel(copy.deepcopy(ours))
    with loud("use gs.DataParallel"):
        loss(stock(rows)).backward()


def transformed(mesh):
    _, ours, _, rows = regression(mesh)
    grad, weight = torch.func.grad, ours[0].weight

    def energy(rows):
        return gs.comm.all_reduce(rows.square().sum())

    with silent():
        close(grad(lambda rows: gs.count_once(energy(rows)))(rows), 2 * rows)
        grad(lambda w: gs.mean_loss(rows @ w.T) + gs.mean_loss(w.square().sum()))(weight)
    with loud("gs.count_once"):
        grad(energy)(rows)
    with loud("gs.count_once"):
        grad(lambda batch: torch.vmap(energy)(batch).sum())(rows.expand(2, -1, -1))
    with loud(r"gs.mean_loss\(penalty\)"):
        grad(lambda w: gs.mean_loss(rows @ w.T) + w.square().sum())(weight)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def wholes(rows):
    """Each way to a value that all ranks hold."""
    return (
        lambda: gs.comm.all_reduce(rows.sum(0)),
        lambda: gs.comm.all_reduce(rows.sum(0), reduce="max"),
        lambda: gs.comm.all_gather(rows)[0],
        lambda: gs.comm.broadcast(rows.sum(0)),
        lambda: gs.DistTensor(rows).full()[0],
    )


def mixed(mesh):
    """Autograd's graph does not say whether `scale` and `rows` are equal on all ranks."""
    rows = regression(mesh)[3].requires_grad_()
    scale, loss = torch.ones(3, requires_grad=True), lambda: gs.mean_loss(rows.square())
    for whole in wholes(rows):
        for wrong in (
            lambda y: (y * scale).sum(),
            lambda y: Double.apply(y).square().sum(),
            lambda y: torch.cat([y[None], rows]).square().sum(),
        ):
            with loud("gs.count_once"):
                wrong(whole()).backward()
            with loud("gs.count_once"):
                (loss() + wrong(whole())).backward()
        with silent():
            (rows * whole()).sum().backward()
            torch.cat([whole().expand(len(rows), 3), rows], 1).square().sum().backward()
            gs.count_once((whole() * scale).sum()).backward()
            (Double.apply(gs.mean_loss(whole())) + loss()).backward()
    with silent():
        (loss() + gs.count_once(gs.comm.all_reduce(rows.sum()))).backward()


def out_of_compiled_code(mesh):
    _, ours, _, rows = regression(mesh)
    weight, mean, pooled = ours[0].weight, gs.mean_loss, gs.comm.all_reduce
    torch.compiler.reset()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def many(y):
        total = pooled(y.sum(0))
        inner = checkpoint(lambda y: mean(pooled(y.sum(0))), y, use_reentrant=False)
        results = total, total.sum() + y.sum(), weight.square().sum(), y - total
        return *results, mean(y), gs.count_once(total.sum()), inner

    for place, fix in (0, "gs.count_once"), (1, "gs.count_once"), (2, r"gs.mean_loss\(penalty\)"):
        with loud(fix):
            results = many(ours(rows))
            (results[4] + results[place].sum()).backward()
    for place in 0, 1:
        with loud("gs.count_once"):
            many(ours(rows))[place].sum().backward()
    with loud("goes through one of them again"):
        mean(many(ours(rows))[4]).backward()
    with silent():
        for place in range(3, 7):
            many(ours(rows))[place].square().sum().backward()
        results = many(ours(rows))
        (mean(results[0]) + mean(results[2]) + sum(results[4:])).backward()

    @torch.compile(backend="aot_eager")
    def in_pieces(y, right):
        first = mean(y.square()) if right else pooled(y.sum())
        torch._dynamo.graph_break()
        return first + mean(y)

    with silent():
        in_pieces(ours(rows), True).backward()
    torch.compiler.reset()
    with loud("gs.count_once"):
        in_pieces(ours(rows), False).backward()


def on_plain_tensors(mesh):
    """The usual way to call a model under `torch.func`."""
    plain, ours, x, rows = regression(mesh)
    weights = {name: p.detach() for name, p in ours.named_parameters()}

    def loss(weights, once):
        y = torch.func.functional_call(ours, weights, rows)
        return gs.mean_loss(y.square()) + once(weights["0.weight"].square().sum())

    with loud(r"gs.mean_loss\(penalty\)"):
        torch.func.grad(loss)(weights, lambda penalty: penalty)
    with silent():
        share = torch.func.grad(loss)(weights, gs.mean_loss)["0.weight"]
    (plain(x).square().mean() + plain[0].weight.square().sum()).backward()
    close(gs.comm.all_reduce(share), plain[0].weight.grad)


def derivatives_of_count_once(mesh):
    """Forward mode, and two more derivatives of a function that is not linear in its result."""
    _, _, x, rows = regression(mesh)

    def results(x, total, once, mean):
        def loss(x):
            return once(total(x.square().sum(0))).sin().sum() * mean(x.exp())

        found = [torch.func.jvp(loss, (x,), (x.cos(),))[1]]
        x = x.clone().requires_grad_()
        y = loss(x)
        for _ in range(3):
            found += torch.autograd.grad(y, x, create_graph=True)
            y = mean(found[-1].square())
        return found

    slope, *gradients = results(x, lambda t: t, lambda t: t, torch.mean)
    with silent():
        ours = results(rows, gs.comm.all_reduce, gs.count_once, gs.mean_loss)
    close(ours, [slope, *(each[mesh.rank :: mesh.size] for each in gradients)])

    def loss(x):
        slope = torch.func.grad(lambda x: gs.count_once(gs.comm.all_reduce(x.exp().sum())).sin())
        return gs.mean_loss(slope(x).square())

    torch.compiler.reset()
    steps = loss, torch.compile(loss, backend="aot_eager", fullgraph=True)
    close(*(torch.autograd.grad(step(rows.requires_grad_()), rows) for step in steps))


def test_all_derivatives_of_count_once_are_those_of_one_process(pool):
    pool.run(derivatives_of_count_once, 3, device="cpu")


@pytest.mark.parametrize("check", [mixed, on_plain_tensors])
def test_values_whose_kind_the_graph_does_not_show(pool, check):
    pool.run(check, 3, device="cpu")


@pytest.mark.parametrize("check", [compiled, out_of_compiled_code, transformed])
def test_in_compiled_code_and_under_transforms(pool, check):
    pool.run(check, 3, device="cpu")


def averaging(mesh):
    plain, ours, x, rows = regression(mesh)
    plain(x).square().mean().backward()
    stock = nn.parallel.DistributedDataParallel(copy.deepcopy(ours))
    with loud("use gs.DataParallel"):
        gs.mean_loss(stock(rows)).backward()
    model = fully_shard(ours, mesh=mesh.device_mesh["graph"])
    with loud("set_gradient_divide_factor"):
        gs.mean_loss(model(rows)).backward()
    model.zero_grad()
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
    with silent():
        gs.mean_loss(model(rows).square()).backward()
    close([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_fsdp_and_stock_ddp(pool):
    pool.run(averaging, 3, device="cpu")


def zero(mesh, folder, first):
    plain, ours, x, rows = regression(mesh)
    model, theirs = gs.DataParallel(ours), torch.optim.Adam(plain.parameters(), 0.1)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, lr=0.1 if first else 7
    )
    state = {"model": model, "optimizer": optimizer}
    if not first:
        gs.load(folder, state)
    for step in range(2 if first else 4):
        theirs.zero_grad(), optimizer.zero_grad()
        plain(x).square().mean().backward()
        theirs.step()
        if first or step > 1:
            with silent():
                gs.mean_loss(model(rows).square()).backward()
                close([p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()])
                optimizer.step()
    close(ours.state_dict(), plain.state_dict())
    gs.save(folder, state)
    adam = gs.load(folder, {"optimizer": torch.optim.Adam(ours.parameters())})["optimizer"]
    close(adam.state_dict()["state"], theirs.state_dict()["state"])


def test_zero_redundancy_optimizer_trains_and_resumes_at_another_rank_count(pool, tmp_path):
    pool.run(zero, 3, tmp_path, True, device="cpu")
    pool.run(zero, 2, tmp_path, False, device="cpu")
