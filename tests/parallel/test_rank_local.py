"""Programs on each rank's plain rows get one process's gradients, or an error with the fix."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as G
from pyg_reference import WIDTH, Sample, doubles, each_case
from reference import close
from scripts import gradients
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import gnnscatter as gs


def refused(fix):
    return pytest.raises(ValueError, match=fix)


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
    whole, rows = pos.whole.requires_grad_(), pos.part(pos.whole.detach()).requires_grad_()
    energy = plain(whole, s.edge_index, batch.whole)
    (want,) = torch.autograd.grad(energy.sum(), whole, create_graph=True)
    (want.square().mean() + energy.square().mean()).backward()

    def new():
        return gs.parallelize(copy.deepcopy(plain).to(mesh.device))

    wrapped = gs.DataParallel(new())
    for model in wrapped, wrapped.module, new():
        for once, mean in (gs.count_once, gs.mean_loss), (lambda y: y, torch.mean):
            model.zero_grad()
            energy = model(rows, s.graph, batch.part(batch.whole))
            (got,) = torch.autograd.grad(once(energy.sum()), rows, create_graph=True)
            (gs.mean_loss(got.square()) + mean(energy.square())).backward()
            close((got, gradients(model)), (pos.part(want), gradients(plain)))
    energy = wrapped(rows, s.graph, batch.part(batch.whole))
    close(torch.autograd.grad(energy, rows, torch.ones_like(energy))[0], pos.part(want))
    close(torch.autograd.grad(s.graph.unshard(rows).sin().sum(), rows)[0], rows.cos())
    with refused("gs.count_once"):
        torch.autograd.grad(gs.comm.all_reduce(rows.square().sum()), rows)
    # These are each rank's own losses, of no parameter.
    rows.square().sum().backward()
    (rows - gs.comm.all_reduce(rows.sum(0))).square().sum().backward()


def test_forces_of_a_pooled_energy(pool):
    pool.run(forces, 3)


class Sized(nn.Module):
    def forward(self, x, graph):
        return gs.dist_scatter(gs.dist_gather(x, graph.src), graph.dst, graph.partition)


def graph_in_a_model(mesh):
    s = Sample.make(mesh)
    x = s.graph.shard(torch.randn(13, 2))
    close(gs.parallelize(Sized())(x, s.graph), Sized()(x, s.graph))


def test_a_model_that_is_given_a_graph_sees_its_partition(pool):
    pool.run(graph_in_a_model, 3)


def regression(mesh):
    with doubles():
        plain, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(11, 3)
    return plain, copy.deepcopy(plain).to(mesh.device), x, x[mesh.rank :: mesh.size].to(mesh.device)


def penalties(mesh):
    plain, ours, x, rows = regression(mesh)
    model, mean = gs.DataParallel(ours), gs.mean_loss
    for step in (
        lambda loss, w, mean: loss + 0.1 * w.square().sum(),
        lambda loss, w, mean: loss + mean(w.square().sum()),
        lambda loss, w, mean: mean(loss + w.square().sum()),
        lambda loss, w, mean: torch.stack([loss, w.abs().sum()]).sum(),
        lambda loss, w, mean: (loss * w[0, 0].exp()).sqrt(),
        lambda loss, w, mean: loss.add_(w.norm()),
        lambda loss, w, mean: mean(loss * w),
    ):
        for call in model, model.module:
            plain.zero_grad(), model.zero_grad()
            step(plain(x).square().mean(), plain[0].weight, torch.mean).backward()
            step(mean(call(rows).square()), ours[0].weight, mean).backward()
            close(gradients(ours), gradients(plain))
    plain.zero_grad(), model.zero_grad()
    (plain(x).mean() + plain[0].weight.norm()).backward()
    (mean(model(rows)) + gs.count_once(ours[0].weight.norm(), "world")).backward()
    close(gradients(ours), gradients(plain))
    model.zero_grad()
    torch.autograd.backward([mean(model(rows)), ours[0].weight.norm()])
    close(gradients(ours), gradients(plain))
    unwrapped = nn.Parameter(rows.new_zeros(()))
    ((loss := mean(model(rows))) * unwrapped.exp()).backward()
    close(unwrapped.grad.item(), loss.item())


@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"graph_parallel": 2})])
def test_a_penalty_on_the_parameters(pool, size, options):
    pool.run(penalties, size, **options)


def local_losses(mesh):
    _, ours, _, rows = regression(mesh)
    model, labels = gs.DataParallel(ours), torch.zeros(len(rows), dtype=torch.int64).to(mesh.device)
    for loss, fix in (
        (lambda y: F.cross_entropy(y, labels), "must start from a whole loss"),
        (lambda y: gs.mean_loss(F.cross_entropy(y, labels)), 'reduction="none"'),
        (lambda y: gs.mean_loss(y) + y.sum(), "what is added to a whole loss"),
        (lambda y: (gs.mean_loss(y) * y).sum(), "has a rank's own rows in it"),
        (lambda y: gs.comm.all_reduce(y.sum()), "gs.count_once"),
    ):
        with refused(fix):
            loss(model(rows)).backward()
        assert gradients(ours) == [None] * 4


def accumulating(mesh):
    plain, ours, x, rows = regression(mesh)
    model = gs.DataParallel(ours)
    (3 * plain(x).square().mean()).backward()
    gs.mean_loss(model(rows).square()).backward()
    with model.no_sync():
        gs.mean_loss(model(rows).square()).backward()
    with pytest.raises(RuntimeError, match="outside no_sync"):
        torch.optim.SGD(model.parameters(), 1).step()
    gs.mean_loss(model(rows).square()).backward()
    close(gradients(ours), gradients(plain))


def unused_and_twice(mesh):
    """Rank 0 leaves a layer out, and nobody uses another."""
    plain, ours, x, rows = regression(mesh)
    ours.spare = nn.Linear(1, 1).to(mesh.device)
    model = gs.DataParallel(ours)
    hidden, others = plain[:2](x), torch.arange(len(x)) % mesh.size > 0
    (2 * torch.cat([hidden[~others, :2], plain[2](hidden[others])]).mean()).backward()
    hidden = model.module[1](model.module[0](rows))
    loss = gs.mean_loss(ours[2](hidden) if mesh.rank else hidden[:, :2])
    loss.backward(retain_graph=True)
    loss.backward()
    close(gradients(ours[0], ours[2]), gradients(plain))
    assert gradients(model.spare) == [None, None]


def state_of_each_rank(mesh):
    s = Sample.make(mesh, 12, owners="even")
    rows = torch.full((4, 2), float(mesh.rank), device=mesh.device)
    for make, fix in (nn.Buffer, "own rows"), (nn.Parameter, "gs.nn.ShardedParameter"):
        module = nn.Module()
        module.rows = make(rows)
        with refused(fix):
            gs.DataParallel(module)
    module.rows = gs.nn.ShardedParameter(rows, s.graph.node_ids, 12)
    first = [module.state_dict()]
    torch.distributed.broadcast_object_list(first)
    if mesh.rank:
        with pytest.raises((ValueError, RuntimeError), match=r"gs\.save"):
            module.load_state_dict(first[0])
    assert (module.rows == mesh.rank).all()


@pytest.mark.parametrize(
    "check", [local_losses, accumulating, unused_and_twice, state_of_each_rank]
)
def test_under_data_parallel(pool, check):
    pool.run(check, 3)


def compiled(mesh):
    plain, ours, x, rows = regression(mesh)
    model, weight, mean = gs.DataParallel(ours), ours[0].weight, gs.mean_loss
    (plain(x).square().mean() + plain[0].weight.square().sum()).backward()

    def whole(function):
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def in_place(y):
        loss, total = mean(y.square()), weight.square().sum() / 2
        loss += total
        total = total.clone()
        total.add_(loss)
        return total

    for loss in (
        lambda y: whole(lambda y: mean(y.square()) + mean(weight.square().sum()))(y),
        lambda y: whole(lambda y: mean(y.square()) + weight.square().sum())(y),
        lambda y: whole(lambda y: mean(mean(y.square()) + weight.square().sum()))(y),
        lambda y: whole(in_place)(y),
        lambda y: whole(lambda y: mean(y.square()))(y) + weight.square().sum(),
        lambda y: whole(lambda m: m + weight.square().sum())(mean(y.square())),
    ):
        model.zero_grad()
        loss(model(rows)).backward()
        close(gradients(ours), gradients(plain))

    @torch.compile(backend="aot_eager")
    def step(rows):
        loss = mean(model(rows).square()) + weight.square().sum()
        loss.backward()
        return 2 * loss.detach(), loss.item()

    model.zero_grad()
    twice, value = step(rows)
    close((twice.item(), gradients(ours)), (2 * value, gradients(plain)))
    with refused("what is added to a whole loss"):
        whole(lambda y: mean(y) + y.sum())(model(rows)).backward()
    stock = nn.parallel.DistributedDataParallel(copy.deepcopy(ours))
    with refused("use gs.DataParallel"):
        whole(lambda y: mean(y))(stock(rows)).backward()


def transformed(mesh):
    plain, ours, x, rows = regression(mesh)
    weights = {name: p.detach() for name, p in ours.named_parameters()}
    (plain(x).square().mean() + plain[0].weight.square().sum()).backward()

    def loss(weights, once):
        y = torch.func.functional_call(ours, weights, rows)
        return gs.mean_loss(y.square()) + once(weights["0.weight"].square().sum())

    for once in gs.mean_loss, lambda penalty: penalty:
        share = torch.func.grad(loss)(weights, once)["0.weight"]
        close(gs.comm.all_reduce(share), plain[0].weight.grad)

    _, pull_back = torch.func.vjp(lambda rows: gs.mean_loss(rows), rows)
    close(pull_back(rows.new_ones(()))[0], torch.full_like(rows, 1 / x.numel()))

    def energy(rows):
        return gs.comm.all_reduce(rows.square().sum())

    close(torch.func.grad(lambda rows: gs.count_once(energy(rows)))(rows), 2 * rows)
    with refused("gs.count_once"):
        torch.func.grad(energy)(rows)


def collectives_differentiated_in_full(mesh):
    rows = regression(mesh)[3].requires_grad_()
    for whole in (
        lambda: gs.comm.all_reduce(rows.sum(0)),
        lambda: gs.comm.all_reduce(rows.sum(0), reduce="max"),
        lambda: gs.comm.all_gather(rows)[0],
        lambda: gs.comm.broadcast(rows.sum(0)),
    ):
        with refused("gs.count_once"):
            whole().square().sum().backward()
        (want,) = torch.autograd.grad(gs.count_once(whole().square().sum()), rows)
        (got,) = torch.autograd.grad(gs.mean_loss(rows) * 0 + whole().square().sum(), rows)
        close(got, want)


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
    ours = results(rows, gs.comm.all_reduce, gs.count_once, gs.mean_loss)
    close(ours, [slope, *(each[mesh.rank :: mesh.size] for each in gradients)])

    def loss(x):
        slope = torch.func.grad(lambda x: gs.count_once(gs.comm.all_reduce(x.exp().sum())).sin())
        return gs.mean_loss(slope(x).square())

    torch.compiler.reset()
    steps = loss, torch.compile(loss, backend="aot_eager", fullgraph=True)
    close(*(torch.autograd.grad(step(rows.requires_grad_()), rows) for step in steps))


@pytest.mark.parametrize(
    "check", [compiled, transformed, collectives_differentiated_in_full, derivatives_of_count_once]
)
def test_other_ways_to_differentiate(pool, check):
    pool.run(check, 3, device="cpu")


def averaging(mesh):
    plain, ours, x, rows = regression(mesh)
    plain(x).square().mean().backward()
    stock = nn.parallel.DistributedDataParallel(copy.deepcopy(ours))
    with refused("use gs.DataParallel"):
        gs.mean_loss(stock(rows)).backward()
    model = fully_shard(copy.deepcopy(ours), mesh=mesh.device_mesh["graph"])
    with refused("set_gradient_divide_factor"):
        gs.mean_loss(model(rows)).backward()
    model = fully_shard(ours, mesh=mesh.device_mesh["graph"])
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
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


def kept_messages(mesh):
    def check(which):
        s, plain = Sample.make(mesh), nn.Linear(4, 4)
        x, first = s.nodes(), nn.Linear(4, 4)
        layers, kept = copy.deepcopy(nn.ModuleList([first, plain])).to(mesh.device), {}

        def message(u, _):
            kept.update(argument=u, result=layers[1](u).tanh())
            return kept["result"]

        gs.dist_message(message, layers[0](x.part(x.whole)), s.graph)
        kept[which].square().mean().backward()
        u = first(x.whole)[s.edge_index[0]]
        (u if which == "argument" else plain(u).tanh()).square().mean().backward()
        want = [p.grad for p in (*first.parameters(), *plain.parameters())]
        close([p.grad for p in layers.parameters()], want)

    each_case({name: name for name in ("argument", "result")}, check)


def test_rows_that_a_message_function_keeps_give_whole_gradients(pool):
    pool.run(kept_messages, 3)


def cached(mesh):
    first, second, plain = Sample.make(mesh), Sample.make(mesh), G.GCNConv(4, 2, cached=True)
    layer, x = gs.parallelize(copy.deepcopy(plain).to(mesh.device)), first.nodes()
    weights = first.edges().whole[:, 0].abs()
    for given in (), (weights,):  # the second call's weights come too late
        own = [each[first.graph.edge_ids.cpu()].to(mesh.device) for each in given]
        got = first.graph.unshard(layer(x.part(x.whole), first.graph, *own))
        close(got, plain(x.whole, first.edge_index, *given))
    with pytest.raises(ValueError, match="pass cached=False"):
        layer(second.graph.shard(x.whole), second.graph)


def test_a_cached_layer_keeps_its_first_graph_and_refuses_another(pool):
    pool.run(cached, 3)
