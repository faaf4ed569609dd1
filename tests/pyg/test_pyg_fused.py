"""Under gs.parallelize, layers reach the attention kernels and formulas where those are exact."""

import copy

import torch
import torch_geometric.nn as pyg
from pool import counting_sweeps, formulas_everywhere
from pyg_reference import WIDTH, Sample, assert_exact, each_case
from reference import close
from torch import nn

import gnnscatter as gs
from gnnscatter._job import current_job


class Own(pyg.MessagePassing):
    def __init__(self, last=lambda layer, h: h, **options):
        super().__init__(**options)
        self.mlp, self.last = nn.Sequential(nn.Linear(3 * WIDTH, 5), nn.Tanh()), last
        self.kept, self.seen = None, []
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, edge_index, edge_attr):
        y = self.propagate(edge_index, x=x, edge_attr=edge_attr, scale=2.0)
        kept = [h for h in (self.kept, *self.seen, *OUTSIDE[-1:]) if h is not None]
        self.kept = None
        self.seen.clear(), OUTSIDE.clear()
        return y + sum(h.sum() for h in kept)

    def message(self, x_i, x_j, edge_attr, scale):
        return self.last(self, self.mlp(torch.cat([x_i, x_j, edge_attr], -1)) * scale)

    def update(self, inputs, x):
        return inputs + x[:, :1]


OUTSIDE = []


def operations_of(mesh, model, args):
    """Those of a call that is not the first, and its header rounds with the backward."""
    model = gs.parallelize(copy.deepcopy(model).to(mesh.device))
    args = [
        [a.part(a.whole) for a in arg] if type(arg) is tuple else arg.part(arg.whole)
        for arg in args
    ]
    model(*args)
    before = current_job().graph.calls
    with gs.profile() as profile:
        torch.autograd.grad(model(*args).sum(), list(model.parameters()), allow_unused=True)
    return {record.op for record in profile.records}, current_job().graph.calls - before


def attention_layers(mesh):
    cases = {}
    for kind, op in (
        (pyg.GATConv, "additive_attention"),
        (pyg.GATv2Conv, "additive_attention"),
        (pyg.TransformerConv, "dist_attention"),
    ):
        own = {"beta": True} if kind is pyg.TransformerConv else {"residual": True}
        for options in {}, {"concat": False, "bias": False}, {"edge_dim": WIDTH, **own}, None:
            cases[kind.__name__, str(options)] = kind, op, options

    def check(case):
        kind, op, options = case
        s = Sample.make(mesh, (13, 9) if options is None else 13)
        model = kind((WIDTH, WIDTH) if options is None else WIDTH, 3, heads=2, **options or {})
        args = [s.pair() if options is None else s.nodes(), s.index]
        args += [s.edges()] if "edge_dim" in (options or {}) else []
        assert_exact(mesh, model, args, s.nodes())
        ops, rounds = operations_of(mesh, model, args)
        assert op in ops and "dist_softmax" not in ops
        assert rounds <= 4 or kind is pyg.GATv2Conv or options, rounds

    each_case(cases, check)


def test_attention_layers_are_fused_and_take_few_header_rounds(pool):
    pool.run(attention_layers, 3)


def replaced_parts(mesh):
    def check(case):
        kind, name = case
        s, model = Sample.make(mesh), kind(WIDTH, 3, heads=2)
        setattr(model, name, nn.Sequential(nn.Linear(WIDTH, 6), pyg.LayerNorm(6)))
        assert_exact(mesh, model, [s.nodes(), s.index], s.nodes())

    parts = {"lin": pyg.GATConv, "lin_l": pyg.GATv2Conv, "lin_value": pyg.TransformerConv}
    each_case({name: (kind, name) for name, kind in parts.items()}, check)


def test_an_attention_layer_whose_part_mixes_rows_is_exact(pool):
    pool.run(replaced_parts, 3)


def message_layers(mesh):
    def mlp(inputs, outputs, *more):
        return nn.Sequential(nn.Linear(inputs, outputs), *more, nn.ReLU())

    def hooked():
        layer = Own()
        layer.mlp.register_forward_hook(lambda _, __, h: OUTSIDE.append(h))
        return layer

    fused = {
        "own": Own,
        "own, reversed": lambda: Own(flow="target_to_source", aggr="max"),
        "GINEConv": lambda: pyg.GINEConv(mlp(WIDTH, 3)),
        "CGConv": lambda: pyg.CGConv(WIDTH, WIDTH),
        "NNConv": lambda: pyg.NNConv(WIDTH, 2, mlp(WIDTH, 2 * WIDTH), aggr="mean"),
        "ResGatedGraphConv": lambda: pyg.ResGatedGraphConv(WIDTH, 3, edge_dim=WIDTH),
        "counts": lambda: Own(lambda layer, h: (layer.count.add_(1), h)[1]),
    }
    others = {
        "mixes rows": lambda: Own(lambda _, h: h - h.mean(0)),
        "assigns": lambda: Own(lambda layer, h: setattr(layer, "kept", h) or h),
        "appends": lambda: Own(lambda layer, h: layer.seen.append(h) or h),
        "appends elsewhere": lambda: Own(lambda _, h: OUTSIDE.append(h) or h),
        "hooked": hooked,
        "BatchNorm": lambda: pyg.NNConv(WIDTH, 2, mlp(WIDTH, 8, nn.BatchNorm1d(8))),
    }

    def check(make):
        s, model = Sample.make(mesh), make()
        args = [s.nodes(), s.index, s.edges()]
        assert_exact(mesh, model, args, s.nodes())
        with formulas_everywhere():
            with gs.profile() as profile, counting_sweeps() as sweeps:
                operations_of(mesh, model, args)
            assert sweeps.called
            assert bool(profile.held) == (make in others.values()), profile.held
            assert_exact(mesh, model, args, s.nodes())

    each_case(fused | others, check)


def test_a_message_holds_rows_only_if_the_layer_needs_them(pool):
    pool.run(message_layers, 3)


def dropouts(mesh):
    torch.manual_seed(0)
    s, found = Sample.make(mesh, owners="even"), []
    x, e = s.nodes(), s.edges()
    for model in (
        pyg.GATConv(WIDTH, 3, dropout=0.5, edge_dim=WIDTH),
        pyg.GATv2Conv(WIDTH, 3, dropout=0.5, edge_dim=WIDTH),
        pyg.TransformerConv(WIDTH, 3, dropout=0.5, edge_dim=WIDTH),
        Own(lambda layer, h: nn.functional.dropout(h, 0.5, layer.training)),
        Own(
            lambda layer, h: nn.functional.dropout(h, 0.5, layer.training), flow="target_to_source"
        ),
    ):
        model, args = (
            gs.parallelize(model.to(mesh.device)),
            (x.part(x.whole), s.graph, e.part(e.whole)),
        )
        dropped, kept = (
            s.graph.unshard(model.train(mode)(*args)).detach().cpu() for mode in (True, False)
        )
        assert not torch.allclose(dropped, kept)
        found.append(dropped)
    return found


def test_dropout_is_the_same_at_any_rank_count(pool):
    close(pool.run(dropouts, 2)[0], pool.run(dropouts, 1)[0])


def our_transformer(mesh):
    def check(options):
        paired = options.pop("paired", False)
        s, widths = (
            Sample.make(mesh, (13, 9) if paired else 13),
            (WIDTH, WIDTH) if paired else WIDTH,
        )
        model = pyg.TransformerConv(widths, 3, heads=2, **options)
        model.lin_skip.requires_grad_(model.root_weight)

        def ours(theirs):
            layer = gs.nn.TransformerConv(widths, 3, heads=2, **options).to(mesh.device)
            layer.load_state_dict(theirs.state_dict())
            return layer

        args = [s.pair() if paired else s.nodes(), s.index, *[s.edges()] * ("edge_dim" in options)]
        assert_exact(mesh, model, args, s.nodes(), prepare=ours, buffers=False)
        out = s.nodes(), (s.edge_columns(), s.edges())
        assert_exact(
            mesh, model, args, out, prepare=ours, buffers=False, return_attention_weights=True
        )

    options = (
        {},
        {"concat": False, "beta": True},
        {"edge_dim": WIDTH, "paired": True},
        {"root_weight": False, "bias": False},
    )
    each_case({str(each): each for each in options}, check)
    s = Sample.make(mesh)
    x, layer = s.graph.shard(torch.randn(13, WIDTH)), gs.nn.GATConv(WIDTH, 3, 2, dropout=0.5)
    layer.to(mesh.device)(x, s.graph)
    twin, before = copy.deepcopy(layer), current_job().graph.calls
    y = layer(x, s.graph)
    y.sum().backward()
    assert current_job().graph.calls - before == 2
    close(y, twin(x, s.graph, return_attention_weights=True)[0])  # the unfused way, with its mask


def test_our_transformer_is_pygs_and_our_gat_takes_two_rounds(pool):
    pool.run(our_transformer, 3)
