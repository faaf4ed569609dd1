"""Rows per edge as formulas, against the same script in one process."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as G
from pool import counting_sweeps, formulas_everywhere
from pyg_reference import each_case
from reference import close
from scripts import EDGES, NODES, WIDTH, Square, assert_same_script, citations, gradients
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import scatter, softmax

import gnnscatter as gs


class Setting:
    """What the cases compute with: learned nodes `x` and edges `e`, and two layers."""

    def __init__(self, lines):
        data = citations()
        data.edge_attr = torch.randn(EDGES, WIDTH)
        data.edge_index[1, :20] = 7  # a hub
        data = lines.distribute(data)
        self.leaves = data.x.requires_grad_(), data.edge_attr.requires_grad_()
        self.x, self.e, self.edge_index = data.x * 1, data.edge_attr * 1, data.edge_index
        self.s, self.t = data.edge_index
        self.lin = nn.Linear(WIDTH, WIDTH).to(lines.device)
        self.mlp = nn.Sequential(nn.Linear(3 * WIDTH, 7), nn.SiLU(), nn.Linear(7, WIDTH))
        self.mlp.to(lines.device)

    def messages(self, e=None):
        return self.mlp(torch.cat([self.x[self.s], self.x[self.t], self.e if e is None else e], 1))

    def summed(self, rows, index=None):
        zeros = self.x.new_zeros(self.x.size(0), *rows.shape[1:])
        return zeros.index_add(0, self.t if index is None else index, rows)


def compare(mesh, case, order=1):
    """The case's results, and their derivatives. Gives what the profile says was held."""
    held = []

    def script(lines):
        c = Setting(lines)
        with gs.profile() as profile:
            results = case(c)
            results = results if isinstance(results, tuple) else (results,)
            loss = sum(y.sin().sum() for y in results)
            for _ in range(order - 1):
                grads = torch.autograd.grad(loss, c.leaves, create_graph=True, allow_unused=True)
                loss = sum(g.flatten() @ g.flatten() for g in grads if g is not None)
            loss.backward()
        held[:] = profile.held
        yield results
        yield [x.grad for x in c.leaves], gradients(c.lin, c.mlp)

    with formulas_everywhere(), counting_sweeps() as sweeps:
        assert_same_script(mesh, script, torch.arange(NODES) % min(mesh.size, 2))
    assert sweeps.called
    return sum(each.calls for each in held if each.what == "a formula in full")


def spellings():
    def wide(index, rows):
        return index[:, None].expand_as(rows)

    ways = {
        "index_add_": lambda out, i, m: out.index_add_(0, i, m, alpha=2),
        "scatter_add": lambda out, i, m: out.scatter_add(0, wide(i, m), m),
        "index_put": lambda out, i, m: out.index_put((i,), m, accumulate=True),
    }
    for own in False, True:
        for how in "sum", "mean", "amax", "amin":
            ways[f"scatter_reduce {how} {own}"] = lambda out, i, m, how=how, own=own: (
                out.scatter_reduce(0, wide(i, m), m, how, include_self=own)
            )
        for how in "mean", "amax":
            ways[f"index_reduce {how} {own}"] = lambda out, i, m, how=how, own=own: (
                out.index_reduce(0, i, m, how, include_self=own)
            )
    for how in "sum", "mean", "max", "min":
        ways[f"PyG {how}"] = lambda out, i, m, how=how: scatter(m, i, 0, out.size(0), how)
    return ways


def reductions(mesh, order):
    def check(way):
        for end in "t", "s":

            def case(c, end=end):
                return way(c.x.cos(), getattr(c, end), c.messages())

            assert compare(mesh, case, order) == 0

    each_case(spellings(), check)


def test_every_spelling_of_a_reduction_into_either_end_holds_no_rows(pool):
    pool.run(reductions, 3, 1)


@pytest.mark.slow
def test_their_second_derivatives(pool):
    pool.run(reductions, 3, 2)


def ties(mesh):
    def case(c, own):
        steps = (c.x * 1 + (c.x.round() - c.x).detach()).clamp(-1, 1) + 5
        index = c.s[:, None].expand(-1, WIDTH)
        start = steps if own else torch.zeros_like(steps)
        return start.scatter_reduce(0, index, steps[c.t] * 1, "amax", include_self=own)

    for own in False, True:
        assert compare(mesh, lambda c, own=own: case(c, own), 2) == 0


def test_tied_edges_share_a_gradient_equally_across_tiles_and_ranks(pool):
    pool.run(ties, 2)


def row_wise_cases():
    def in_place(c):
        h = c.x[c.s]
        h += c.e
        return F.relu(h.mul_(c.x[c.t]), inplace=True)

    def partly_without_grad(c):
        with torch.no_grad():
            gate = c.lin(c.x[c.s]).sigmoid()
        return gate * c.x[c.t]

    def transposed(c):
        return c.x.T[:, c.s].tanh().T * c.x.T.index_select(1, c.t).T

    return {
        "an MLP": lambda c: c.messages(),
        "a filter": lambda c: c.x.index_select(0, c.s) * c.lin(c.e),
        "a difference": lambda c: c.lin(c.x[c.s] - c.x[c.t]).tanh(),
        "gather": lambda c: c.x.gather(0, c.s[:, None].expand(-1, WIDTH)) @ c.lin.weight,
        "einsum": lambda c: torch.einsum("ei,ej->eij", c.x[c.s], c.e).flatten(1)[:, ::2],
        "bmm": lambda c: (c.x[c.s][:, :, None] @ c.e.unsqueeze(1)).tril().diagonal(0, 1, 2),
        "chunks": lambda c: torch.stack(c.messages()[:, :4].chunk(2, 1), 2).amax(2),
        "norms": lambda c: (
            F.layer_norm(c.messages(), [WIDTH]).softmax(1) * c.e.norm(dim=1)[:, None]
        ),
        "cross": lambda c: torch.cross(c.x[c.s][:, :3], c.e[:, :3]),
        "types": lambda c: c.x[c.s].double().type_as(c.e) * (c.x[c.t] > 0).float(),
        "detached": lambda c: (c.x[c.s] * c.e).detach() + c.x[c.s],
        "complex": lambda c: torch.view_as_real(torch.polar(c.x[c.s].abs(), c.e).square()).sum(2),
        "in place": in_place,
        "partly without grad": partly_without_grad,
        "transposed": transposed,
    }


def row_wise(mesh, order):
    def check(case):
        assert compare(mesh, lambda c: c.summed(case(c)), order) == 0

    each_case(row_wise_cases(), check)


@pytest.mark.parametrize("order", [1, 3])
def test_row_wise_code_holds_no_rows_in_any_derivative(pool, order):
    pool.run(row_wise, 3, order)


def changes():
    """Each is given the Setting, and changes something in place or asks for a gradient late."""

    def the_nodes(c):
        h = c.x[c.s] + 1
        c.x += c.summed(h.tanh())
        return c.x, c.summed(h)

    def the_edges(c):
        h = c.x[c.s] + c.e
        c.e[:, :2] += 1
        return c.summed(h.tanh()), c.e

    def the_state(c):
        for _ in range(2):
            c.e += c.messages()
            c.x = c.x + scatter(c.e, c.t, 0, c.x.size(0)) / 9
        return c.x

    def its_data(c):
        h, g = c.lin(c.x), c.messages()
        h.data, g.data = h.data.sign(), g.data.sign()
        return c.summed(h[c.s] * g)

    def an_end_that_is_kept(c):
        if not isinstance(c.x, gs.DistTensor):
            kept, y = [c.x[c.t]], c.summed(c.x[c.s] * c.e)
        else:
            kept = []
            y = gs.dist_message(lambda u, v, e: kept.append(v) or u * e, c.x, c.edge_index, c.e)
        c.x += y
        return c.x, kept[0]

    def a_bound(c):
        first = torch.tensor(0)
        h = c.messages()[:, first : first + 2].tanh()
        first += 1
        return c.summed(h)

    def the_default_type(c):
        torch.set_default_dtype(torch.float32)
        h = (c.x[c.s] > 0) * 0.1 * c.e
        torch.set_default_dtype(torch.float64)
        return c.summed(h)

    def a_look_by_one_rank(c):
        h, g = c.messages(), c.messages()
        if isinstance(h, gs.DistTensor) and gs.current_mesh().rank == 0:
            assert "tensor" in repr(h) and g.local.isfinite().all()
        return scatter(h, c.s, 0, NODES, "max"), c.x.index_reduce(0, c.t, g, "mean")

    def a_buffer(c):
        shift = torch.ones(WIDTH, device=c.x.device)
        h = c.x[c.s] + shift
        shift.mul_(3)
        return c.summed(h.tanh())

    def a_view(c):
        h = c.messages()
        before, part = h + 1, h[:, 1:3]
        part *= 2
        return c.summed(h), c.summed(before)

    def its_base(c):
        h = c.messages()
        part = h.view(-1, 1, WIDTH)[:, 0, :2]
        h.mul_(2)
        return c.summed(part)

    def a_late_gradient(c):
        h = c.x[c.s] * c.e
        y = c.summed(c.lin(h).tanh() * h)
        return y, *torch.autograd.grad(y.square().sum(), [h], create_graph=True)

    def a_late_gradient_of_messages(c):
        y = c.summed(h := c.messages())
        return y, *torch.autograd.grad(y.square().sum(), [h], create_graph=True)

    def a_late_gradient_of_a_view(c):
        h = c.messages()[:, :2]
        y = c.summed(h.tanh())
        return y, *torch.autograd.grad(y.square().sum(), [h], create_graph=True)

    def a_late_hook(c):
        h = c.x[c.s]
        y = c.summed(h.tanh())
        h.register_hook(lambda grad: 3 * grad)
        return y

    def a_function(c):
        h = c.messages()
        return c.summed(Square.apply(h) + h), c.summed(Square.apply(h[:, :2]))

    def checkpoints(c, reentrant):
        def inner(h):
            return c.summed(c.lin(h).tanh()), h.cos()

        def outer(h):
            y, rows = checkpoint(inner, h, use_reentrant=reentrant)
            index = c.t[:, None].expand_as(rows)
            return y.scatter_reduce(0, index, rows * y[c.s], "amax")

        return checkpoint(outer, c.x[c.s] * c.e, use_reentrant=reentrant)

    def attention(c):
        weights = softmax((c.x[c.s] * c.x[c.t]).sum(1), c.t, num_nodes=c.x.size(0))
        return c.summed(weights[:, None] * c.messages())

    found = {name: case for name, case in locals().items() if name != "checkpoints"}
    return found | {
        "checkpoints": lambda c: checkpoints(c, False),
        "reentrant checkpoints": lambda c: checkpoints(c, True),
        "a statistic": lambda c: c.summed((h := c.messages()) - h.mean(0)) * c.messages().sum(),
        "a mask": lambda c: c.summed(c.messages()[c.s < 9], c.t[c.s < 9]),
    }


def changed(mesh):
    each_case(changes(), lambda case: compare(mesh, case))


def test_changes_in_place_late_gradients_and_unseen_code_are_exact(pool):
    pool.run(changed, 3)


def states(mesh):
    def case(c, norm):
        state = c.lin(c.e)
        for _ in range(3):
            state = norm(state + c.messages(state))
            c.x = c.x + c.summed(state) / 9
        return c.x

    for norm in lambda h: h, lambda h: F.layer_norm(h, [WIDTH]):
        assert compare(mesh, lambda c, norm=norm: case(c, norm)) == 3

    def later(c):
        state = c.e
        for _ in range(3):
            state = c.messages(state)
            c.x = c.x + c.summed(state) / 9
        return c.x

    assert compare(mesh, later) == 2  # nothing comes back to the last


def test_state_on_the_edges_is_stored_once_and_nothing_else(pool):
    pool.run(states, 2)


def layers(mesh):
    class Leaky(G.MessagePassing):
        def __init__(self):
            super().__init__()
            self.lin, self.seen, self.calls = nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)), [], 0
            self.lazy, self.table = nn.LazyLinear(WIDTH), nn.Embedding(2, WIDTH)

        def forward(self, x, edge_index, edge_attr, z):
            gate = self.edge_updater(edge_index, x=x)
            return self.propagate(edge_index, x=x, edge_attr=edge_attr, gate=gate, z=z)

        def edge_update(self, x_i, x_j):
            return (x_i * x_j).sigmoid()

        def message(self, x_j, edge_attr, gate, z_j):
            self.calls += 1
            self.seen.append(gate.mean())
            h = self.lin(x_j) * F.leaky_relu(edge_attr, inplace=True) * gate
            return (self.lazy(h) + self.table(z_j[:, 0] - 1)) / max(x_j.size(0), 32)

    def script(lines):
        c, layer = Setting(lines), lines.parallelize(Leaky())
        conv = lines.parallelize(G.EdgeConv(nn.Linear(2 * WIDTH, WIDTH), "sum"))
        z, e = (c.x[:, :1] > 0).long() + 1, c.e.detach()
        h = layer(c.x, c.edge_index, e, z) * 1
        h += conv(h, c.edge_index)
        y = layer(h, c.edge_index, e.clone(), z)
        (y.sin().sum() + sum(layer.seen)).backward()
        yield y, e, layer.seen, layer.calls, gradients(layer, conv), list(layer.buffers())

    with formulas_everywhere():
        assert_same_script(mesh, script)


def test_a_message_runs_once_and_on_true_sizes(pool):
    pool.run(layers, 3)


def halves(mesh):
    graph = gs.DistGraph.from_global(torch.tensor([[0], [1]]), 2)
    x = graph.shard(torch.tensor([[30000.0], [30016.0]])).half()
    weight = x.new_tensor([[-3, 3]])
    y = gs.dist_message(lambda u, v: F.linear(torch.cat([u, v], 1), weight), x, graph)
    assert graph.unshard(y).view(-1).tolist() == [0, 48]


def test_a_product_of_halves_is_not_split(pool):
    pool.run(halves, 2)


def by_our_operations(mesh):
    data = gs.distribute(citations())
    x, (source, target) = data.x, data.edge_index
    want = torch.zeros_like(x).index_add(0, source, x[target].tanh()).full()
    with formulas_everywhere(), gs.profile() as profile, counting_sweeps() as sweeps:
        y = gs.dist_scatter(gs.dist_gather(x, target).tanh(), source)
        with torch.inference_mode():
            same = gs.dist_scatter(gs.dist_gather(x, target).tanh(), source)
        padded = gs.dist_scatter(gs.dist_gather(x, target * 0 - 1) + 1, source * 0 - 1, len(x))
        weights = gs.DistTensor.from_global(torch.ones(EDGES, 1), data.edge_index.partition)
        gs.dist_scatter(weights.repeat(1, WIDTH), target)
    assert sweeps.call_count == 4 and not profile.held
    close([y.full(), same.full(), padded.full()], [want, want, 0 * want])


def test_dist_gather_and_dist_scatter_take_formulas(pool):
    pool.run(by_our_operations, 3)


def large(mesh):
    """With the real limits, under which nothing of a row per edge may be saved or left behind."""
    data = citations(300, 40_000)
    data.x = torch.randn(300, 4096 if mesh.device.type == "cuda" else 64)
    data, saved = gs.distribute(data), []
    x, (source, target) = data.x.requires_grad_(), data.edge_index
    (x[source] * x[target]).tanh().std(0).sum().backward()  # a compiler leaves cycles behind
    gc.collect(), gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.numel()) or t.detach(), lambda t: t
        ):
            messages = (x[source] * x[target]).tanh()
            y = torch.zeros_like(x).index_add(0, target, messages)
        y.sum().backward()
        with gs.profile() as profile:
            messages.std(0)
            left = weakref.ref(messages.local)
            del messages
            assert left() is None
            y.flip(0)
    finally:
        gc.enable()
    assert 0 < max(saved) <= x.numel()
    lines = {held.what: held for held in profile.held}
    assert lines["a formula in full"].bytes == len(source.local) * x.shape[1] * 4
    assert lines["all ranks' rows"].bytes == x.numel() * 4
    assert all(held.line.startswith(f"{__file__}:") for held in profile.held)
    assert profile.held[0].line in profile.summary()


def test_a_large_graph_saves_nodes_alone_and_the_profile_names_what_is_held(pool):
    if pool.emulated:
        pytest.skip("rows that are large on a GPU take minutes on the emulated card")
    pool.run(large, 2)


def refusals(mesh):
    with formulas_everywhere():
        c = Setting(type("Lines", (), {"distribute": gs.distribute, "device": mesh.device}))
        rows, h = c.e.local, c.x[c.s] + c.e
        with torch.no_grad():
            rows.mul_(2)
        with pytest.raises(RuntimeError, match="changed in place"):
            c.summed(h)
        h = c.x[c.s] * 2
        view = h[:, :2]
        c.summed(view.tanh()), h.local
        with pytest.raises(NotImplementedError, match="retain_grad"):
            view.retain_grad()


def test_what_a_formula_cannot_follow_raises(pool):
    pool.run(refusals, 2)
