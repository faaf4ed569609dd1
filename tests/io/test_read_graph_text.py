"""Edge lists, Matrix Market and METIS files."""

import bz2
import gzip
import lzma
import random
import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

import gnnscatter as gs
from gnnscatter.io.formats import _text

EDGES, WEIGHTS = [[0, 7, 1200], [7, 3, 0]], [0.5, -1250.25, 2.0]
MTX = "%%MatrixMarket matrix coordinate"


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="graph.txt", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return gs.read_graph(path, **options)

    return write_and_read


@pytest.fixture(params=[2**22, 5], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(_text, "_BLOCK", request.param)


def contents(data):
    assert data.edge_index.dtype == torch.int64 and data.edge_index.is_contiguous()
    weights = None if data.edge_weight is None else data.edge_weight.tolist()
    return data.edge_index.tolist(), data.num_nodes, weights


UNWEIGHTED = {
    "spaces, no last newline": "0 7\n7 3\n1200 0",
    "SNAP": "# Nodes: 4 Edges: 3\r\n# FromNodeId\tToNodeId\r\n0\t7\r\n7 3\r\n1200\t0\r\n",
    "KONECT": "% asym unweighted\n% 3 4 4\n0 7 \n7\t3 \n1200 0 \n",
    "aligned": "\t0\t\t7\n\t7\t\t3\n\t1200\t0\n",
    "comments": "// a\n0 7 # first\n\n# 5 5\n  % 6 6\n7 3\n1200 0\n\n",
    "old Mac": "0,7\r7,3\r1200,0\r",
    "byte-order mark": "\ufeff0,7\n7,3\n1200,0\n",
    "Latin-1": "# Zürich\nStraße;Ort\n0;7\n7;3\n1200;0\n".encode("latin-1"),
    "any header": "paper id\tcited paper\n0\t7\n7\t3\n1200\t0\n",
    "swapped": "Target,Source\n7,0\n3,7\n0,1200\n",
    "swapped in a comment": "# dst src\n7 0\n3 7\n0 1200\n",
    "pandas index": ",a,b\n0,0,7\n1,7,3\n2,1200,0\n",
    "pandas default names": ",0,1\n0,0,7\n1,7,3\n2,1200,0\n",
    "time in a comment": "# u v timestamp\n0 7 91\n7 3 92\n1200 0 93\n",
    "no amounts": "src,dst,etype,created_at\n0,7,1,91\n7,3,1,92\n1200,0,2,93\n",
    "time": "src,dst,timestamp\n0,7,1700000000\n7,3,1700000001\n1200,0,1700000002\n",
    "notes": 'kind,from,to,note\ncites,0,7,"a, b"\ncites,7,3,\ncites,1200,0,no #1\n',
    "savetxt": "0.0e+00 7.0e+00\n7.0e+00 3.0e+00\n1.2e+03 0.0e+00\n",
    "empty cells": "2024 links,,\n,,\nfrom,to,\n0,7,\n,,\n7,3,,,\n1200,0\n",
}
WEIGHTED = {
    "commas": "0, 7, .5\n7, 3, -1250.25\n1200, 0, 2\n",
    "bars": "0|7|0.5\n7|3|-1.25025E3\n1200|0|+2\n",
    "quoted": '"u","v","w"\n"0","7","0.5"\n"7","3","-1250.25"\n"1200","0","2"\n',
    "decimal commas": "sep=;\nVon;Nach;Gewicht\n0;7;0,5\n7;3;\u22121250,25\n1200;0;2,000\n",
    "decimal commas and spaces": "0 7 0,5\n7 3 -1250,25\n1200 0 2\n",
    "KONECT with times": "% asym weighted\n0 7 .5 99\n7 3 -1250.25 99\n1200 0 2 99\n",
    "pandas default names and weights": ",0,1,2\n0,0,7,.5\n1,7,3,-1250.25\n2,1200,0,2\n",
    "letters": "a,b,c\n0,7,.5\n7,3,-1250.25\n1200,0,2\n",
    "a title": "Links of the survey\n0,7,.5\n7,3,-1250.25\n1200,0,2\n",
    "Gephi": "Id,Weight,Source,Target,Start\n0,.5,0,7,1\n1,-1250.25,7,3,1\n2,2,1200,0,1\n",
}


@pytest.mark.parametrize("name", [*UNWEIGHTED, *WEIGHTED])
def test_an_ordinary_edge_list_gives_the_clean_result(read, blocks, name):
    data = read((UNWEIGHTED | WEIGHTED)[name])
    assert contents(data) == (EDGES, 1201, WEIGHTS if name in WEIGHTED else None)
    assert data.x is data.y is data.train_idx is data.original_ids is None


@pytest.mark.parametrize("ending,module", [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compression(read, ending, module):
    packed = module.compress(f"{MTX} pattern general\n2 2 1\n1 2\n".encode())
    assert contents(read(packed, f"g.MTX.{ending}")) == ([[0], [1]], 2, None)
    for damaged in (packed[:-9], b"0 1\n1 2\n2 3\n3 4\n"):
        with pytest.raises(ValueError, match="damaged or cut short"):
            read(damaged, f"g.mtx.{ending}")


BROKEN = [
    ("g.txt", "", 1, "empty"),
    ("g.txt", "# a\n\n0 1\n# b\n1 x\n", 5, "target must be a whole number.*'x'"),
    ("g.txt", "0 1\n1\n", 2, "target.*missing"),
    ("g.txt", "0 1\n\n1 2 3\n", 3, "2 fields.*has 3"),
    ("g.txt", "0 1\n-1 2\n", 2, "source.*'-1'"),
    ("g.txt", "0 1\n1.5 2\n", 2, "source.*'1.5'"),
    ("g.txt", "0 1\ninf 2\n", 2, "source.*'inf'"),
    ("g.txt", f"0 1\n1 {2**63}\n", 2, "target.*2\\^63"),
    ("g.txt", f"0 1\n1 {10**30}\n", 2, "target.*2\\^63"),
    ("g.txt", "0 1\n1.23457E+17 2\n", 2, "2\\^53"),
    ("g.txt", f"0 1\n1 {10**12}\n2 3\n", 2, "limit.*relabel"),
    ("g.txt", "5\n0 1\n", 1, "source and a target"),
    ("g.txt", "O 1\n1 2\n", 1, "whole numbers.*'O 1'"),
    ("g.txt", "0 l\n1 2 3\n", 1, "whole numbers.*'0 l'"),
    ("g.txt", "a b\nn/a 1\n1 2\n", 2, "whole numbers"),
    ("g.txt", "ann bob\nbob cy\n", 2, "number the nodes"),
    ("g.txt", "0 1 5 99\n", 1, "ambiguous.*--columns"),
    ("g.csv", "id,a,b\n0,1,2\n", 1, "ambiguous"),
    ("g.csv", "LinkID,citing,cited\n0,1,2\n", 1, "ambiguous"),
    ("g.csv", "t,i,j\n0,1,2\n", 1, "ambiguous"),
    ("g.csv", "road,NodeA,NodeB\n0,1,2\n", 1, "ambiguous"),
    ("g.csv", "distance,citing,cited\n0,1,2\n", 1, "ambiguous"),
    ("g.txt", '"V1" "V2"\n"1" 5 7\n', 1, "2 columns, but the rows have 3.*row numbers"),
    ("g.txt", "   u  v\n0  5  7\n", 1, "2 columns, but the rows have 3.*row numbers"),
    ("g.csv", "a,b,cost\n0,1,NA\n1,2,3\n", 2, "weight.*'NA'"),
    ("g.csv", "target,a\n0,1\n", 1, "ambiguous"),
    ("g.csv", "src,dst,weight\n0,1,0,5\n", 2, "header names 3 columns"),
    ("g.csv", "src,dst,cost\n0,1,\n1,2,3\n", 2, "weight.*missing"),
    ("g.csv", "0,1\n#N/A,2\n", 2, "source.*#N/A"),
    ("g.csv", "0,1\n#DIV/0!,2\n", 2, "source.*#DIV"),
    ("g.csv", "0,1,1\n1,2,nan\n", 2, "finite.*nan"),
    ("g.csv", "0,1,1\n1,2,1e99\n", 2, "finite float32"),
    ("g.csv", "0;1;7\n1;2;1,234\n", 2, "decimals or thousands.*'1,234'"),
    ("g.csv", "0;1;7\n1;2;1.234,5\n", 2, "one kind of decimal mark"),
    ("g.csv", 'src,dst,note\n0,1,a\n1,2,"b\n2,3,c"\n', 3, "quoted field"),
    ("g.csv", "0,1\n".encode("utf-16"), 1, "UTF-8"),
    ("g.mtx", "1 2\n", 1, "must begin like"),
    ("g.mtx", f"{MTX} complex general\n1 1 0\n", 1, "field.*complex"),
    ("g.mtx", f"{MTX} real general\n% a\n2 2\n", 3, "rows columns entries"),
    ("g.mtx", f"{MTX} real symmetric\n2 3 0\n", 2, "square"),
    ("g.mtx", f"{MTX} pattern general\n2 2 2\n1 2\n0 1\n", 4, "row.*from 1 to 2.*'0'"),
    ("g.mtx", f"{MTX} pattern general\n2 2 1\n1 3\n", 3, "column.*'3'"),
    ("g.mtx", f"{MTX} real general\n2 2 1\n1 2.5\n", 3, "column.*'2.5'"),
    ("g.mtx", f"{MTX} real general\n2 2 1\n1 2\n", 3, "value.*missing"),
    ("g.mtx", f"{MTX} pattern general\n2 2 2\n1 2\n", 3, "ends after 1"),
    ("g.mtx", f"{MTX} pattern general\n2 2 1\n1 2\n2 1\n", 4, "there are more"),
    ("g.mtx", f"{MTX} pattern symmetric\n2 2 2\n2 1\n1 2\n", 4, "both 1 2 and 2 1"),
    ("g.mtx", f"{MTX} pattern general\n2 2 {10**13}\n1 2\n", 2, "limit.*edges"),
    ("g.mtx", f"{MTX} pattern general\n{10**9} {10**9} 1\n1 2\n", 2, "limit.*nodes"),
    ("g.mtx", "%%MatrixMarket matrix array real general\n9999999 9999999\n", 2, "limit"),
    ("g.graph", "% a\n2 -1\n", 2, "nodes edges"),
    ("g.graph", f"{10**12} 1\n2\n1\n", 1, "limit.*nodes"),
    ("g.graph", f"2 {10**12}\n2\n1\n", 1, "limit.*edges"),
    ("g.graph", "2 1 7\n2\n1\n", 1, "fmt"),
    ("g.graph", "2 1\n2\n% a\n0\n", 4, "neighbour.*from 1 to 2.*'0'"),
    ("g.graph", "2 1\n2\nl\n", 3, "neighbour.*'l'"),
    ("g.graph", "2 1 1\n2 5\n1\n", 3, "2 for each neighbour"),
    ("g.graph", "3 1\n2\n3\n2\n", 2, "node 1 lists 2 and not the reverse"),
    ("g.graph", "2 2\n2\n1\n", 1, "lists 2"),
    ("g.graph", "3 2\n2\n1 3\n", 3, "ends after 2"),
    ("g.graph", "2 1\n2\n1\n\n1\n", 5, "more lines"),
]


@pytest.mark.parametrize("name,content,line,cause", BROKEN)
def test_a_broken_file_gets_the_line_and_the_cause(read, blocks, name, content, line, cause):
    with pytest.raises(ValueError, match=f"{name}, line {line}: .*{cause}"):
        read(content, name)


def test_an_endless_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(_text, "MAX_LINE", 100)
    with pytest.raises(ValueError, match="line 2: the limit for a line"):
        read("# a\n" + "1 " * 100)


def test_more_than_the_machines_memory_is_refused(read, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 100)
    with pytest.raises(ValueError, match=r"line 2: the limit.*memory, but 1,000 edges"):
        read(f"{MTX} pattern general\n2 2 1000\n", "g.mtx")
    with pytest.raises(ValueError, match=r"the limit.*memory, but the rows up to here"):
        read("0 1\n" * 1000)


def test_columns_settle_an_ambiguous_file(read):
    table = "cost;b;a;size\n0.5;7;0;1\n-1250.25;3;7;\n2;0;1200;1\n"
    assert contents(read(table, columns=("a", "b", "cost"))) == (EDGES, 1201, WEIGHTS)
    assert contents(read(table, columns=[2, 1])) == (EDGES, 1201, None)
    assert contents(read("x\t\t0\t1\ny\t5\t1\t2\n", columns=(2, 3)))[0] == [[0, 1], [1, 2]]
    assert contents(read("u v\n1 5 7\n", columns=(1, 2))) == ([[5], [7]], 8, None)
    for columns in [("a", "c"), (0, 4), (0, 0), (0,), (0, -1), "ab"]:
        with pytest.raises(ValueError, match="columns must"):
            read(table, columns=columns)
    with pytest.raises(ValueError, match="apply to edge lists"):
        read("2 1\n2\n1\n", "g.graph", relabel=True)


def test_relabel_keeps_the_files_ids_exactly(read, blocks):
    big = 2**63 - 1
    data = read(f"{big} 5\n\n5 {big - 1}\n# end\n", relabel=True)
    assert contents(data) == ([[2, 0], [0, 1]], 3, None)
    assert data.original_ids.tolist() == [5, big - 1, big]


def test_konect_kinds(read):
    symmetric = read("% sym positive\n1 2 5\n3 3 6\n")
    assert contents(symmetric) == ([[1, 3, 2], [2, 3, 1]], 4, [5, 6, 5])
    bipartite = "% bip unweighted\n1 9\n2 1\n"
    assert contents(read(bipartite)) == ([[1, 2], [9, 1]], (3, 10), None)
    data = read(bipartite, relabel=True)
    assert contents(data) == ([[0, 1], [1, 0]], (2, 2), None)
    assert (data.src_original_ids.tolist(), data.original_ids.tolist()) == ([1, 2], [1, 9])
    with pytest.raises(ValueError, match="bipartite"):
        read(bipartite, undirected=True)


def test_undirected_adds_only_missing_reverses(read):
    data = read("0 1 5\n1 0 6\n1 2 7\n2 2 8\n", undirected=True)
    assert contents(data) == ([[0, 1, 1, 2, 2], [1, 0, 2, 2, 1]], 3, [5, 6, 7, 8, 7])
    assert contents(read("source,target\n", undirected=True)) == ([[], []], 0, None)


def test_weights_have_torchs_default_dtype(read):
    assert read("0 1 0.1\n").edge_weight.dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert read("0 1 0.1\n").edge_weight.tolist() == [0.1]
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
def test_matrix_market_as_scipy_writes_it(tmp_path, symmetry, layout):
    a = np.random.default_rng(0).integers(-2, 3, (6, 6)) / 2
    a = {"general": a[:4], "symmetric": a + a.T, "skew-symmetric": a - a.T}[symmetry]
    scipy.io.mmwrite(tmp_path / "a.mtx", layout(a), symmetry=symmetry)
    data = gs.read_graph((tmp_path / "a.mtx").rename(tmp_path / "named like an edge list.txt"))
    assert data.num_nodes == ((4, 6) if symmetry == "general" else 6)
    got = sorted(zip(*data.edge_index.tolist(), data.edge_weight.tolist(), strict=True))
    assert got == [(i, j, a[i, j]) for i, j in zip(*a.nonzero(), strict=True)]


@pytest.mark.parametrize(
    "content,weights",
    [
        ("% a\r\n5 2\r\n 2 \r\n% b\r\n1\t4\r\n\r\n2\r\n\r\n\r\n", None),
        ("5 2\n2\n1 4\n\n2\n", None),
        ("5 2 1\n2 5\n1 5 4 7\n\n2 7\n\n", [5, 5, 7, 7]),
        ("5 2 010\n9 2\n9 1 4\n9\n9 2\n9", None),
        ("5 2 111 2\n1 8 9 2 5\n1 8 9 1 5 4 7\n1 8 9\n1 8 9 2 7\n1 8 9\n", [5, 5, 7, 7]),
    ],
)
def test_metis_file(read, blocks, content, weights):
    assert contents(read(content, "g.graph")) == ([[0, 1, 1, 3], [1, 0, 3, 1]], 5, weights)


@pytest.mark.filterwarnings("ignore:no weight")
def test_mangled_files_are_read_or_explained(read):
    samples = [
        ("g.csv", WEIGHTED["Gephi"]),
        ("g.csv", WEIGHTED["decimal commas"]),
        ("g.txt", WEIGHTED["KONECT with times"]),
        ("g.mtx", f"{MTX} real symmetric\n3 3 2\n2 1 .5\n3 3 1\n"),
        ("g.graph", "3 2 11\n1 2 5\n1 1 5 3 7\n1 2 7\n"),
    ]
    pieces = [*'\n\t ,;"#%-.019ex\f\xa0', "", "9" * 25, "nan", "True"]
    rng = random.Random(0)
    for name, content in samples * 60:
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content))
            content = content[:at] + rng.choice(pieces) + content[at + rng.randint(0, 2) :]
        try:
            data = read(content, name)
        except ValueError as error:
            assert re.search(r", line \d+: ", str(error)), content
        else:
            assert (torch.tensor(data.num_nodes) > data.edge_index.T).all(), content


@pytest.mark.parametrize(
    "name,nodes,edges",
    [
        ("4elt.graph", 15606, 91756),
        ("wiki-Vote.txt", 8298, 103689),
        ("LFAT5.mtx", 14, 46),
        ("chesapeake.mtx", 39, 340),
        ("email-Eu-core.csv", 1005, 25571),
    ],
)
def test_real_files(data, name, nodes, edges):
    path = data / "formats" / name
    graph = gs.read_graph(path)
    assert (graph.num_nodes, graph.edge_index.shape) == (nodes, (2, edges))
    if name.endswith("mtx"):
        matrix = scipy.io.mmread(path, spmatrix=False)
        assert graph.edge_index.tolist() == [matrix.row.tolist(), matrix.col.tolist()]
    elif not name.endswith("graph"):
        assert graph.edge_index.T.tolist() == np.loadtxt(path)[:, :2].tolist()
    if name == "wiki-Vote.txt":
        compact = gs.read_graph(path, relabel=True)
        assert compact.num_nodes == 7115
        assert torch.equal(compact.original_ids[compact.edge_index], graph.edge_index)
