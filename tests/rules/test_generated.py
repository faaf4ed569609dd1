"""TorchScript and fx graphs as one step, and tensors that a model sizes by a count."""

import contextlib
from unittest import mock

import pytest
import torch
from pool import formulas_everywhere
from pyg_reference import WIDTH, Sample, assert_exact, each_case
from scripts import assert_same_script, citations, gradients
from torch import fx, nn

import gnnscatter as gs
from gnnscatter._rules import _generated


class Product(nn.Module):
    """As e3nn generates it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(2, 2, 3))

    def forward(self, u, e, w):
        one = u.new_empty(())
        shape = torch.broadcast_tensors(one.new_empty(()).expand(u.shape[:-1]), e[:, 0])[0].shape
        y = torch.einsum("zi,zj,ijk->zk", u.reshape(-1, 2, 2).sum(1), e[:, :2], self.table)
        y = y + torch.tensordot(e.reshape(-1, 2, 2), self.table, dims=((2, 1), (0, 1)))
        return torch.cat([y, u @ w.reshape(4, 1)], 1).reshape(shape[0], -1)


class Slicing(nn.Module):
    def forward(self, u, e, w):
        return torch.cat([u[:, 2:3] * e[:, :1], u[:, 0:1].sin(), u[:, 3:9], u[:, 1:2]], 1) * w


class Counting(nn.Module):
    def forward(self, u, e, w):
        return u * w / u.size(0)


class Centring(nn.Module):
    def forward(self, u, e, w):
        return u * w - e.mean(0)


class Changing(nn.Module):
    def forward(self, u, e, w):
        return e.mul_(2) + u * w


class Learning(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(WIDTH))

    def forward(self, u, e, w):
        return u * w * self.scale


class Branching(nn.Module):
    def forward(self, u, e, w):
        return u * w if u.size(0) > 30 else u * e


class Reading(nn.Module):
    def forward(self, u, e, w):
        return u * w if bool(w.sum() > 0) else u * e


class Stopping(nn.Module):
    def forward(self, u, e, w):
        with torch.no_grad():
            gate = (e * w).sigmoid()
        return u * gate


class Crossing(nn.Module):
    def forward(self, u, e, w):
        return torch.cross(u[:, :3], e[:, :3]).sum(1, keepdim=True) * w


class Squeezing(nn.Module):
    def forward(self, u, e, w):
        return u.sum(1, keepdim=True).squeeze()[:, None] * w


class Layer(nn.Module):
    def __init__(self, compiler, kind):
        super().__init__()
        self.made, self.part = (compiler, kind), compiler(kind())
        self.w = nn.Parameter(torch.randn(WIDTH))

    def __deepcopy__(self, memo):
        """A copy of a script has no leaves for parameters."""
        twin = type(self)(*self.made)
        twin.load_state_dict(self.state_dict())
        if hasattr(self.part, "centres"):
            twin.part.centres = self.part.centres
        return twin

    def forward(self, x, edge_index, edge_attr):
        messages = self.part(x[edge_index[0]], edge_attr := edge_attr * 1, self.w)
        return torch.zeros_like(x).index_add(0, edge_index[1], messages + edge_attr)


def graphs(mesh, lazily):
    def check(case):
        compiler, kind = case
        s, model = Sample.make(mesh), Layer(compiler, kind)
        _generated._known.clear()
        with (
            formulas_everywhere() if lazily else contextlib.nullcontext(),
            mock.patch.object(_generated, "_worked_out", wraps=_generated._worked_out) as analysed,
        ):
            assert_exact(mesh, model, [s.nodes(), s.index, s.edges()], s.nodes())
        assert analysed.call_count == 1  # for both calls
        ((_, known),) = _generated._known.values()
        assert (known is not None) == (kind in (Product, Slicing, Stopping))

    kinds = Product, Slicing, Counting, Centring, Changing, Learning, Crossing, Squeezing
    cases = [(fx.symbolic_trace, kind) for kind in kinds]
    cases += [(torch.jit.script, kind) for kind in (*kinds, Branching, Reading, Stopping)]
    each_case({f"{a.__name__} {b.__name__}": (a, b) for a, b in cases}, check)


@pytest.mark.parametrize("lazily", [False, True])
def test_a_graph_is_one_step_exactly_if_it_is_row_wise(pool, lazily):
    pool.run(graphs, 3, lazily)


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = False

    def forward(self, u, e, w):
        return u * w - e.mean(0) if self.centres else u * w


def attributes(mesh):
    def check(_):
        s, model = Sample.make(mesh), Layer(torch.jit.script, Switched)
        for model.part.centres in False, True, False:
            assert_exact(mesh, model, [s.nodes(), s.index, s.edges()], s.nodes())

    each_case({"switched": None}, check)


def test_a_changed_attribute_is_noticed(pool):
    pool.run(attributes, 2)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = 1.0
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, u, e, w):
        return (u * self.heat * self.scale).sin() * w


class Twice(Layer):
    def forward(self, x, edge_index, edge_attr):
        self.part.heat, self.part.scale = 1.0, self.part.scale * 0 + 1
        first = self.part(x[edge_index[0]], edge_attr, self.w)
        self.part.heat, self.part.scale = 3.0, self.part.scale * 2
        return super().forward(x, edge_index, first)


def replays(mesh):
    def check(compiler):
        s, model = Sample.make(mesh), Twice(compiler, Tempered)
        with formulas_everywhere():
            assert_exact(mesh, model, [s.nodes(), s.index, s.edges()], s.nodes())

    each_case({"script": torch.jit.script, "fx": fx.symbolic_trace}, check)


def test_a_step_runs_later_with_the_attributes_that_it_had(pool):
    pool.run(replays, 2)


class Sized(nn.Module):
    def __init__(self, how, nodes):
        super().__init__()
        self.how, self.nodes, self.lin = how, nodes, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, edge_index):
        return self.how(self, self.lin(x), *edge_index)


def counts(mesh):
    def in_place(model, x, s, t):
        out = torch.zeros([len(x), WIDTH], device=x.device)
        out.scatter_reduce_(0, t[:, None].expand(-1, WIDTH), x[s], "sum")
        return out

    def added(model, x, s, t):
        out = torch.ones(model.nodes, WIDTH, device=x.device)
        out += x
        return out

    def assigned(model, x, s, t):
        out = torch.zeros(len(x), 2 * WIDTH, device=x.device)
        out[:, :WIDTH] = x
        return out

    def read(model, x, s, t):
        v = torch.ones(len(x), WIDTH, device=x.device)
        return torch.zeros_like(v).index_add(0, t, v[s] * x[s])

    def one_hot(model, x, s, t):
        return x.new_zeros(len(x), WIDTH).scatter_(1, x.argmax(1, True), 1.0) * x

    def by_chance(model, x, s, t):
        mix = torch.zeros(WIDTH, WIDTH, device=x.device)
        mix[0, 1:] = 2
        return (x @ mix.sort(0).values).sum(0) + torch.ones(WIDTH, device=x.device)

    def converted(model, x, s, t):
        return torch.full((len(x), WIDTH), 2).to(x).index_add(0, s, x[t])

    def stored(model, x, s, t):
        return x.new_zeros(torch.tensor(model.nodes), WIDTH).index_add(0, t, x[s])

    def joined(model, x, s, t):
        return torch.cat([torch.ones(len(x), 2, device=x.device), x], 1)

    def pooled(model, x, s, t):  # as many graphs as nodes
        return x.new_zeros(len(x), WIDTH).index_add(0, (x[:, 0] > 0).long(), x)

    def unused(model, x, s, t):
        return torch.ones(len(x), 2, device=x.device)

    def check(how):
        s = Sample.make(mesh, WIDTH)
        is_rows = how not in (by_chance, pooled, unused)
        with gs.profile() as profile:
            model = gs.parallelize(Sized(how, WIDTH).to(mesh.device))
            model(s.graph.shard(torch.randn(WIDTH, WIDTH)), s.graph)
        assert not (is_rows and profile.held), profile.held
        assert_exact(
            mesh, Sized(how, WIDTH), [s.nodes(), s.index], s.nodes() if is_rows else [None]
        )

    cases = (
        in_place,
        added,
        assigned,
        read,
        one_hot,
        by_chance,
        converted,
        stored,
        joined,
        pooled,
        unused,
    )
    each_case({how.__name__: how for how in cases}, check)


def lazy_layers(mesh):
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.lin = nn.LazyLinear(3000)

        def forward(self, x, edge_index):
            ones = torch.ones(edge_index.size(1) + 0, device=x.device)
            matrix = torch.sparse_coo_tensor(edge_index, ones, (len(x), len(x)))
            return self.lin(matrix @ x)

    def script(lines):
        data = citations()
        data.x = torch.eye(len(data.x))  # as many features as nodes
        data, model = lines.distribute(data), lines.parallelize(Lazy())
        (y := model(data.x, data.edge_index)).sin().sum().backward()
        yield y, gradients(model)

    assert_same_script(mesh, script)


def test_a_lazy_layers_weight_may_have_the_size_of_the_graph(pool):
    pool.run(lazy_layers, 2)


def test_a_tensor_sized_by_a_count_is_rows_if_its_use_says_so(pool):
    pool.run(counts, 3)
