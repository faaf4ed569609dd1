"""A one-process script with two changed lines finds one process's numbers."""

import copy
import functools
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as G
import torch_geometric.transforms as T
from scripts import CLASSES, NODES, WIDTH, Net, Square, assert_same_script, citations, gradients
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.utils import degree, negative_sampling, scatter, to_torch_csr_tensor

import gnnscatter as gs

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


def start(lines, width=CLASSES):
    return lines.distribute(citations()), lines.parallelize(Net(width))


def masked_loss(model, data):
    out = model(data.x, data.edge_index)
    return F.cross_entropy(out[data.train_mask], data.y[data.train_mask])


@script
def losses(lines):
    data, model = start(lines)
    weight = torch.tensor([0.2, 1.0, 5.0], device=lines.device)
    missing = data.y.masked_fill(data.test_mask, -100)
    index = torch.randperm(NODES)[:9].to(lines.device)
    targets = F.one_hot(data.y, CLASSES).double()
    for loss_of in (
        lambda out: F.cross_entropy(out[data.train_mask], data.y[data.train_mask]),
        lambda out: F.cross_entropy(out, data.y, weight, label_smoothing=0.1),
        lambda out: F.cross_entropy(out, missing),
        lambda out: nn.NLLLoss(weight, reduction="sum")(out.log_softmax(-1), missing),
        lambda out: F.cross_entropy(out[index], data.y[index]),
        lambda out: F.cross_entropy(out[:7], data.y[:7], reduction="none").mean(),
        lambda out: F.binary_cross_entropy_with_logits(out, targets, pos_weight=weight),
        lambda out: F.mse_loss(out, targets).sqrt() / F.l1_loss(out, targets),
        lambda out: F.l1_loss(out, targets, weight=targets + 0.5),
        lambda out: F.l1_loss(out.mean(0), weight, weight=weight),
        lambda out: (out[data.edge_index[0]] - out[data.edge_index[1]]).norm(dim=1).mean(),
        lambda out: out.mean() + sum(p.square().sum() for p in model.parameters()),
        lambda out: out.var(0).sum() * model.conv1.bias.exp().sum(),
    ):
        model.zero_grad()
        (loss := loss_of(model(data.x, data.edge_index))).backward()
        yield loss.item(), float(loss.detach()), gradients(model)
        assert f"{loss:.3f}" == f"{loss.item():.3f}"


@script
def metrics_and_early_stopping(lines):
    data, model = start(lines)
    optimizer = torch.optim.Adam(model.parameters(), 0.1, weight_decay=1e-2)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
    best, state = 0, None
    for _ in range(4):
        optimizer.zero_grad()
        masked_loss(model.train(), data).backward()
        yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        with torch.no_grad():
            pred = model.eval()(data.x, data.edge_index).argmax(-1)
        accuracy = (pred == data.y)[data.test_mask].float().mean()
        scheduler.step(accuracy)
        if accuracy > best:
            best, state = accuracy, copy.deepcopy(model.state_dict())
        yield accuracy, scheduler.get_last_lr(), state
        yield int((pred[data.test_mask] == data.y[data.test_mask]).sum()) / int(
            data.test_mask.sum()
        )
    yield pred.tolist(), pred.cpu().numpy(), np.asarray(pred[data.test_mask].cpu()), len(pred)
    yield torch.bincount(data.y * CLASSES + pred, minlength=CLASSES**2), data.y.unique()
    yield data.num_nodes, data.num_edges, data.num_features, int(data.y.max()) + 1


@script
def optimizers(lines):
    data, model = start(lines)
    for make in (
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
        functools.partial(torch.optim.AdamW, lr=0.1),
        functools.partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
    ):
        optimizer = make(model.parameters())

        def closure(optimizer=optimizer):
            optimizer.zero_grad()
            (loss := masked_loss(model, data)).backward()
            return loss

        yield [optimizer.step(closure) for _ in range(2)], model.state_dict()


@script
def two_optimizers_and_two_backwards(lines):
    data, encoder = start(lines, 4)
    critic = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)).to(lines.device)
    first, second = (torch.optim.Adam(each.parameters(), 0.1) for each in (encoder, critic))
    for _ in range(2):
        first.zero_grad(), second.zero_grad()
        z = encoder(data.x, data.edge_index)
        (critic(z.detach()).sigmoid().mean() - critic(data.x[:, :4]).sigmoid().mean()).backward()
        second.step()
        z.square().mean().backward(retain_graph=True)
        critic(z).mean().backward()
        first.step()
        yield gradients(encoder, critic), encoder.state_dict(), critic.state_dict()


@script
def unused_parameters_and_accumulation(lines):
    data, model = start(lines)
    model.conv1(data.x, data.edge_index).sum().backward()
    assert model.conv2.lin_l.weight.grad is None
    yield gradients(model.conv1)
    for _ in range(2):
        (masked_loss(model, data) / 2).backward()
    yield gradients(model), torch.autograd.grad(masked_loss(model, data), model.conv1.bias)


@script
def modules_outside_the_model(lines):
    data, model = start(lines)
    table, kinds = nn.Embedding(NODES, WIDTH), nn.Embedding(CLASSES, WIDTH, sparse=True)
    head = nn.Sequential(
        nn.BatchNorm1d(CLASSES), nn.PReLU(), nn.LayerNorm(CLASSES), nn.Linear(3, 2)
    )
    outside = nn.ModuleList([table, kinds, head]).to(lines.device)
    for mode in True, False:
        out = model(data.x + table.weight + kinds(data.y), data.edge_index)
        head.train(mode)(out)[data.test_mask].sin().mean().backward()
        yield gradients(model, outside), outside.state_dict()


@script
def a_model_that_is_not_parallelized(lines):
    data, model = lines.distribute(citations()), nn.Sequential(nn.Linear(WIDTH, CLASSES))
    F.cross_entropy(model.to(lines.device)(data.x), data.y).backward()
    yield gradients(model)


@script
def link_prediction(lines):
    split = T.RandomLinkSplit(0.1, 0.2, add_negative_train_samples=False)
    train, _, test = map(lines.distribute, split(citations()))
    model, decoder = lines.parallelize(Net(4)), nn.Bilinear(4, 4, 1).to(lines.device)
    z = model(train.x, train.edge_index)
    negatives = negative_sampling(train.edge_index, train.num_nodes, 30)
    pairs = torch.cat([train.edge_label_index, negatives], dim=-1)
    labels = torch.cat([train.edge_label, train.edge_label.new_zeros(negatives.size(1))])
    scores = (z[pairs[0]] * z[pairs[1]]).sum(-1) + decoder(z[pairs[0]], z[pairs[1]]).view(-1)
    (loss := F.binary_cross_entropy_with_logits(scores, labels.double())).backward()
    yield loss, negatives, gradients(model, decoder)
    z, (source, target) = model(test.x, test.edge_index), test.edge_label_index
    yield (z[source] * z[target]).sum(-1).detach().cpu().numpy(), test.edge_label
    yield (z @ z.t() > 0).nonzero(as_tuple=False).t()


@script
def writing_through_numpy(lines):
    data = lines.distribute(citations()).cpu()
    index = data.test_mask.nonzero().view(-1)
    np.random.shuffle(index.numpy())
    yield index, data.x[data.train_mask]
    data.train_mask.numpy()[20:] = True
    kept = np.asarray(data.x)
    kept[:, 0] = 0
    yield data.x[data.train_mask]
    data.x += 1
    del kept
    yield data.x


@script
def arrays_follow_their_tensors(lines):
    data = lines.distribute(citations()).cpu()
    table = nn.Parameter(data.x.clone())
    weights, column, mask = table.detach().numpy(), data.x[:, 1].numpy(), data.test_mask.numpy()
    table.square().sum().backward()
    torch.optim.SGD([table], lr=0.1).step()
    data.x *= 2
    data.test_mask[:5] = True
    yield weights.copy(), column.copy(), mask.copy()
    column[3], mask[0] = 7, False
    yield data.x[data.test_mask]
    if gs.current_mesh().rank:  # a rank may free its array before another does
        del column
    data.x += 1
    yield data.x


@script
def copies_of_a_row_for_each_rank(lines):
    x = lines.distribute(citations(nodes=2, edges=3)).x
    x[:, :2].contiguous().zero_()
    x[:, 2:4].reshape(-1).zero_()
    x.contiguous().add_(1)
    x[:, 4:].reshape(-1).mul_(2)
    yield x


@script
def saving_results(lines):
    data, model = start(lines)
    file = io.BytesIO()
    torch.save({"out": model(data.x, data.edge_index).detach(), "edges": data.edge_index}, file)
    file.seek(0)
    stored = torch.load(file)
    assert {type(x) for x in stored.values()} == {torch.Tensor}
    yield stored


class Closed(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.features = lambda: data.x

    def forward(self, scale=2):
        return self.features() * scale


@script
def rows_that_no_argument_shows(lines):
    model = lines.parallelize(Closed(lines.distribute(citations())))
    yield model(), model(torch.tensor(3.0)).mean()


@script
def a_cached_layer_keeps_its_first_graph(lines):
    first, second = lines.distribute(citations()), lines.distribute(citations())
    layer = lines.parallelize(G.GCNConv(WIDTH, 2, cached=True))
    yield layer(first.x, first.edge_index), layer(second.x, second.edge_index)
    yield copy.deepcopy(layer)(second.x, second.edge_index)
    layer.reset_parameters()
    yield layer(second.x, second.edge_index)


@script
def an_autoencoder(lines):
    data, model = lines.distribute(citations()), lines.parallelize(G.GAE(Net(4)))
    z = model.encode(data.x, data.edge_index)
    (loss := model.recon_loss(z, data.edge_index)).backward()
    yield loss, gradients(model)


@script
def pooling_over_batches(lines):
    graphs = [citations(5 + n, 9 + n) for n in range(5)]
    for n, graph in enumerate(graphs):
        graph.y = torch.tensor([n % CLASSES])
    model, head = lines.parallelize(Net(4)), nn.Linear(12, CLASSES).to(lines.device)
    for batch in map(lines.distribute, DataLoader(graphs, 3, shuffle=True)):
        assert isinstance(batch, Batch)
        z = model(batch.x, batch.edge_index)
        pools = G.global_mean_pool, G.global_add_pool, G.global_max_pool
        out = head(torch.cat([pool(z, batch.batch) for pool in pools], 1))
        (loss := F.cross_entropy(out, batch.y)).backward()
        yield loss, out, batch.num_graphs, batch.ptr, gradients(model, head)


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, pos, edge_index, batch):
        lengths = (pos[edge_index[0]] - pos[edge_index[1]]).square().sum(1, keepdim=True)
        atoms = scatter(self.pair(lengths), edge_index[1], 0, pos.size(0))
        return G.global_add_pool(atoms.sin(), batch)


@script
def training_on_forces(lines):
    molecules = [Data(pos=torch.randn(n, 3), edge_index=torch.randint(n, (2, 9))) for n in (4, 7)]
    data, model = lines.distribute(Batch.from_data_list(molecules)), lines.parallelize(Energy())
    energy = model(data.pos.requires_grad_(), data.edge_index, data.batch)
    (slope,) = torch.autograd.grad(energy, data.pos, torch.ones_like(energy), create_graph=True)
    (energy.square().mean() + (slope + data.pos.detach()).square().mean()).backward()
    yield energy, slope, data.pos.grad, gradients(model)


@script
def a_typed_graph(lines):
    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(11, 3), torch.randn(7, 4)
    data["user"].y, data["user"].mask = torch.randint(2, (11,)), torch.rand(11) < 0.6
    data["user", "buys", "item"].edge_index = torch.stack(
        [torch.randint(11, (20,)), torch.randint(7, (20,))]
    )
    data["user", "buys", "item"].price = torch.rand(20)
    data["user", "knows", "user"].edge_index = torch.randint(11, (2, 15))
    data = lines.distribute(T.ToUndirected()(data))
    assert isinstance(data, HeteroData)
    model = lines.parallelize(G.to_hetero(G.GraphSAGE((-1, -1), 4, 2, 2), data.metadata()))
    out = model(data.x_dict, data.edge_index_dict)
    user, item = data["user", "buys", "item"].edge_index
    prices = (out["user"][user] * out["item"][item]).sum(1)
    loss = F.cross_entropy(out["user"][data["user"].mask], data["user"].y[data["user"].mask])
    (loss + F.mse_loss(prices, data["user", "buys", "item"].price)).backward()
    yield out, loss, gradients(model)


class LearnedMatrix(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 1)

    def forward(self, x, edge_index):
        weights = super().forward(x)[edge_index[0], 0]
        return torch.sparse.mm(torch.sparse_coo_tensor(edge_index, weights, (NODES, NODES)), x)


@script
def a_sparse_matrix_for_a_graph(lines):
    data = citations()
    del data.edge_weight
    data = lines.distribute(T.ToSparseTensor(layout=torch.sparse_csr)(data.coalesce()))
    model = lines.parallelize(Net())
    (loss := F.cross_entropy(model(data.x, data.adj_t), data.y)).backward()
    yield loss, gradients(model)
    data, model = lines.distribute(citations()), lines.parallelize(LearnedMatrix())
    matrix = to_torch_csr_tensor(data.edge_index, data.edge_weight, NODES)
    (loss := (matrix @ model(data.x, data.edge_index)).square().mean()).backward()
    yield loss, gradients(model)


class Inputs:
    def __init__(self, data):
        self.features, self.links = data.x, data.edge_index


class OfOwnClass(Net):
    def forward(self, inputs):
        return super().forward(inputs.features, inputs.links)


@script
def a_graph_in_the_users_own_class(lines):
    data, model = lines.distribute(citations()), lines.parallelize(OfOwnClass())
    (loss := F.cross_entropy(model(Inputs(data)), data.y)).backward()
    yield loss, gradients(model)


@script
def transforms_after_distribute(lines):
    data, model = start(lines)
    data = data.to(lines.device)
    data.x = (data.x - data.x.mean(0)) / data.x.std(0)
    data.x[data.test_mask] = 0
    for transform in T.NormalizeFeatures(), T.AddSelfLoops(), T.ToUndirected():
        data = transform(data)
        model.zero_grad()
        (loss := masked_loss(model, data)).backward()
        yield loss, data.x, data.edge_index, degree(data.edge_index[1], NODES), gradients(model)


class Unseen(nn.Module):
    """Code of autograd's that no rule sees."""

    def __init__(self, inner):
        super().__init__()
        self.w, self.inner = nn.Parameter(torch.ones(WIDTH)), inner

    def block(self, x, edge_index):
        h = self.w * x[edge_index[0]]
        return scatter(Square.apply(h) + h + Square.apply(self.w), edge_index[1], 0, x.size(0))

    def forward(self, x, edge_index):
        return checkpoint(self.block, x * self.w, edge_index, use_reentrant=self.inner)


@script
def functions_and_nested_checkpoints(lines):
    data = lines.distribute(citations())
    for inner in True, False:
        model = lines.parallelize(Unseen(inner))
        out = checkpoint(model, data.x, data.edge_index, use_reentrant=False)
        (Square.apply(out).mean() + Square.apply(out.mean())).backward()
        yield out, gradients(model)


def run(mesh, function, partitioner):
    assert_same_script(mesh, function, partitioner)


@pytest.mark.parametrize("function", SCRIPTS)
def test_a_script_on_three_ranks(pool, function):
    pool.run(run, 3, function, "balanced")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "partitioner"), [(1, "even"), (2, "metis"), (4, "metis")])
@pytest.mark.parametrize("function", SCRIPTS)
def test_a_script_however_it_is_placed(pool, function, size, partitioner):
    pool.run(run, size, function, partitioner)


def dropout_outside_the_model(mesh):
    data = gs.distribute(Data(x=torch.ones(60, 8), edge_index=torch.zeros(2, 0).long()))
    kept = F.dropout(data.x, 0.5)
    first, *others = kept.full().split(list(kept.partition.sizes))
    assert not any(torch.equal(first, other) for other in others)
    assert 0.7 < kept.mean() < 1.3
    return torch.rand(3).tolist()


def test_each_rank_drops_other_entries_and_then_draws_alike(pool):
    first, *others = pool.run(dropout_outside_the_model, 3)
    assert others == [first] * 2
