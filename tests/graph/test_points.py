"""Graphs from points, against a loop over all pairs and images."""

import tracemalloc

import pytest
import torch
from reference import close, exact

import gnnscatter as gs

SKEWED = torch.tensor([[1.0, 0, 0], [0.4, 0.9, 0], [-0.2, 0.3, 1.2]], dtype=torch.float64)


def cells_of(pos, batch=None, cell=None, pbc=None, **_):
    """Each point's cell, and which of its vectors are periodic."""
    count, dims = pos.shape
    pbc = torch.as_tensor(cell is not None if pbc is None else pbc)
    cell = torch.zeros(dims, dims) if cell is None else torch.as_tensor(cell, dtype=torch.float64)
    return (
        (cell[batch] if cell.dim() == 3 else cell.expand(count, dims, dims)).to(pos),
        pbc[batch] if pbc.dim() == 2 else pbc.expand(count, dims),
    )


def all_pairs(pos, radius=torch.inf, k=None, batch=None, **space):
    """Rows of destination, source and the cells that the source is moved by."""
    found = []
    for dst, (here, cell, pbc) in enumerate(zip(pos, *cells_of(pos, batch, **space), strict=True)):
        images = torch.cartesian_prod(*(torch.arange(-6, 7) if p else torch.arange(1) for p in pbc))
        images = images.view(len(images), -1)
        lengths = (pos[:, None] - here + images.to(pos) @ cell).norm(dim=2)
        lengths[dst, (images == 0).all(1)] = torch.nan
        if batch is not None:
            lengths[batch != batch[dst]] = torch.nan
        near = (lengths.flatten() <= radius).nonzero()[:, 0]
        near = near[lengths.flatten()[near].argsort(stable=True)[:k]]
        found += [(dst, n // len(images), *images[n % len(images)].tolist()) for n in near.tolist()]
    return sorted(found)


def cases():
    cloud, batch = torch.rand(60, 3, dtype=torch.float64), torch.randint(3, (60,)) * 7
    grid = torch.cartesian_prod(torch.arange(6.0), torch.arange(5.0))[torch.randperm(30)]
    yield cloud, {"radius": 0.3}
    yield cloud.float(), {"k": 5}
    yield cloud, {"radius": 0.5, "batch": batch}
    yield cloud, {"k": 6, "batch": batch}
    yield grid, {"radius": 1}
    yield grid, {"k": 3}  # ties
    yield torch.cat([grid[:4]] * 5), {"k": 6}  # points in one place
    yield torch.cat([cloud[:20], cloud[:1] + 1e3]), {"k": 20}
    yield cloud[:0], {"radius": 1.0}
    yield cloud[:1], {"radius": 1.0}
    yield cloud * 2 - 0.5, {"radius": 0.4, "cell": SKEWED}  # some lie outside the cell
    yield cloud, {"k": 7, "cell": SKEWED}
    yield cloud[:5], {"radius": 2.1, "cell": SKEWED}
    yield cloud[:9], {"radius": 1.1, "cell": SKEWED, "batch": batch[:9]}
    yield cloud[:2], {"k": 2 * 9 + 1, "cell": SKEWED, "distances_only": True}  # images tie
    yield torch.cat([grid[:2]] * 12 + [grid[2:9]]), {"k": 3}  # more in one place than are needed
    yield cloud[:25], {"radius": 0.5, "cell": SKEWED.numpy()}
    yield cloud[:25], {"radius": 0.5, "cell": SKEWED.tolist(), "pbc": True}
    yield cloud, {"radius": 0.3, "cell": SKEWED, "pbc": False}

    slab = SKEWED * torch.tensor([[1], [0], [1]])
    yield cloud * 2 - 0.5, {"radius": 0.6, "cell": SKEWED, "pbc": (True, True, False)}
    yield cloud * 2 - 0.5, {"radius": 0.6, "cell": slab, "pbc": (True, False, True)}
    yield (
        cloud[:20] * 2,
        {"k": 5, "cell": slab, "pbc": (False, False, True), "distances_only": True},
    )

    samples = {"batch": batch[:30] // 7, "cell": torch.stack([SKEWED, SKEWED.T * 0.6, SKEWED * 3])}
    mixed = {"pbc": torch.tensor([[True, False, True], [True] * 3, [False] * 3])}
    yield cloud[:30], {"radius": 0.7, **samples}
    yield cloud[:30], {"radius": 0.7, **samples, **mixed}
    yield cloud[:30], {"radius": 0.7, **samples, **mixed, "cell": SKEWED}
    yield cloud[:30], {"k": 4, **samples, **mixed}

    yield cloud, {"radius": 0.25, "k": 3}
    yield cloud, {"radius": 0.8, "k": 10**9}
    yield cloud, {"radius": 1e-3, "k": 2}
    yield cloud[:0], {"radius": 1.0, "k": 2}
    yield grid, {"radius": 1, "k": 3}
    yield cloud, {"radius": 0.3, "k": 6, "cell": SKEWED}
    yield cloud[:30], {"radius": 0.45, "k": 4, **samples, **mixed}

    # Rounding decides whether these are within the radius.
    line = torch.tensor([[0.1], [0.9]], dtype=torch.float64)
    yield line, {"radius": 0.2, "cell": [[1.0]]}
    lattice = torch.cartesian_prod(*[torch.arange(3, dtype=torch.float64)] * 3)
    for constant, offset in (0.1, 0.0), (0.7, 0.3), (3.3, -7.1):
        cell = torch.eye(3, dtype=torch.float64) * 3 * constant
        yield lattice * constant + offset, {"radius": constant, "cell": cell}


def built(mesh):
    results = []
    for pos, options in cases():
        distances_only = options.pop("distances_only", False)
        cuts = [0, *[len(pos) // 3] * (mesh.size - 1), len(pos)]  # the middle ranks bring nothing
        mine = slice(*cuts[mesh.rank : mesh.rank + 2])
        shares = {name: v[mine] if name == "batch" else v for name, v in options.items()}
        graph = gs.DistGraph.from_points(pos[mine].to(mesh.device), **shares)
        at = gs.dist_gather(pos[mine].to(mesh.device), graph.node_ids)
        exact(at, graph.shard(pos))
        ends = [gs.dist_gather(graph.node_ids, plan) for plan in (graph.dst, graph.src)]
        rows = torch.column_stack([*ends, graph.unit_shifts.long()])
        ids = gs.comm.all_gather(graph.edge_ids)
        exact(ids.sort().values, torch.arange(graph.num_edges))
        results.append(gs.comm.all_gather(rows)[ids.argsort()].tolist())
        want, cells = all_pairs(pos, **options), cells_of(pos, **options)[0]
        close(graph.shifts, (graph.unit_shifts[:, None] @ cells.to(at)[ends[0]])[:, 0])
        if "k" not in options:
            assert sorted((u, v, *(-n for n in ns)) for v, u, *ns in results[-1]) == want
        if distances_only:
            lengths = [
                sorted((pos[u] - pos[v] + pos.new_tensor(n) @ cells[v]).norm() for v, u, *n in e)
                for e in (results[-1], want)
            ]
            close(*lengths)
        else:
            assert sorted(map(tuple, results[-1])) == want, options
    return results


def test_edges_are_those_of_a_loop_and_their_ids_the_same_at_any_rank_count(pool):
    assert pool.run(built, 3)[0] == pool.run(built, 1)[0]


def placed(mesh):
    torch.manual_seed(mesh.rank)
    graph = gs.DistGraph.from_points(torch.rand(4000, 3), k=8)
    with gs.profile() as profile:
        gs.dist_gather(graph.node_ids, graph.src)
    return len(graph.node_ids), sum(record.rows_sent for record in profile.records)


def test_near_points_share_a_rank(pool):
    for nodes, sent in pool.run(placed, 3):
        assert 3700 < nodes < 4300 and sent < 1000


def peak_of_equal_points(mesh, count):
    pos = torch.zeros(count // mesh.size, 3)
    tracemalloc.start()  # which sees NumPy's arrays
    graph = gs.DistGraph.from_points(pos, k=8, cell=torch.eye(3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert graph.num_edges == 8 * count and (gs.dist_gather(graph.node_ids, graph.src) <= 8).all()
    return peak


def test_equal_points_take_memory_in_proportion_to_their_number(pool):
    _, few, many = (max(pool.run(peak_of_equal_points, 3, count)) for count in (30, 1500, 6000))
    assert many < 5 * few and many < 32 << 20


def bad_input(mesh):
    pos = torch.rand(3, 3)
    spoiled = pos.index_fill(0, torch.tensor(1), torch.nan) if mesh.rank == 1 else pos
    for given, options, message in [
        (spoiled, {"k": 1}, r"without NaN, but pos\[1\]"),
        (pos, {}, "a radius, a k or both"),
        (pos, {"k": 1, "pbc": True}, "needs a cell"),
        (pos, {"k": 1, "cell": torch.eye(3), "pbc": (True, False)}, "pbc must be one boolean"),
        (pos, {"k": 1, "cell": torch.eye(3), "pbc": (4.0, 4.0, 4.0)}, "only True and False"),
        (pos, {"k": 1, "cell": torch.eye(3) * torch.nan}, "finite"),
        (pos, {"k": 1, "cell": torch.eye(3).expand(2, 3, 3)}, "2 samples needs batch"),
        (pos, {"k": 9}, "at least 10 points, but there are 9"),
        (pos, {"k": 2, "batch": torch.tensor([0, 0, 4 * (mesh.rank == 0)])}, "sample 4 has fewer"),
        (pos, {"radius": -1.0}, "radius must be finite"),
        (pos, {"k": 0}, "k must be 1 or more"),
        (pos, {"radius": 1.0, "cell": torch.ones(3)}, r"cell must have the shape \[3, 3\]"),
        (pos, {"radius": 1.0, "cell": torch.ones(3, 3)}, "independent vectors"),
        (pos, {"radius": 1e3, "cell": torch.eye(3)}, "check their units"),
        (pos, {"k": 1, "batch": torch.zeros(2 + mesh.rank).long()}, "an entry for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            gs.DistGraph.from_points(given, **options)
    with pytest.raises(IndexError, match="give each sample its cell"):
        batch = torch.full((3,), mesh.rank)
        gs.DistGraph.from_points(pos, k=1, batch=batch, cell=torch.eye(3).expand(2, 3, 3))
    with pytest.raises(TypeError, match="nested lists of numbers"):
        gs.DistGraph.from_points(pos, k=1, cell="cubic")
    assert gs.DistGraph.from_points(pos, k=8).num_edges == 72


def test_bad_input_raises_on_all_ranks(pool):
    pool.run(bad_input, 3)
