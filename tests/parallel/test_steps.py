"""On plain rows, an optimizer may not move the ranks' copies of a parameter apart."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gnnscatter as gs

ROWS = 6


def own_ids(mesh):
    return torch.arange(ROWS)[mesh.graph_rank :: mesh.graph_size]


def head_outside(mesh):
    x = torch.randn(ROWS * mesh.size, 3).to(mesh.device)
    body, head = nn.Linear(3, 3).to(mesh.device), nn.Linear(3, 1).to(mesh.device)
    (want,) = torch.autograd.grad(head(body(x)).square().mean(), head.weight)
    body, x = gs.DataParallel(body), x[mesh.rank :: mesh.size]
    own = x.clone().requires_grad_()  # no nn.Parameter, and so no copy
    optimizer = torch.optim.SGD([*body.parameters(), own, *head.parameters()], 1.0)
    before = head.weight.detach().clone()
    gs.mean_loss(head(body(own)).square()).backward()
    with pytest.raises(ValueError, match=r"own share .* shape \[1, 3\]; wrap its module"):
        optimizer.step()
    if mesh.rank == 0:  # a model that has nothing to do with the others
        probe = nn.Linear(2, 1)
        probe(torch.ones(2)).sum().backward()
        torch.optim.SGD(probe.parameters(), 1.0).step()
    for parameter in head.parameters():
        parameter.grad = gs.comm.all_reduce(parameter.grad, "world")
    optimizer.step()
    assert_close(head.weight, before - want)


@pytest.mark.parametrize("graph_parallel", [1, 2])
def test_a_module_outside_data_parallel_is_refused_until_it_is_summed(pool, graph_parallel):
    pool.run(head_outside, 2, graph_parallel=graph_parallel)


def hard_to_see(mesh):
    x = torch.randn(mesh.size, ROWS, 3)[mesh.rank].to(mesh.device)
    body = gs.DataParallel(nn.Linear(3, 3).to(mesh.device))

    def train(head, predict, by_hand=False):
        optimizer = torch.optim.SGD([*body.parameters(), *head.to(mesh.device).parameters()], 0.1)
        with pytest.raises(ValueError, match="its own share"):
            for step in range(2):
                optimizer.zero_grad()
                loss = gs.mean_loss(predict(head, step).square())
                if by_hand:
                    (body.module.bias.grad,) = torch.autograd.grad(loss, [body.module.bias])
                else:
                    loss.backward()
                optimizer.step()
        return step

    assert train(nn.Linear(3, 3), lambda head, step: body(x) + step * head(x)) == 1
    train(nn.Linear(3, 3), lambda head, _: checkpoint(head, body(x), use_reentrant=True))
    few = torch.arange(ROWS, device=mesh.device) + 7 * mesh.rank + 5001
    for sparse in False, True:
        train(nn.Embedding(50_000, 3, sparse=sparse), lambda table, _: body(table(few)))
        # Here the ranks' shares hold the same numbers, in other rows.
        ones = nn.Embedding.from_pretrained(torch.ones(50_000, 3), freeze=False, sparse=sparse)
        assert train(ones, lambda table, _: body(table(few))) == 0
    train(nn.Identity(), lambda *_: body(x), by_hand=True)
    torch.manual_seed(mesh.rank)
    train(nn.Linear(3, 3), lambda head, _: head(body(x)))


def test_shares_are_refused_however_they_come_about(pool):
    pool.run(hard_to_see, 2)


def summed_by_hand(mesh):
    x, model = torch.randn(mesh.size, ROWS, 3).to(mesh.device), nn.Linear(3, 3).to(mesh.device)
    plain, unused = copy.deepcopy(model), nn.Parameter(torch.ones(1, device=mesh.device))
    ours = ZeroRedundancyOptimizer([*model.parameters(), unused], torch.optim.SGD, lr=0.1)
    theirs = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(3):
        ours.zero_grad(), theirs.zero_grad()
        gs.mean_loss(model(x[mesh.rank]).square()).backward()
        plain(x).square().mean().backward()
        for parameter in model.parameters():
            parameter.grad = gs.comm.all_reduce(parameter.grad, "world")
        ours.step(), theirs.step()
    assert_close(model.weight, plain.weight)


def test_gradients_that_the_program_sums_itself_pass_in_every_step(pool):
    pool.run(summed_by_hand, 2)


def compiled(mesh):
    def eager(function):
        return function

    def compiling(function):
        return torch.compile(function, backend="aot_eager")

    x = torch.randn(ROWS * mesh.size, 3).to(mesh.device)
    for for_loss, for_step in (compiling, eager), (eager, compiling):
        torch.compiler.reset()
        head = nn.Linear(3, 1).to(mesh.device)
        (want,) = torch.autograd.grad(head(x).square().mean(), head.weight)
        before, optimizer = head.weight.detach().clone(), torch.optim.SGD(head.parameters(), 1.0)
        loss = for_loss(lambda head, rows: gs.mean_loss(head(rows).square()))
        step = for_step(optimizer.step)
        loss(head, x[mesh.rank :: mesh.size]).backward()
        with pytest.raises(ValueError, match=r"own share .* wrap its module"):
            step()
        for parameter in head.parameters():
            parameter.grad = gs.comm.all_reduce(parameter.grad, "world")
        step()
        assert_close(head.weight, before - want)


def test_it_is_refused_also_if_the_loss_or_the_step_is_compiled(pool):
    pool.run(compiled, 2)


def replaced(mesh):
    model = gs.DataParallel(nn.Linear(3, 1).to(mesh.device))
    model.load_state_dict(model.state_dict(), assign=True)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def closure():
        gs.mean_loss(model(torch.full((2, 3), 1.0 + mesh.rank, device=mesh.device))).backward()

    for step in lambda: optimizer.step(closure), lambda: optimizer.step(closure=closure):
        with pytest.raises(ValueError, match="its own share"):
            step()


def test_a_parameter_that_was_replaced_after_wrapping_is_refused(pool):
    pool.run(replaced, 2)


class Table(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        rows = torch.randn(ROWS, 3)[own_ids(mesh)]
        self.rows, self.head = gs.nn.ShardedParameter(rows, own_ids(mesh), ROWS), nn.Linear(3, 2)

    def forward(self):
        return self.head(self.rows).square()


def train(mesh, clip, steps, zero=False):
    model = gs.DataParallel(Table(mesh).to(mesh.device))
    optimizers = [torch.optim.SGD([model.rows], 0.01)]
    if zero:
        unused = nn.Parameter(torch.ones(1, device=mesh.device))
        optimizers += [
            ZeroRedundancyOptimizer([*model.head.parameters(), unused], torch.optim.SGD, lr=0.01)
        ]
    else:
        optimizers += [torch.optim.SGD(model.head.parameters(), 0.01)]
    for _ in range(steps):
        model.zero_grad()
        gs.mean_loss(model()).backward()
        clip(model.parameters(), 0.01)
        for optimizer in optimizers:
            optimizer.step()
    return model.head.weight.tolist()


def clipping(mesh):
    with pytest.raises(ValueError, match=r"use gs\.nn\.clip_grad_norm_"):
        train(mesh, nn.utils.clip_grad_norm_, 1 if mesh.device.type == "cpu" else 128)
    return [train(mesh, gs.nn.clip_grad_norm_, 3, zero) for zero in (False, True)]


def test_torchs_clipping_is_refused_beside_a_sharded_parameter(pool):
    first, second = pool.run(clipping, 2)
    assert first == second


def losing_the_ids(mesh):
    table = Table(mesh)
    with pytest.raises(RuntimeError, match="load without assign=True"):
        table.load_state_dict(table.state_dict(), assign=True)
    with pytest.raises(ValueError, match="meta device"):
        table.to("meta")
    with pytest.raises(ValueError, match="meta device"):
        gs.nn.ShardedParameter(torch.empty(1, 3, device="meta"), torch.tensor([0]), 1)
    assert table.rows.row_ids.tolist() == own_ids(mesh).tolist()


def test_a_sharded_parameter_never_turns_into_a_plain_one(pool):
    pool.run(losing_the_ids, 2)
