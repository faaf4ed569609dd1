"""Tables as people and spreadsheets save them: each is read as it was meant, or refused."""

import gzip

import numpy as np
import pytest
import torch

import gnnscatter as gs

LABELS = "".join(f"{node} {node % 3}\n" for node in range(40))


@pytest.fixture
def read(tmp_path):
    def write_and_read(edges, nodes=None, saved_as="utf-8", named=None, **options):
        (tmp_path / "e.csv").write_bytes(edges.encode(saved_as))
        if nodes is not None:
            (tmp_path / "n.csv").write_bytes(nodes.encode(saved_as))
            options |= {"node_data": tmp_path / "n.csv"}
            options |= {"node_columns": gs.io.NodeColumns(**named or {})}
        return gs.read_graph(tmp_path / "e.csv", **options)

    return write_and_read


@pytest.mark.parametrize("relabel", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("amount,payer,payee\n50,1,2\n", "ambiguous which of the 3 columns"),
        ("betrag,zahler,empfaenger\n50,1,2\n", "ambiguous which of the 3 columns"),
        ("jahr,betrag,zahler,empfaenger\n7,50,1,2\n", "ambiguous which of the 4 columns"),
        ("0 1 1999\n1 2 2004\n", "line 1: .*1999.* a time"),
        ("# Nodes: 4 Edges: 5\n0 1\n", "line 1: the comment states 5 edges.*has 1"),
        ("% asym unweighted\n% 5 4 4\n0 1\n", "line 2: the comment states 5 edges"),
        ("3 3 2\n1 2 5\n2 3 7\n", "a matrix's size"),
        ("source;target;weight\n0;1;950\n1;2;1.400\n", "line 3: .*decimals or thousands"),
        pytest.param(LABELS, "table of labels", id="labels"),
    ],
)
def test_a_doubtful_edge_list_is_refused(read, content, cause, relabel):
    with pytest.raises(ValueError, match=cause):
        read(content, relabel=relabel)


def test_columns_settle_the_doubt(read):
    data = read("amount,payer,payee\n50,1,2\n", columns=("payer", "payee", "amount"))
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[1], [2]], [50])
    assert read("0 1 1999\n", columns=(0, 1, 2)).edge_weight.tolist() == [1999]
    assert read(LABELS, columns=(0, 1)).edge_index.shape == (2, 40)


@pytest.mark.parametrize("further", ["is_fraud", "step", "step,amount,is_fraud", "cost,length"])
def test_a_column_that_nothing_names_the_weight_is_left_out(read, further):
    with pytest.warns(UserWarning, match=f"no weight.*{further.split(',')[0]}"):
        data = read(f"source,target,{further}\n4,2{',1' * len(further.split(','))}\n")
    assert data.edge_index.tolist() == [[4], [2]] and data.edge_weight is None


@pytest.mark.parametrize(
    "header", ["source,target,amount,time", "user,item,rating,timestamp", "from,to,weight,step"]
)
def test_a_name_makes_the_weight(read, header):
    assert read(f"{header}\n4,2,5,9\n").edge_weight.tolist() == [5]


@pytest.mark.parametrize("separator", ";,\t")
def test_a_point_in_an_id_may_group_thousands(read, separator):
    content = "1.000;2.000\n5;1.000\n".replace(";", separator)
    with pytest.raises(ValueError, match=r"line 1: .*decimals or thousands.*'1\.000'"):
        read(content)
    assert read(content, relabel=True).original_ids.tolist() == ["1.000", "2.000", "5"]
    decimals = "1.000;2.000\n0.000;1.000\n".replace(";", separator)
    assert read(decimals).edge_index.tolist() == [[1, 0], [2, 1]]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_an_encoding_is_named(read, encoding):
    mark = "\ufeff" * (encoding == "utf-16-le")
    files = f"{mark}from\tto\r\nJörg\tZoë\r\n", f"{mark}id\tlabel\r\nZoë\tsüß\r\nJörg\therb\r\n"
    with pytest.raises(ValueError, match="--encoding"):
        read(*files, saved_as=encoding)
    data = read(*files, saved_as=encoding, encoding=encoding)
    assert (data.original_ids.tolist(), data.label_names) == (["Jörg", "Zoë"], ("herb", "süß"))
    assert (data.edge_index.tolist(), data.y.tolist()) == ([[0], [1]], [0, 1])


def test_a_wrong_encoding_is_explained(read, tmp_path):
    with pytest.raises(ValueError, match="text encodings, but is 'ansi-ish'"):
        read("0,1\n", encoding="ansi-ish")
    with pytest.raises(ValueError, match=r"e\.csv: the encoding utf-16 must fit"):
        read("0,1\n", encoding="utf-16")
    (tmp_path / "e.gz").write_bytes(gzip.compress("0\t1\n".encode("utf-16")))
    made = gs.io.partition_file(tmp_path / "e.gz", tmp_path / "s", 1, "even", encoding="utf-16")
    assert made.edges == (1,)


def labelled(read, labels, separator=",", **named):
    rows = "".join(f"{node}{separator}{label}\n" for node, label in enumerate(labels))
    data = read("0,1\n", f"id{separator}label\n{rows}", named=named)
    return data.y.tolist(), data.label_names


@pytest.mark.parametrize(
    ("labels", "cause", "named", "y", "names"),
    [
        ("0 1 -1", "line 4: .*'-1' is a label", {"unlabelled": ["-1"]}, [0, 1, -1], None),
        ("1.0 2.0 -1.0", "is a label", {"unlabelled": ["-1"]}, [1, 2, -1], None),
        ("0 1 -1", "--unlabelled=-1", {"unlabelled": []}, [1, 2, 0], ("-1", "0", "1")),
        ("EU NA AS", "line 3: .*'NA'", {"unlabelled": []}, [1, 2, 0], ("AS", "EU", "NA")),
        ("EU NA AS", "'NA'", {"unlabelled": ["NA"]}, [1, -1, 0], ("AS", "EU")),
        ("1 2 unknown", "'unknown'", {"unlabelled": ["unknown"]}, [1, 2, -1], None),
        ("cat dog -", "'-'", {"unlabelled": ["-"]}, [0, 1, -1], ("cat", "dog")),
        ("EMEA NA", "'NA'", {"unlabelled": []}, [0, 1], ("EMEA", "NA")),
        ("a ? b", r"'\?'", {"unlabelled": ["?"]}, [0, -1, 1], ("a", "b")),
        ("a|b a", "one label.*--classes", {"classes": ["a", "a|b"]}, [1, 0], ("a", "a|b")),
        ("a;b a", "one label", {"classes": []}, [-1, -1], None),
        ("a A NA", "one spelling", {"classes": ["a", "A"]}, [0, 1, -1], ("a", "A")),
    ],
)
def test_a_doubtful_label_is_refused_until_an_option_tells(read, labels, cause, named, y, names):
    with pytest.raises(ValueError, match=cause):
        labelled(read, labels.split())
    assert labelled(read, labels.split(), **named) == (y, names)


@pytest.mark.parametrize(
    "labels",
    [["(3.25)", "8"], ["8-", "3-"], ["1\xa0250,5", "7"], ["1", "2", "1,2"], ["35.000", "7"]],
)
def test_formatted_numbers_do_not_become_classes(read, labels):
    with pytest.raises(ValueError, match=r"a name or a number|decimals or thousands"):
        labelled(read, labels, ";")


def test_plain_labels_need_no_option(read):
    assert labelled(read, ["yes", "NA", "no", ""]) == ([1, -1, 0, -1], ("no", "yes"))
    assert labelled(read, ["1", "-1"]) == ([1, 0], ("-1", "1"))
    assert labelled(read, ["1,5", "-2,25", "3"], ";") == ([1.5, -2.25, 3], None)
    with pytest.raises(ValueError, match=r"line 3: .*listed classes, but is 'b'"):
        labelled(read, ["a", "b"], classes=["a"])


@pytest.mark.parametrize("masks", ["train_mask,test_mask", "TrainMask,Test Mask"])
def test_masks_are_the_split(read, masks):
    table = f"id,f,{masks}\n0,5,0,TRUE\n1,6,1,False\n2,7,0,\n"
    data = read("0,1\n", table)
    assert data.feature_names == ("f",)
    assert [s.tolist() for s in (data.train_idx, data.val_idx, data.test_idx)] == [[1], [], [0]]
    with pytest.raises(ValueError, match=r"line 3: .*one split"):
        read("0,1\n", table.replace("False", "1"))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("0,5,a,train\n1,6\n2,7,b,test\n", "line 3: .*4 fields, but this has 2"),
        ('0,5,a,train\n1,6,"b, c"', "line 3: .*4 fields, but this has 3"),
        ("0,5,a,train\n1,6,,\nTotal,11,,\n", "line 4: .*'Total'.*row of sums"),
        ("Sum:,11,,\n0,5,a,train\n1,6,,\n", "line 2: .*row of sums"),
    ],
)
def test_a_row_that_is_no_whole_node_is_refused(read, rows, cause):
    with pytest.raises(ValueError, match=cause):
        read("0,1\n", f"id,f,label,split\n{rows}")


def test_a_node_may_be_called_total(read):
    assert read("from,to\nShell,Total\n", "id,f\nShell,1\nTotal,2\n").x.tolist() == [[1], [2]]


def test_arrays_have_the_ids_of_a_file_that_counts_from_one(tmp_path):
    (tmp_path / "g.graph").write_text("2 1\n2\n1\n")
    np.savez(tmp_path / "n.npz", id=[2, 1], y=[20, 10])
    data = gs.read_graph(tmp_path / "g.graph", node_data=tmp_path / "n.npz")
    assert (data.y.tolist(), data.first_id) == ([10, 20], 1)


@pytest.mark.parametrize("words", [["#NV"], ["#DIV/0!", "#VALUE!"], ["<2", ">8"]])
@pytest.mark.parametrize("mark", ".,")
def test_words_among_numbers_are_no_classes(read, words, mark):
    labels = [f"{n}{mark}25" for n in range(3)] + words
    for named in {}, {"unlabelled": words[:-1] or None}:
        with pytest.raises(ValueError, match=f"--unlabelled='{','.join(words)}'"):
            labelled(read, labels, ";", **named)
    y, names = labelled(read, labels, ";", unlabelled=words)
    assert y[:3] == [0.25, 1.25, 2.25] and np.isnan(y[3:]).all() and names is None


def test_ordinary_labels_are_not_doubted(read):
    for names in ("FALSE", "TRUE"), ("NO", "YES"), ("HIGH", "LOW"), ("+", "-"):
        assert labelled(read, [*names, "NA"]) == ([0, 1, -1], names)
    assert labelled(read, ["1", "1,5", "2", "5"], ";") == ([1, 1.5, 2, 5], None)


@pytest.mark.parametrize("names", ["is_valid,is_dev", "is_train,test", "f,test_mask"])
def test_other_names_than_masks_are_features(read, names):
    data = read("0,1\n", f"id,{names}\n0,1,0\n1,0,1\n")
    assert data.feature_names == tuple(names.split(",")) and data.train_idx is None


def test_numbers_that_float32_would_merge_keep_their_digits(read, tmp_path):
    data = read("0,1\n", "id,t,label\n0,1700000001,20000001.37\n1,1700000040,20009000.25\n")
    assert data.x.tolist() == [[1700000001], [1700000040]]
    assert data.y.tolist() == pytest.approx([20000001.37, 20009000.25], abs=1e-6)
    np.savez(tmp_path / "n.npz", x=[1700000001, 1700000040])
    assert read("0,1\n", node_data=tmp_path / "n.npz").x.tolist() == [1700000001, 1700000040]
    data = read("0,1\n", "id,t,same,label\n0,1700000001,0.1,0.1\n1,1710000040,0.1,2.7\n")
    assert data.x.dtype == data.y.dtype == torch.float32


@pytest.mark.parametrize(("name", "step"), [("index", -2), ("X", 2), ("row", 1)])
def test_a_column_that_numbers_the_rows_is_no_feature(read, name, step):
    table = f"{name},id,f\n" + "".join(f"{n * step % 60},{n},{n % 7}\n" for n in range(30))
    with pytest.warns(UserWarning, match=f"{name}.* only number the rows"):
        assert read("0,1\n", table).feature_names == ("f",)
    assert read("0,1\n", table, named={"features": [name]}).feature_names == (name,)


def test_dates_and_addresses_are_text(read):
    with pytest.warns(UserWarning, match=r"\['day', 'ip'\] hold no plain numbers"):
        data = read("0,1\n", "id,day,ip,f\n0,01.02.2024,10.0.0.1,5\n1,13.02.2024,10.0.0.2,6\n")
    assert data.feature_names == ("f",)
    with pytest.raises(ValueError, match="f must be a finite"):
        read("0,1\n", "id,f\n0,1.200.000\n1,2.500.000\n")


def test_a_point_between_tabs_may_group_thousands(read):
    for edges, nodes in [
        ("0\t1\t1.200\n1\t0\t950\n", None),
        *(("0,1\n", f"id\t{name}\n0\t1.200\n1\t950\n") for name in ("f", "label")),
    ]:
        with pytest.raises(ValueError, match="decimals or thousands"):
            read(edges, nodes)
    for pair in ("1.200", "950.000"), ("1.234", "950"), ("1.200", "0"):
        data = read("0,1\n", "id\tf\n0\t{}\n1\t{}\n".format(*pair))
        assert data.x.flatten().tolist() == pytest.approx(list(map(float, pair)))


@pytest.mark.parametrize("header", ["", "source,target\n"])
def test_relabelled_ids_keep_their_zeros(read, header):
    assert read(f"{header}010,007\n", relabel=True).original_ids.tolist() == ["007", "010"]
    data = read(f"{header}7,007\n007,10\n", relabel=True)
    assert data.original_ids[data.edge_index.numpy()].tolist() == [["7", "007"], ["007", "10"]]
    assert read(f"{header}7,10,05\n".replace("target", "target,w"), relabel=True).num_nodes == 2


def test_an_index_without_a_name_can_be_the_id(read):
    table = ",f\n1,5\n0,6\n"
    with pytest.raises(ValueError, match=r"line 1: .*Unnamed: 0, f.*--id-column"):
        read("0,1\n", table)
    for name in "", "Unnamed: 0":
        assert read("0,1\n", table, named={"id": name}).x.tolist() == [[6], [5]]


def test_arrays_with_ids_keep_the_nodes_without_edges(read, tmp_path):
    path = tmp_path / "n.npz"
    for ids in [4, 3, 2, 1], list("dcba"):
        np.savez(path, id=ids, y=[3, 2, 1, 0])
        data = read(f"from,to\n{ids[1]},{ids[3]}\n", node_data=path, relabel=True)
        assert (data.original_ids.tolist(), data.y.tolist()) == (ids[::-1], [0, 1, 2, 3])
        assert data.edge_index.tolist() == [[2], [0]]
    np.savez(path, id=[2, 1, 0], y=[2, 1, 0])
    assert read("0,1\n", node_data=path).y.tolist() == [0, 1, 2]
    np.savez(path, id=[1, 2], y=[0, 1])
    with pytest.raises(ValueError, match=r"0 has none.*--relabel"):
        read("1,2\n", node_data=path)


def test_na_among_numbers_is_no_label_whatever_else_is_none(tmp_path):
    (tmp_path / "e.csv").write_text("0,1\n2,3\n")
    for labels, unlabelled, want in [
        (["0", "1", "-1", "NA"], ["-1"], [0, 1, -1, -1]),
        (["-1", "0.5", "1.5", "NaN"], [], [-1, 0.5, 1.5, float("nan")]),
    ]:
        rows = "".join(f"{node},{node / 3},{label}\n" for node, label in enumerate(labels))
        (tmp_path / "n.csv").write_text("id,f,label\n" + rows)
        columns = gs.io.NodeColumns(unlabelled=unlabelled)
        data = gs.read_graph(tmp_path / "e.csv", node_data=tmp_path / "n.csv", node_columns=columns)
        assert data.y.tolist() == pytest.approx(want, nan_ok=True)


def test_two_ids_are_the_ends_and_a_letter_does_not_make_dates_weights(tmp_path):
    (path := tmp_path / "e.csv").write_text("user_id,item_id,plays\n0,1,7\n")
    with pytest.warns(UserWarning, match="plays"):
        assert gs.read_graph(path).edge_index.tolist() == [[0], [1]]
    path.write_text("source,target,d\n0,1,20200101\n1,2,20200315\n")
    with pytest.raises(ValueError, match="columns"):
        gs.read_graph(path)


def test_columns_of_one_kind_are_the_ends_only_if_they_share_nodes(read):
    with pytest.warns(UserWarning, match="no weight"):
        with pytest.raises(ValueError, match=r"no node in common.*--columns"):
            read("country,payer,payee\nDE,ann,7\nFR,bob,8\n", relabel=True)
        data = read("person,friend,letters\nann,bob,7\nbob,cy,8\n", relabel=True)
    assert data.edge_index.tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize(
    ("labels", "mark"),
    [("-3.5 2.5 -999 7.5", "-999"), ("-1 -9 0 1", "-9"), ("20.5 9999 71 35", "9999")],
)
def test_nines_far_from_the_other_labels_may_mark_a_missing_one(read, labels, mark):
    nodes = "id,label\n" + "".join(f"{node},{y}\n" for node, y in enumerate(labels.split()))
    with pytest.raises(ValueError, match=f"--unlabelled={mark} "):
        read("0,1\n", nodes)
    y = read("0,1\n", nodes, named={"unlabelled": [mark]}).y
    missing = y.isnan() if y.is_floating_point() else y < 0
    assert missing.tolist() == [label == mark for label in labels.split()]


def test_nines_among_their_neighbours_are_values(read):
    nodes = "id,label\n0,-9\n1,-7.5\n2,80\n3,99\n"
    assert read("0,1\n", nodes).y.tolist() == [-9, -7.5, 80, 99]


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_decimal_settles_a_mark_before_three_digits(read, mark, other):
    edges = f"source;target;weight\n0;1;1{mark}125\n"
    nodes = f"id;size;label\n0;2{mark}250;3{mark}125\n1;4;5{mark}375\n"
    with pytest.raises(ValueError, match=rf"--decimal \{mark} "):
        read(edges)
    data = read(edges, nodes, decimal=mark)
    assert data.edge_weight.tolist() == [1.125] and data.x.tolist() == [[2.25], [4]]
    assert data.y.tolist() == [3.125, 5.375]
    with pytest.raises(ValueError, match="thousands"):
        read(edges, decimal=other)
    with pytest.raises(ValueError, match="thousands"):
        read(f"{edges}1;2;2{mark}5\n", decimal=other)
    with pytest.raises(ValueError, match="decimal must be"):
        read(edges, decimal="point")


@pytest.mark.parametrize("failed", ["#DIV/0!", "#VALUE!", "#NAME?", "#WERT!", "Err:502", "#####"])
def test_a_failed_cell_is_no_class(read, failed):
    nodes = f"id,label\n0,yes\n1,{failed}\n2,no\n"
    with pytest.raises(ValueError, match="marks a node without one"):
        read("0,1\n", nodes)
    assert read("0,1\n", nodes, named={"unlabelled": [failed]}).y.tolist() == [1, -1, 0]
