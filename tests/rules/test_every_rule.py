"""Every function in the table of rules, on every kind of arguments that torch takes for it."""

import collections
import re
import warnings

import pytest
import torch
from pyg_reference import LEVELS, Sample, assert_exact, doubles
from torch import nn

from gnnscatter._rules._table import FACTORIES, RULES, name_of

# By node: x and y are [13, 4], v is [13], m is a mask and c a class. By edge: e is [41, 4], and j
# names a node. p is a whole [13, 4], and w is [4, 4].
ARGUMENTS = """
x; v; c; m; x, y; x, p; p, x; v, v; m, m; c, c + 1; x, 2; x, 0; x, 1; x, -1; x, 0, True; x, 1, 0
x, w; x.T, y; x, w[0]; w, x.T; x[:, None], x[..., None]; x[..., None].T; x[..., None], 2; x[:, None]
[x, y]; [x, p], 1; [v, v]; x, (1,); x, (4,); x, (1, 1); x, (13, 2, 2); x, 1, (2, 2); x, [1, 3], 1
x, 1, 1, 2; x, 0, 2, 7; x, 2, 1; x, 0, j; x, j; x, m; x, m[:, None]; x, 1, c[:, None]; x, c
x, 0, j, e; x, 0, j[:, None].expand(-1, 4), e; x, 1, c[:, None], v[:, None]; x, m, 3.0; c, w
x, 0, j[:, None].expand(-1, 4), e, 'amax'; m[:, None], x, y; x, m[:, None], y; p, x, w
x, torch.float64; x, 'cpu'; x, (13, 4); x, (13,), 2; x, (2, 13, 4); v[:1].sum() * x[[0], [0]]
x.sigmoid(), y.sigmoid(); x, 0.3, 2.0; x[:, :3], y[:, :3]; 'nf,ng->fg', x, y; x, w[0, :1]
x[:, None], w[:1, None]; x[:, None, None], w[:1, None, None]; x, y, w.expand(2, 4, 4); x.T[None]
x, y, w, w; x, y, w.repeat(3, 1), w.repeat(3, 1); x, (y, y), w.repeat(4, 1), w.repeat(4, 1)
x, x.shape; x, x.shape, 2.0; x.shape,; x.shape, 2.0; x.size(0),; x, [1.0]; x[:, :1], (13, 4)
x.view(13, 2, 2), 2; v, w[0]; c + 1, 7; x, y, 1; x, torch.tensor([3, 0])
x, 0, j, e, 'mean'; x, (j,), e, True; x.view(13, 2, 2)
x, 0, torch.tensor([3, 0]), w[:2]; x.view(13, 2, 2), 0, 2
x, None, None, w[0], w[1], True; torch.eye(13).roll(1, 0).to_sparse(), x
x[None], y[None], [w.repeat(3, 1)] * 2, False, 1, 0.0, False, False, False
x[None], (y[None], y[None]), [w.repeat(4, 1)] * 2, False, 1, 0.0, False, False, False
"""
ARGUMENTS = [text.strip() for text in re.split("[;\n]", ARGUMENTS) if text.strip()]
# Their results are random, unset or about the object. The files beside this one check them.
NOT_BY_VALUE = """
dropout alpha_dropout rand randn rand_like randn_like bernoulli bernoulli_ uniform_ normal_ rrelu
rrelu_ empty empty_like new_empty __repr__ __format__ __hash__ __deepcopy__ _version grad grad_fn
is_leaf output_nr retain_grad backward autograd.grad untyped_storage set_ cuda detach_
requires_grad_ view_as_real randint_like random_ exponential_ _foreach_add
"""
NOT_BY_VALUE = {*NOT_BY_VALUE.split(), "set grad", "set requires_grad"}


CRASH = ("aten.to", "aten.view")  # plain torch does, when it takes -1 for a dtype


class Calling(nn.Module):
    def __init__(self, func, text):
        super().__init__()
        self.func, self.text = [lambda *args: func(*args)], text
        self.p, self.w = nn.Parameter(torch.randn(13, 4)), nn.Parameter(torch.randn(4, 4))

    def forward(self, x, edge_index, edge_attr, batch):
        names = {"x": x * 1, "y": x.cos(), "v": x[:, 0] * 1, "m": x[:, 1] > 0, "c": batch + 0}
        names |= {"e": edge_attr, "j": edge_index[0], "p": self.p * 1, "w": self.w * 1}
        args = eval(f"[{self.text}]", names | {"torch": torch})
        if (result := self.func[0](*args)) is NotImplemented:
            raise TypeError
        return [_summary(each) for each in torch.utils._pytree.tree_leaves([result, args[0]])]


def _summary(value):
    """Two numbers that depend on each element's value and place, whether it is split or whole."""
    if not isinstance(value, torch.Tensor):
        number = isinstance(value, int | float)
        return torch.tensor([float(value) if number else sum(map(ord, str(value)))])
    weight, value = 1, value.to_dense() if value.is_sparse else value
    value = torch.view_as_real(value) if value.is_complex() else value
    for dim, size in enumerate(value.shape):
        places = torch.arange(size).double().view(-1, *[1] * (value.dim() - dim - 1))
        weight = weight + (places + dim).sin()
    total = (value.double().nan_to_num(0, 0, 0).clamp(-9, 9) * weight).sum()
    return torch.stack([total, total.new_tensor(sum(value.shape) + value.element_size())])


def walk(mesh, part, parts):
    with doubles():
        s = Sample.make(mesh)
        args = s.nodes(), s.index, s.edges(), s.batch()
    exact, wrong, wholes = collections.Counter(), [], [arg.whole for arg in args]
    functions = [f for f in RULES | FACTORIES if name_of(f) not in NOT_BY_VALUE]
    functions = [f for f in functions if str(f) not in CRASH]
    names = sorted({name_of(f) for f in functions})[part::parts]
    functions = [f for f in functions if name_of(f) in names]
    for func in functions:
        for text in ARGUMENTS:
            with doubles(), warnings.catch_warnings(action="ignore"):
                model = Calling(func, text)
                try:
                    results = model(wholes[0].requires_grad_(), *wholes[1:])
                    wholes[0].grad = None
                    if (total := sum(y.sum() for y in results)).requires_grad:
                        total.backward()
                    gradients = (each.grad for each in (wholes[0], model.p, model.w))
                    assert all(grad is None or grad.isfinite().all() for grad in gradients)
                except Exception:
                    continue
                try:
                    assert_exact(
                        mesh, model, args, [None] * len(results), levels=[LEVELS[len(text) % 2]]
                    )
                    exact[name_of(func)] += 1
                except NotImplementedError:
                    pass
                except Exception as error:
                    # `torch.ops` takes a tensor for a number, and the like. Any error will do then.
                    if str(func).startswith("aten.") and not isinstance(error, AssertionError):
                        continue
                    wrong.append(f"{func}({text}): {type(error).__name__} {str(error)[:60]!r}")
    return wrong, sorted({name_of(f) for f in functions if not exact[name_of(f)]})


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_each_rule_is_exact_or_refuses(pool, part):
    wrong, never_exact = pool.run(walk, 2, part, 8, device="cpu")[0]
    assert not wrong and not never_exact, "\n".join([*wrong, *never_exact])
