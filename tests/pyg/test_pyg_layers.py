"""Each of PyG's convolutions and norms is exact or refused, as docs/reference/pyg.md says."""

import re
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as G
from pool import formulas_everywhere
from pyg_reference import NODES, Arg, Sample, assert_exact, constant, doubles, each_case
from pyg_reference import WIDTH as C
from torch import nn

import gnnscatter as gs

TYPES = [("a", "to", "b"), ("b", "to", "a"), ("a", "near", "a")]
METADATA = (["a", "b"], TYPES)


def mlp(width, out=C):
    return nn.Sequential(nn.Linear(width, C), nn.BatchNorm1d(C), nn.Tanh(), nn.Linear(C, out))


def exact_cases(mesh):
    """For each class, (layer, arguments, what the result's rows are)."""
    s, other, two = Sample.make(mesh), Sample.make(mesh, edges=29), Sample.make(mesh, (9, NODES))
    narrow = Sample.make(mesh, (NODES, 7))
    x, e, w, t, index, batch = s.nodes(), s.edges(), s.weights(), s.edge_types(), s.index, s.batch()
    pos = s.nodes(torch.randn(NODES, 3))
    pair, points = two.pair(), (two.nodes(torch.randn(9, 3), "src"), two.nodes(pos.whole))

    def plain(layer, *more):
        return [(layer, (x, index, *more), x)]

    def weighted(layer):
        return plain(layer) + plain(layer, w)

    def paired(layer, *more):
        return [(layer, (pair, two.index, *more), pair[1])]

    def both(*layers):
        return [case for each in layers for case in plain(each) + paired(each)]

    def featured(*layers):
        receivers = narrow.nodes()
        args = ((narrow.nodes(side="src"), receivers), narrow.index, narrow.edges())
        return [case for each in layers for case in (*plain(each, e), (each, args, receivers))]

    def typed(layer):
        return plain(layer, t) + paired(layer, two.edge_types())

    def norm(*layers):
        return [(layer, args, x) for layer in layers for args in [(x,), (x, batch)]]

    ranks = mesh.graph_size
    owners = {"a": torch.randint(ranks, (9,)), "b": torch.randint(ranks, (NODES,))}
    relations = {
        (u, r, v): Sample.make(
            mesh, (len(owners[u]), len(owners[v])), owners=(owners[u], owners[v])
        )
        for u, r, v in TYPES
    }
    xs = dict(zip("ab", relations[TYPES[0]].pair(), strict=True))

    def hetero(layer, order="ab"):
        indices = {key: sample.index for key, sample in relations.items()}
        return [(layer, (xs, indices), [xs[key] for key in order])]

    reverse = {"flow": "target_to_source"}
    lambda_max = Arg(torch.tensor([2.0, 3, 4]), lambda whole: whole.to(mesh.device), learned=False)
    degrees = torch.tensor([1, 3, 5, 2])
    scalers = ["identity", "amplification", "attenuation"]
    return {
        "AGNNConv": plain(G.AGNNConv()),
        "AntiSymmetricConv": plain(G.AntiSymmetricConv(C, num_iters=2)),
        "APPNP": weighted(G.APPNP(3, 0.2)) + plain(G.APPNP(2, 0.2, cached=True, **reverse)),
        "ARMAConv": weighted(G.ARMAConv(C, 3, num_stacks=2, num_layers=2)),
        "CGConv": featured(G.CGConv(C, C, batch_norm=True), G.CGConv(C, C)),
        "ChebConv": weighted(G.ChebConv(C, 3, 3))
        + plain(G.ChebConv(C, 3, 3, "rw"), w, batch, lambda_max)
        + plain(G.ChebConv(C, 3, 2, None), w),
        "ClusterGCNConv": plain(G.ClusterGCNConv(C, 3, 0.5)),
        "DirGNNConv": plain(G.DirGNNConv(G.GCNConv(C, 3))) + plain(G.DirGNNConv(G.GATConv(C, 3))),
        "DNAConv": [
            (G.DNAConv(C, 2, groups), (s.nodes(torch.randn(NODES, 3, C)), index), x)
            for groups in (1, 2)
        ],
        "EdgeConv": both(G.EdgeConv(mlp(2 * C)), G.EdgeConv(nn.Linear(2 * C, 3))),
        "EGConv": plain(G.EGConv(C, 4, ["symnorm", "max", "std"], 2))
        + plain(G.EGConv(C, 4, ["mean"], 2)),
        "FAConv": [(G.FAConv(C), (x, s.nodes(), index), x)],
        "FastRGCNConv": typed(G.FastRGCNConv(C, 3, 3)) + plain(G.FastRGCNConv(C, C, 3, None, 2), t),
        "FeaStConv": plain(G.FeaStConv(C, 3, 2)) + paired(G.FeaStConv(C, 3, add_self_loops=False)),
        "FiLMConv": both(G.FiLMConv(C, 3)) + typed(G.FiLMConv(C, 3, 3)),
        "GATConv": both(G.GATConv(C, 3, 2))
        + featured(G.GATConv((C, C), 3, 2, False, edge_dim=C, residual=True))
        + plain(G.GATConv(C, 3, **reverse)),
        "GatedGraphConv": weighted(G.GatedGraphConv(6, 2)),
        "GATv2Conv": both(G.GATv2Conv(C, 3, 2)) + featured(G.GATv2Conv(C, 3, 2, edge_dim=C)),
        "GCN2Conv": [
            (G.GCN2Conv(C, 0.1, 0.5, 2, shared), (x, s.nodes(), index, w), x)
            for shared in (True, False)
        ],
        "GCNConv": weighted(G.GCNConv(C, 3))
        + weighted(G.GCNConv(C, 5, improved=True))
        + weighted(G.GCNConv(C, 3, add_self_loops=False, bias=False))
        + weighted(G.GCNConv(C, 3, normalize=False))
        + weighted(G.GCNConv(C, 3, **reverse))
        + plain(G.GCNConv(C, 3, improved=True), constant(w))
        + plain(G.GCNConv(C, 3, cached=True), constant(w))
        + plain(G.GCNConv(C, 3, cached=True))
        + plain(G.GCNConv(C, 3, aggr="max")),
        "GENConv": featured(G.GENConv(C, 3, learn_t=True, msg_norm=True, edge_dim=C))
        + plain(G.GENConv(C, 3, aggr="powermean")),
        "GeneralConv": featured(G.GeneralConv(C, 3, C, attention=True, heads=2, l2_normalize=True)),
        "GINConv": both(G.GINConv(mlp(C), train_eps=True)),
        "GINEConv": featured(G.GINEConv(mlp(C), edge_dim=C), G.GINEConv(nn.Linear(C, 3))),
        "GMMConv": featured(G.GMMConv(C, 3, C, 2)) + plain(G.GMMConv(C, 3, C, 2, True), e),
        "GraphConv": weighted(G.GraphConv(C, 3, "mean")) + paired(G.GraphConv(C, 3), two.weights()),
        "HANConv": hetero(G.HANConv(C, 4, METADATA, 2)),
        "HEATConv": plain(
            G.HEATConv(C, 3, 3, 3, 2, C, 2, 2), s.nodes(torch.arange(NODES) % 3), t, e
        ),
        "HeteroConv": hetero(G.HeteroConv({key: G.SAGEConv(C, 3) for key in TYPES}), "ba"),
        "HGTConv": hetero(G.HGTConv(C, C, METADATA, 2)),
        "HypergraphConv": [
            *plain(G.HypergraphConv(C, 3)),
            (
                G.HypergraphConv(C, 3, True, heads=2),
                (pair[0], two.index, two.nodes(torch.rand(NODES) + 1), pair[1], NODES),
                pair[0],
            ),
        ],
        "LEConv": weighted(G.LEConv(C, 3)) + paired(G.LEConv(C, 3)),
        "LGConv": weighted(G.LGConv()),
        "MFConv": both(G.MFConv(C, 3, 3)),
        "MixHopConv": weighted(G.MixHopConv(C, 3)),
        "NNConv": featured(*(G.NNConv(C, 3, net(C, 3 * C)) for net in (mlp, nn.Linear))),
        "PDNConv": plain(G.PDNConv(C, 3, C, 5), e),
        "PNAConv": plain(G.PNAConv(C, 4, ["mean", "min", "max", "std"], scalers, degrees, C, 2), e),
        "PointGNNConv": [(G.PointGNNConv(mlp(C, 3), mlp(C + 3), mlp(C)), (x, pos, index), x)],
        "PointNetConv": [
            (G.PointNetConv(mlp(C + 3), mlp(C)), (x, pos, index), x),
            (G.PointNetConv(mlp(C + 3)), (pair, points, two.index), pair[1]),
        ],
        "PointTransformerConv": [
            (G.PointTransformerConv(C, C), (x, pos, index), x),
            (G.PointTransformerConv(C, C), (pair, points, two.index), pair[1]),
        ],
        "PPFConv": [
            (
                G.PPFConv(mlp(C + 4)),
                (x, *(s.nodes(torch.randn(NODES, 3)) for _ in "pn"), index),
                x,
            )
        ],
        "ResGatedGraphConv": both(G.ResGatedGraphConv(C, 3))
        + featured(G.ResGatedGraphConv(C, 3, edge_dim=C)),
        "RGATConv": plain(G.RGATConv(C, 3, 3, heads=2, edge_dim=C), t, e)
        + plain(G.RGATConv(C, C, 3, None, 2, "f-scaled", "within-relation"), t),
        "RGCNConv": typed(G.RGCNConv(C, 3, 3, 2)) + plain(G.RGCNConv(C, C, 3, num_blocks=2), t),
        "SAGEConv": both(G.SAGEConv(C, 3))
        + both(G.SAGEConv(C, 3, "max", normalize=True))
        + both(G.SAGEConv(C, 3, ["min", "var", "sum"]))
        + plain(G.SAGEConv(C, 3, project=True, **reverse))
        + [(G.SAGEConv(C, 3), ((pair[0], None), two.index, (9, NODES)), pair[1])],
        "SGConv": weighted(G.SGConv(C, 3, 3)),
        "SignedConv": plain(G.SignedConv(C, 3, True), other.index)
        + plain(G.SignedConv(C // 2, 3, False), other.index),
        "SimpleConv": weighted(G.SimpleConv("mean", "self_loop")) + paired(G.SimpleConv("min")),
        "SSGConv": weighted(G.SSGConv(C, 3, 0.2, 2)),
        "SuperGATConv": plain(G.SuperGATConv(C, 3, 2).eval()),
        "TAGConv": weighted(G.TAGConv(C, 3)),
        "TransformerConv": both(G.TransformerConv(C, 3, 2, beta=True))
        + featured(G.TransformerConv(C, 3, 2, edge_dim=C))
        + [(G.TransformerConv(C, 3), (x, index, None, True), [x, s.edge_columns(), e])],
        "WLConvContinuous": weighted(G.WLConvContinuous()) + paired(G.WLConvContinuous()),
        "BatchNorm": [(G.BatchNorm(C), (x,), x), (G.BatchNorm(C, momentum=None).eval(), (x,), x)],
        "DiffGroupNorm": [(G.DiffGroupNorm(C, 3), (x,), x)],
        "GraphNorm": norm(G.GraphNorm(C)),
        "GraphSizeNorm": norm(G.GraphSizeNorm()),
        "HeteroBatchNorm": [(G.HeteroBatchNorm(C, 3), (x, batch), x)],
        "HeteroLayerNorm": [(G.HeteroLayerNorm(C, 3), (x, batch), x)],
        "InstanceNorm": norm(G.InstanceNorm(C), G.InstanceNorm(C, 1e-5, 0.1, True, True)),
        "LayerNorm": norm(G.LayerNorm(C), G.LayerNorm(C, mode="node")),
        "MeanSubtractionNorm": norm(G.MeanSubtractionNorm()),
        "MessageNorm": [(G.MessageNorm(True), (x, s.nodes()), x)],
        "PairNorm": norm(G.PairNorm(), G.PairNorm(scale_individually=True)),
    }


FUSED = {"dist_aggregate", "dist_attention", "additive_attention"}


def sweep(mesh):
    with doubles():
        classes = exact_cases(mesh)
    cases = {f"{name} {n}": case for name in classes for n, case in enumerate(classes[name])}
    assert all(type(case[0]).__name__ == name.split()[0] for name, case in cases.items())
    fused, formulas = set(), set()

    def check(case):
        with gs.profile() as profile:
            assert_exact(mesh, *case)
        if FUSED & {record.op for record in profile.records}:
            fused.add(type(case[0]).__name__)
        elif isinstance(case[0], G.MessagePassing):
            with formulas_everywhere(), gs.profile() as profile:
                assert_exact(mesh, *case)
            if not any(held.what == "a formula in full" for held in profile.held):
                formulas.add(type(case[0]).__name__)

    each_case(cases, check)
    return sorted(classes), fused, formulas


def documented(heading, end="\n#"):
    text = (Path(__file__).parents[2] / "docs/reference/pyg.md").read_text()
    section = text.split(f"\n## {heading}\n")[1].split(end)[0]
    return sorted(set(re.findall(r"`([A-Z]\w+)`", section)) & ALL)


ALL = {*G.conv.__all__, *G.norm.__all__} - {"MessagePassing"}


def test_the_layers_listed_as_exact_are_exact(pool):
    classes, fused, formulas = pool.run(sweep, 3)[0]
    assert classes == documented("Exact")
    assert fused >= set(documented("Exact", "\n\n")) > {"GCNConv"}
    listed = set(documented("Exact", "are formulas as far")) - set(documented("Exact", "\n\n"))
    assert formulas >= listed > {"EdgeConv"}


def test_all_other_layers_are_listed_as_refused_and_are_refused():
    assert documented("Refused") == sorted(ALL - set(documented("Exact")))
    for name in documented("Refused"):
        layer = nn.Module.__new__(getattr(G, name))  # most need packages that PyG leaves optional
        nn.Module.__init__(layer)
        with pytest.raises(NotImplementedError, match=name):
            gs.parallelize(nn.Sequential(nn.ReLU(), layer))
