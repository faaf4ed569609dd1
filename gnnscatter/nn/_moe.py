"""A mixture of experts that are spread over the graph group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import check_count
from .._control import header, operation
from .._engine import Plan
from .._job import current_job
from .._kernels import ACCUMULATOR, kernels_for
from .._parallel import ShardedParameter, mean_loss
from ..ops import dist_gather, dist_scatter, unwrap
from ..partition import Partition
from ..tensor import DistTensor
from ._gcn import check_features

_OP = "MoE"


class MoE(nn.Module):
    """`y = sum of gate[e] * expert[e](x)` over each row's `top_k` experts. No row is dropped.

    An expert is `Linear, activation, Linear`. Each rank of the graph group holds an even share of
    them, perhaps none, and rows travel to their experts and back. Results and initial weights don't
    depend on the group's size. Building it needs `gs.init` but is not collective; calling it is
    collective over the graph group.

    Args:
        channels: the width of the input, and by default of the output.
        hidden_channels: the width inside an expert.
        normalize: scale a row's gates, which are the router's softmax, to sum to 1. Default: if
            `top_k > 1`, since a single gate of 1 would give the router no gradient.

    Attributes:
        router: a replicated `Linear`.
        weight1, bias1, weight2, bias2: `ShardedParameter`s with one row for each local expert.

    Example:
        >>> y, balance = moe(x, return_balance_loss=True)
        >>> (gs.mean_loss(losses) + 0.01 * balance).backward()
    """

    def __init__(
        self,
        channels: int,
        hidden_channels: int,
        num_experts: int,
        top_k: int = 2,
        *,
        out_channels: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.gelu,
        normalize: bool | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= check_count("top_k", top_k) <= check_count("num_experts", num_experts):
            raise ValueError(f"top_k must be from 1 to num_experts={num_experts}, but is {top_k}")
        job = current_job()
        self.channels, self.hidden_channels = channels, hidden_channels
        self.out_channels = channels if out_channels is None else out_channels
        self.num_experts, self.top_k, self.activation = num_experts, top_k, activation
        self.normalize = top_k > 1 if normalize is None else normalize
        self._experts = Partition.even(num_experts, job.graph.size)
        mine = torch.arange(*self._experts.offsets[job.graph.rank : job.graph.rank + 2])

        def per_expert(*shape: int) -> ShardedParameter:
            return ShardedParameter(torch.empty(len(mine), *shape), mine, num_experts)

        self.router = nn.Linear(channels, num_experts, bias=False)
        self.weight1, self.bias1 = (
            per_expert(hidden_channels, channels),
            per_expert(hidden_channels),
        )
        self.weight2 = per_expert(self.out_channels, hidden_channels)
        self.bias2 = per_expert(self.out_channels)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does, from a stream of each expert's own. Not collective."""
        self.router.reset_parameters()
        seeds = torch.randint(2**62, (self.num_experts,), device="cpu")
        for place, seed in enumerate(seeds[self.weight1.row_ids].tolist()):
            stream = torch.Generator().manual_seed(seed)
            for weight, bias in (self.weight1, self.bias1), (self.weight2, self.bias2):
                for values in weight[place], bias[place]:
                    uniform = torch.rand(values.shape, generator=stream, device="cpu")
                    values.copy_((2 * uniform - 1) / weight.shape[2] ** 0.5)

    @operation(_OP)
    def forward(self, x: Tensor | DistTensor, *, return_balance_loss: bool = False) -> Any:
        """`x` is `[..., channels]`.

        With `return_balance_loss` the result is `(y, loss)`, and the call is collective over all
        ranks. The loss is `num_experts * sum(share of choices * mean probability)` over the
        experts: 1 if they are used evenly. It is a `gs.mean_loss`, to be added to the step's loss.
        Inside a model under `gs.parallelize` it is a whole tensor, which `gs.mean_loss` takes.
        """
        job = current_job()
        with (job.world if return_balance_loss else job.graph).checking():
            local = self._checked(x)
        rows, total = local.reshape(-1, self.channels), ACCUMULATOR[self.router.weight.dtype]
        with torch.autocast(rows.device.type, enabled=False):  # rounding would change the routes
            probabilities = F.linear(rows.to(total), self.router.weight.to(total)).softmax(1)
        gates, choices = probabilities.topk(self.top_k)
        gates = gates / gates.sum(1, keepdim=True) if self.normalize else gates
        plan, loads, totals = self._route(choices.reshape(-1), return_balance_loss)
        received = dist_scatter(rows.repeat_interleave(self.top_k, 0), plan)
        answers = dist_gather(self._run_experts(received, loads), plan).unflatten(0, gates.shape)
        y = (answers * gates[:, :, None]).sum(1).to(answers.dtype)
        y = y.view(*local.shape[:-1], self.out_channels)
        result = DistTensor(y, x.partition, x.dim) if isinstance(x, DistTensor) else y
        if not return_balance_loss:
            return result
        shares = totals.to(probabilities) * (self.num_experts / max(int(totals.sum()), 1))
        return result, mean_loss((probabilities * shares).sum(1))

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.hidden_channels}, {self.num_experts}, top_k={self.top_k}"

    def _checked(self, x: Tensor | DistTensor) -> Tensor:
        job = current_job()
        local = unwrap("x", x, 0, job.device)[0]
        check_features(self, local, self.router.weight)
        if len(self._experts.sizes) != job.graph.size:
            raise ValueError(
                f"this MoE was built for a graph group of {len(self._experts.sizes)} ranks, "
                f"but this one has {job.graph.size}; build it anew and use gs.load"
            )
        return local

    def _route(self, choices: Tensor, everywhere: bool) -> tuple[Plan, list[int], Tensor]:
        """Collective. Give each choice a row on its expert's rank, ordered by expert, then rank.

        Also counts the rows of the local experts, and of all (`everywhere`: over all replicas).
        """
        job = current_job()
        group = job.world if everywhere else job.graph
        group.check_collective(
            header(_OP, experts=self.num_experts, top_k=self.top_k, balance=everywhere)
        )
        by_expert = kernels_for(choices.device).group(choices, self.num_experts)
        shared = torch.tensor(group.all_gather_json(by_expert.ptr.diff().tolist()), device="cpu")
        counts = shared[job.graph.ranks] if everywhere else shared
        loads = counts.sum(0)
        first = loads.cumsum(0) - loads + counts[: job.graph.rank].sum(0)
        index = (first.to(choices.device) - by_expert.ptr[:-1])[choices]
        index[by_expert.col] += torch.arange(len(choices), device=choices.device)
        per_rank = loads.split(self._experts.sizes)
        plan = Plan(index, Partition(int(each.sum()) for each in per_rank))
        return plan, per_rank[job.graph.rank].tolist(), shared.sum(0)

    def _run_experts(self, rows: Tensor, loads: list[int]) -> Tensor:
        stacks: list[Tensor] = [self.weight1, self.bias1, self.weight2, self.bias2]
        if not loads:  # a rank without experts must still be part of the backward
            stacks, loads = [stack.sum(0, keepdim=True) for stack in stacks], [0]
        return torch.cat(
            [
                F.linear(self.activation(F.linear(part, weight1, bias1)), weight2, bias2)
                for part, weight1, bias1, weight2, bias2 in zip(
                    rows.split(loads), *stacks, strict=True
                )
            ]
        )
