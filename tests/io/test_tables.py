"""Edge tables and node tables: joined by id, with any ids, in memory and on disk."""

import dataclasses
import gzip
import itertools
import os
import random
import subprocess
import sys
import zipfile

import duckdb
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch
from reference import exact
from test_shards import SAMPLE, STORED, assert_holds

import gnnscatter as gs
from gnnscatter.io import _disk, _limits
from gnnscatter.io.formats import _text

EDGES = "Source,Target,Weight\noak,elm,3\nelm,ash,1\n"
NODES = "id,label,split,a,b\nfir,,,7,8\nelm,tall,test,3,4\noak,wide,train,5,6\nash,tall,val,1,2\n"


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if isinstance(content, dict):
            duckdb.from_df(pd.DataFrame(content)).write_parquet(str(path))
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def named(data):
    ids = data.original_ids.tolist()
    return [(ids[u], ids[v]) for u, v in data.edge_index.T.tolist()]


def test_a_node_table_does_not_drop_the_files_own_node_data(file, tmp_path):
    graph = tmp_path / "g.npz"
    np.savez(graph, edge_index=[[0], [1]], x=[[1.0], [2.0]], y=[0, 1])
    features = file("features.csv", "id,f\n0,5\n1,6\n")
    with pytest.raises(ValueError, match="but lacks y;"):
        gs.read_graph(graph, node_data=features)
    with pytest.raises(ValueError, match="but lacks y;"):
        gs.io.partition_file(graph, tmp_path / "shards", 2, node_data=features)
    both = gs.read_graph(graph, node_data=file("both.csv", "id,f,label\n0,5,1\n1,6,0\n"))
    assert (both.x.tolist(), both.y.tolist()) == ([[5], [6]], [1, 0])
    np.savez(tmp_path / "n.npz", x=[[5.0], [6.0]])
    kept = gs.read_graph(graph, node_data=tmp_path / "n.npz")
    assert (kept.x.tolist(), kept.y.tolist()) == ([[5], [6]], [0, 1])


@pytest.mark.parametrize(
    ("content", "edges"),
    [
        (EDGES, [("oak", "elm"), ("elm", "ash")]),
        ("-7,18446744073709551615\n", [(-7, 2**64 - 1)]),
        ("a,b\n-7,9\n9,18446744073709551615\n", [(-7, 9), (9, 2**64 - 1)]),
        ("-7 5\n5 -9\n", [(-7, 5), (5, -9)]),
        ("# friends\nann bob\nbob cy\n", [("ann", "bob"), ("bob", "cy")]),
        ("n1\tn2\nn3\tn4\n", [("n1", "n2"), ("n3", "n4")]),
        (
            "from;to\n#cats;New York 1\n\n# a comment\n007;7\nx;7\n",
            [("#cats", "New York 1"), ("007", "7"), ("x", "7")],
        ),
        ('src,dst\n"a, b",NA\nü,1.50\n', [("a, b", "NA"), ("ü", "1.50")]),
        ("citing,cited,score\nx,y,1\nz,w,2\n", [("x", "y"), ("z", "w")]),
        ("#a,b\nfrom,to\nb,c\n", [("#a", "b"), ("from", "to"), ("b", "c")]),
        ("0,1\n1,x\n", [("0", "1"), ("1", "x")]),
    ],
)
def test_any_ids_are_relabelled(file, content, edges):
    data = gs.read_graph(file("g.csv", content), relabel=True)
    assert named(data) == edges
    assert data.original_ids.tolist() == sorted({end for edge in edges for end in edge})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("citing,cited\nx,y\n", "header or an edge"),
        ("0,1\n1,\n", "target must be given"),
        ("0,1\n1,NaN\n", "one is 'NaN'"),
        ("0,1\n1.23457E+17,2\n", "rounded"),
        ("src,dst\nMüller,x\n".encode("latin-1"), "UTF-8"),
        (f"src,dst\n{'x' * 2000},y\n", "at most 1024 bytes"),
    ],
)
def test_doubtful_ids_are_refused(file, content, cause):
    with pytest.raises(ValueError, match=cause):
        gs.read_graph(file("g.csv", content), relabel=True)


FRAME = {
    "b": [8, 4, 6, 2], "ID": ["fir", "elm", "oak", "ash"], "label": [None, "tall", "wide", "tall"],
    "split": [None, "test", "train", "val"],
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("n.csv", NODES, {}),
        (
            "n.csv.gz",
            gzip.compress(f"\ufeffTrees\n\n{NODES}".replace(",", ";").replace("5", "5,0").encode()),
            {},
        ),
        ("n.csv", "".join(f"{i or ''},{row}\n" for i, row in enumerate(NODES.split())), {}),
        (
            "n.tsv",
            NODES.replace(",", "\t").replace("id\t", "tree\t").replace("label", "y"),
            {"id": "tree", "label": "y"},
        ),
        ("n.parquet", {"a": [7.0, 3, 5, 1], **FRAME}, {}),
        ("n[1].parquet", {**FRAME, "v": [[7.0], [3], [5], [1]]}, {"features": ["v", "b"]}),
    ],
    ids=range(6),
)
def test_a_node_table_is_joined_by_id(file, name, content, columns):
    nodes = {"node_data": file(name, content), "node_columns": gs.io.NodeColumns(**columns)}
    parquet = file("e.parquet", {"to": ["elm", "ash"], "from": ["oak", "elm"], "weight": [3, 1]})
    for edges in file("e.csv", EDGES), parquet:
        data = gs.read_graph(edges, **nodes)
        assert data.original_ids.tolist() == ["ash", "elm", "fir", "oak"] and data.num_nodes == 4
        assert named(data) == [("oak", "elm"), ("elm", "ash")]
        assert data.edge_weight.tolist() == [3, 1] and data.x.tolist() == [
            [1, 2],
            [3, 4],
            [7, 8],
            [5, 6],
        ]
        assert data.y.tolist() == [0, 0, -1, 1] and data.label_names == ("tall", "wide")
        assert [s.tolist() for s in (data.train_idx, data.val_idx, data.test_idx)] == [
            [3],
            [0],
            [1],
        ]


def test_numbers_as_ids_and_labels(file):
    edges = file("e.csv", "10,30\n30,20\n")
    data = gs.read_graph(edges, node_data=file("n.csv", "id,label,f\n30,2.0,3\n10,NA,1\n20,0,2\n"))
    exact([data.original_ids, data.y], [torch.tensor([10, 20, 30]), torch.tensor([-1, 0, 2])])
    assert data.label_names is data.train_idx is None and data.x.tolist() == [[1], [2], [3]]
    with pytest.warns(UserWarning, match=r"\['note'\] hold no plain numbers"):
        table = file("n.csv", "id,label,note\n030,9000,x\n010,-1,y\n020,9000,z\n")
        data = gs.read_graph(edges, node_data=table)
    assert named(data) == [("010", "030"), ("030", "020")] and data.x is None
    assert (data.y.tolist(), data.label_names) == ([0, 1, 1], ("-1", "9000"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("fir,", "elm,", "'elm' is in rows 2 and 3"),
        ("ash,", "yew,", "'ash' of edge 2 has none"),
        ("id,", "key,", "one column named 'id'.*--id-column"),
        ("test", "exam", "line 3: split must be.*'exam'"),
        ("5,6", "5,", "line 4: b must be a finite.*missing"),
        ("5,6", "five,6", "line 4: a must be a finite.*'five'"),
        ("a,b", "label,b", "one column named 'label', but has 2"),
    ],
)
def test_a_broken_node_table_names_the_fault(file, old, new, cause):
    with pytest.raises(ValueError, match=cause):
        gs.read_graph(file("e.csv", EDGES), node_data=file("n.csv", NODES.replace(old, new)))


def test_what_a_spreadsheet_may_have_done_is_loud(file):
    def read(content):
        return gs.read_graph(file("e.csv", EDGES), node_data=file("n.csv", content))

    with pytest.raises(ValueError, match=r"line 2: a must have the file's decimal comma.*1\.401"):
        read(NODES.replace(",", "\t").replace("7\t8", "1.401\t8,5"))


def test_arrays_follow_relabelled_ids(file, tmp_path):
    def read(**arrays):
        np.savez(tmp_path / "n.npz", **arrays)
        return gs.read_graph(
            file("e.csv", "10,30\n30,20\n"), relabel=True, node_data=tmp_path / "n.npz"
        )

    data = read(x=np.arange(31.0), train_idx=[30, 5])
    assert (data.x.tolist(), data.train_idx.tolist()) == ([10, 20, 30], [2])
    assert read(id=[30, 10, 20], y=[3, 1, 2]).y.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="no array id"):
        read(y=[3, 1, 2])
    with pytest.raises(ValueError, match="30 has none"):
        read(y=np.arange(25))


def test_further_formats(file, tmp_path):
    def contents(path, **options):
        data = gs.read_graph(path, **options)
        fields = (data.edge_index, data.edge_weight, data.x, data.y)
        return data.num_nodes, *(each.tolist() for each in fields if each is not None)

    edges, x, y = [[0, 1, 1], [1, 0, 2]], [[1.0], [0.0], [3.0]], [1, 0, 1]
    for array in np.array(edges), np.array(edges, ">u2").T:
        np.save(tmp_path / "e.npy", array)
        assert contents(tmp_path / "e.npy") == (3, edges)
    assert contents(tmp_path / "e.npy", num_nodes=5) == (5, edges)
    with pytest.raises(ValueError, match="num_nodes must be at least 3"):
        contents(tmp_path / "e.npy", num_nodes=2)
    np.save(tmp_path / "e.npy", [[0, 1], [2, 3]])
    with pytest.raises(ValueError, match="and not both"):
        contents(tmp_path / "e.npy")
    roads = "c roads\np sp 3 2\nc arcs\na 1 2 5\na 2 3 7\n"
    assert contents(file("g.gr", roads)) == (3, [[0, 1], [1, 2]], [5, 7])
    with pytest.raises(ValueError, match="declares 2 arcs, but there are 1"):
        contents(file("g.gr", roads[:-8]))
    with zipfile.ZipFile(tmp_path / "g.zip", "w") as archive:
        archive.writestr("data/g.gr", roads), archive.writestr("__MACOSX/._g.gr", "")
    assert contents(tmp_path / "g.zip")[0] == 3
    masks = {"train_masks": np.eye(3, dtype=bool)[1:]}
    np.savez(tmp_path / "h.npz", edges=np.array(edges).T, node_features=x, node_labels=y, **masks)
    assert contents(tmp_path / "h.npz") == (3, edges, x, y)
    assert gs.read_graph(tmp_path / "h.npz").train_idx.tolist() == [1]
    matrices = {
        "adj": scipy.sparse.csr_array((np.ones(3), edges), (3, 3)),
        "attr": scipy.sparse.csr_array(x),
    }
    parts = {
        f"{n}_{p}": getattr(m, p)
        for n, m in matrices.items()
        for p in ("data", "indices", "indptr", "shape")
    }
    np.savez(tmp_path / "b.npz", labels=y, idx_to_node={0: "pickled"}, **parts)
    assert contents(tmp_path / "b.npz") == (3, edges, x, y)
    (tmp_path / "tu").mkdir()
    for name, text in {
        "A": "1, 2\n2, 1\n2, 3",
        "graph_indicator": "1\n1\n2",
        "node_labels": "1\n0\n1",
        "node_attributes": "1\n0\n3",
    }.items():
        file(f"tu/DS_{name}.txt", text)
    assert contents(tmp_path / "tu") == (3, edges, x, y)
    assert gs.read_graph(tmp_path / "tu").batch.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a|b|joined:LONG\n1|2|1300000000000\n", None),
        ("u,v,day\n1,2,3\n", None),
        ("u,v,edge_category\n1,2,3\n", None),
        ("1 2 1100000000\n", "a time"),
        ("1,2,20240131\n", "a time"),
        ("id,target\n0,171\n1,8089\n2,85\n", "table of labels"),
        ("node,community\n0,1\n", "table of labels"),
        ("3 3 2\n1 2 5\n2 3 7\n", "a matrix's size"),
    ],
)
def test_a_time_is_no_weight_and_labels_are_no_graph(file, content, cause):
    if cause is None:
        assert gs.read_graph(file("g.txt", content)).edge_weight is None
        return
    with pytest.raises(ValueError, match=f"{cause}.*columns"):
        gs.read_graph(file("g.txt", content))
    assert gs.read_graph(file("g.txt", content), columns=(0, 1)).edge_weight is None


@pytest.mark.slow
def test_no_flipped_bit_loses_an_array(file, tmp_path):
    np.savez(tmp_path / "g.npz", edge_index=[[0], [1]], x=[[1.0], [2.0]], y=[0, 1])
    whole, want = (tmp_path / "g.npz").read_bytes(), gs.read_graph(tmp_path / "g.npz")
    for place in range(whole.index(b"PK\1\2"), len(whole)):
        for bit in 0, 3, 7:
            flipped = bytearray(whole)
            flipped[place] ^= 1 << bit
            try:
                got = gs.read_graph(file("g.npz", bytes(flipped)))
            except ValueError:
                continue
            exact(dataclasses.astuple(got), dataclasses.astuple(want))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [15, pytest.param(400, marks=pytest.mark.slow)])
def test_mangled_tables_are_read_or_explained(file, count):
    pieces, rng = [*'\n\t ,;"#%-.019ex\f\xa0|', "", "9" * 25, "nan", "True"], random.Random(0)

    def mangled(content):
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content))
            content = content[:at] + rng.choice(pieces) + content[at + rng.randint(0, 2) :]
        return content

    for _ in range(count):
        for name, edges, options in (
            ("e.csv", mangled(EDGES), {"relabel": True}),
            ("e.csv", mangled("ann bob\nbob cy\n1 2\n"), {"relabel": True}),
            ("e.gr", mangled("c roads\np sp 3 2\na 1 2 5\na 2 3 7\n"), {}),
            ("e.csv", EDGES, {"node_data": file("n.csv", mangled(NODES))}),
        ):
            try:
                data = gs.read_graph(path := file(name, edges), **options)
            except ValueError as error:
                assert str(path.parent) in str(error), edges
            else:
                assert (data.edge_index < data.num_nodes).all()
                assert data.x is None or len(data.x) == data.num_nodes


CAPPED = """
import resource, sys
from gnnscatter_apps.cli import main
import duckdb, pandas, gnnscatter
used = int(open("/proc/self/statm").read().split()[0]) * 4096
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40,) * 2)
for line in sys.stdin:
    print(main(line.split()), file=sys.stderr, flush=True)
"""


@pytest.mark.slow
def test_no_small_file_exhausts_memory_or_time(file, tmp_path):
    header = ",".join(["src", "dst", *(f"label{n}type" for n in range(2000))])
    shape = f"%%MatrixMarket matrix coordinate pattern general\n9 9 {10**8}\n1 1\n"
    cases = {
        "far.txt": ("0 99999999\n", "--relabel"),
        "wide.csv": (header + "\n" + "0,1\n" * 200_000, "far fewer"),
        "long.csv": ("a" + " #" * 3_000_000 + '"\n0,1\n', "limit"),
        "rows.txt.gz": (gzip.compress(b"0 1\n" * (1 << 20)) * 500, "unpack it first"),
        "empty.txt.gz": (gzip.compress(b"\n" * (1 << 22)) * 500, "limit"),
        "line.txt.gz": (gzip.compress(b"7" * (1 << 22)) * 500, "limit"),
        "many.mtx": (shape, "free memory"),
    }
    lines = [
        f"partition {file(name, content)} --parts 2 --out {tmp_path}/out"
        for name, (content, _) in cases.items()
    ]
    lines += [f"partition {tmp_path}/far.txt --num-nodes {10**8} --parts 2 --out {tmp_path}/out"]
    lines += [f"train {tmp_path}/far.txt --device cpu"]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], input="\n".join(lines), text=True, capture_output=True
    )
    reports = done.stderr.split("\n1\n")
    assert done.returncode == 0 and len(reports) == len(lines) + 1, done.stderr
    for report, cause in zip(
        reports,
        [*(cause for _, cause in cases.values()), "free memory", "no features"],
        strict=False,
    ):
        assert cause in report


def test_a_cgroups_limit_counts(tmp_path, monkeypatch):
    for name in "memory.max", "memory/memory.limit_in_bytes":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1000\n")
    assert _limits.usable_memory() > 0
    monkeypatch.setattr(_limits, "_CGROUPS", tmp_path)
    assert _limits.usable_memory() == 0


def _same_graph(mesh, folders, data):
    for folder in folders:
        shard = gs.io.load_shard(folder)
        assert (
            shard.original_ids.tolist() == data.original_ids[shard.graph.node_ids.tolist()].tolist()
        )
        assert (shard.label_names, shard.feature_names) == (data.label_names, data.feature_names)
        _regrouped(mesh, folder, dataclasses.replace(data, original_ids=None))


def test_files_become_the_same_shards_on_disk_and_load_at_any_rank_count(
    pool, file, tmp_path, monkeypatch
):
    monkeypatch.setattr(_disk, "_BLOCK_BYTES", 200)
    rng = np.random.default_rng(0)
    names, ends = np.array([f"n{n * 7 % 40}" for n in range(40)]), rng.integers(37, size=(2, 150))
    edges = file("e.parquet", {"src": names[ends[0]], "dst": names[ends[1]], "w": rng.random(150)})
    table = {"id": names, "f": rng.random(40), "label": rng.choice(["a", "b"], 40)}
    table |= {"split": rng.choice(["train", "test"], 40), "part": np.arange(40) % 4}
    options = {"node_data": file("n.parquet", table), "undirected": True}
    options["node_columns"] = gs.io.NodeColumns(features=["f"])
    data, folders = gs.read_graph(edges, **options), []
    for way, parts in ("balanced", 2), ("metis", 5), ("streaming", 3), ("even", 1):
        folders.append(tmp_path / way)
        made = gs.io.partition_file(edges, folders[-1], parts, way, **options)
        assert made == gs.io.write_shards(data, tmp_path / "whole", parts, way)
        assert sorted(os.listdir(folders[-1])) == sorted(os.listdir(tmp_path / "whole"))
    options["node_columns"] = gs.io.NodeColumns(owner="part")
    assert gs.io.partition_file(edges, tmp_path / "owned", 4, **options).nodes == (10,) * 4
    with pytest.raises(IndexError, match="owners must be at least 0 and less than 3"):
        gs.io.partition_file(edges, tmp_path / "owned", 3, **options)
    pool.run(_same_graph, 3, [*folders, tmp_path / "owned"], data)
    assert not list(tmp_path.glob(".gnnscatter*"))


# Node 1 has no edge, so a table that is off by one would still have a row for each end.
FROM_ONE = {
    "g.mtx": "%%MatrixMarket matrix coordinate pattern symmetric\n4 4 2\n3 2\n4 3\n",
    "g.graph": "4 2\n\n3\n2 4\n3\n",
    "g.gr": "p sp 4 4\na 2 3 1\na 3 2 1\na 3 4 1\na 4 3 1\n",
}


@pytest.mark.parametrize("name", FROM_ONE)
def test_a_node_table_has_the_ids_of_a_file_that_counts_from_one(file, name):
    path = file(name, FROM_ONE[name])
    data = gs.read_graph(path, node_data=file("n.csv", "id,f\n4,40\n1,10\n3,30\n2,20\n"))
    assert data.original_ids.tolist() == [1, 2, 3, 4]
    pairs = sorted(data.x[data.edge_index.T, 0].tolist())
    assert pairs == [[20, 30], [30, 20], [30, 40], [40, 30]]
    for ids in range(4), range(5), range(2, 5):
        table = file("n.csv", "id,f\n" + "".join(f"{n},7\n" for n in ids))
        with pytest.raises(ValueError, match="names its nodes 1 to 4"):
            gs.read_graph(path, node_data=table)


def test_numbered_formats_become_the_same_shards_on_disk(file, tmp_path, monkeypatch):
    monkeypatch.setattr(_disk, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(_text, "_BLOCK", 100)
    rng = np.random.default_rng(0)
    matrix = rng.integers(1, 9, (20, 20)) * (rng.random((20, 20)) < 0.2)
    lower = np.tril(matrix, -1)
    matrices = {"general": matrix, "symmetric": lower + lower.T, "skew-symmetric": lower - lower.T}
    paths = {}
    for (symmetry, dense), layout in itertools.product(matrices.items(), ("array", "coordinate")):
        paths[path := tmp_path / f"{symmetry}-{layout}.mtx"] = dense
        given = dense if layout == "array" else scipy.sparse.coo_array(dense)
        scipy.io.mmwrite(path, given, symmetry=symmetry)
    lines = (" ".join(f"{v + 1} {row[v]}" for v in row.nonzero()[0]) for row in lower + lower.T)
    metis = f"20 {np.count_nonzero(lower)} 1\n" + "\n".join(lines) + "\n"
    paths[file("g.graph", metis)] = lower + lower.T
    arcs = [f"a {u + 1} {v + 1} {matrix[u, v]}\n" for u, v in np.argwhere(matrix)]
    paths[file("g.gr", f"p sp 20 {len(arcs)}\n{''.join(arcs)}")] = matrix
    for path, dense in paths.items():
        data = gs.read_graph(path)
        read = scipy.sparse.coo_array((data.edge_weight, data.edge_index.numpy()), (20, 20))
        assert np.array_equal(read.toarray(), dense), path
        for undirected in False, True:
            data = gs.read_graph(path, undirected=undirected)
            gs.io.write_shards(data, tmp_path / "whole", 3, "balanced")
            gs.io.partition_file(path, tmp_path / "disk", 3, "balanced", undirected=undirected)
            # The name of a part has a hash of its contents.
            assert sorted(os.listdir(tmp_path / "disk")) == sorted(os.listdir(tmp_path / "whole"))
    broken = {
        "line 3.*node 2 lists 3 and not the reverse": file("g.graph", "3 2\n2\n1 3\n1\n"),
        "line 5.*both 2 3 and 3 2": file("g.mtx", FROM_ONE["g.mtx"].replace("4 2", "4 3") + "2 3"),
    }
    for cause, path in broken.items():
        with pytest.raises(ValueError, match=cause):
            gs.io.partition_file(path, tmp_path / "none", 2, "even")


def _regrouped(mesh, folder, data):
    shard = gs.io.load_shard(folder)
    shard = (
        shard if data.original_ids is not None else dataclasses.replace(shard, original_ids=None)
    )
    order = {n: getattr(data, n) for n in ("train_idx", "val_idx", "test_idx")}
    for name, split in order.items():  # a split keeps its order within a part only
        if split is not None:
            mine = shard.graph.node_ids[getattr(shard, name)].cpu()
            assert sorted(gs.comm.all_gather(mine).tolist()) == sorted(split.tolist())
    assert_holds(*(dataclasses.replace(each, **dict.fromkeys(order)) for each in (shard, data)))


@pytest.mark.parametrize("ranks", [1, 3])
def test_version_1_and_bipartite_shards_load_at_any_rank_count(pool, tmp_path, ranks):
    pool.run(_regrouped, ranks, SAMPLE, STORED)
    edges = torch.randint(9, (2, 40), generator=torch.Generator().manual_seed(0))
    data = gs.io.GraphData(edges, (9, 12), y=torch.arange(12), src_original_ids=torch.arange(9) * 2)
    gs.io.write_shards(data, tmp_path, 4, "streaming")
    pool.run(_regrouped, ranks, tmp_path, data)


@pytest.mark.slow
def test_streaming_finds_shuffled_communities(tmp_path):
    generator = torch.Generator().manual_seed(0)
    edges = torch.randint(500, (2, 16000), generator=generator) + 500 * (torch.arange(16000) % 4)
    data = gs.io.GraphData(torch.randperm(2000, generator=generator)[edges], 2000)
    made = gs.io.write_shards(data, tmp_path, 4, "streaming")
    assert sum(made.cut) < 800 and made.balance < 1.04
