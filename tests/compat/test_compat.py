"""Each private API of torch and PyG does what `_compat` relies on."""

import contextlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gnnscatter import _compat as c


@pytest.fixture
def x():
    return torch.ones(3, requires_grad=True)


@pytest.fixture
def graphs():
    """`graphs.compile(f)` appends each graph that dynamo makes of it."""

    class Graphs(list):
        def compile(self, function, **options):
            return torch.compile(function, backend=lambda g, _: self.append(g) or g, **options)

    torch.compiler.reset()
    return Graphs()


def test_every_name_has_a_test():
    assert set(c.__all__) - set(re.findall(r"\bc\.(\w+)", Path(__file__).read_text())) == set()


def test_the_running_node(x):
    seen = []

    def look(*_):
        seen.append((c.running_node().name(), c.in_a_functions_backward()))

    for y in x.sin(), Twice.apply(x), checkpoint(torch.sin, x, use_reentrant=True):
        y.grad_fn.register_prehook(look)
        y.sum().backward()
    assert c.running_node() is None and not c.in_a_functions_backward()
    assert seen == [("SinBackward0", False), ("TwiceBackward", True), (seen[2][0], False)]


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    backward = staticmethod(lambda ctx, grad: 2 * grad)


class Hollow(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise KeyError("dispatched")


def test_a_tensor_without_memory(x):
    hollow = c.without_memory(Hollow, x.shape, x)
    with pytest.raises(KeyError, match="dispatched"):
        hollow.sum()
    with pytest.raises(RuntimeError) as caught:
        torch.utils.dlpack.to_dlpack(hollow)
    assert c.is_missing_memory(caught.value) and not c.is_missing_memory(RuntimeError("other"))
    plain = torch.ones_like(x)
    plain.data = hollow
    with pytest.raises(NotImplementedError):
        plain.equal(x)
    c.swap_contents(hollow, 2 * x)
    assert type(hollow) is torch.Tensor and torch.autograd.grad(hollow.sum(), x)[0].eq(2).all()


def test_the_weight_of_an_l1_loss_is_found():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            found = c.weighted_l1_loss(func, args, kwargs or {})
            return func(*args, **kwargs or {}) if found is None else found

    a, b, weight = torch.rand(3, 5)
    for options in {}, {"weight": weight}, {"weight": weight, "reduction": "none"}:
        with Mode():
            found = nn.functional.l1_loss(a, b, **options)
        assert found.equal(nn.functional.l1_loss(a, b, **options))


def test_references_to_a_storage():
    storages = [torch.UntypedStorage(8)]
    assert c.is_only_reference(storages, 0)
    for hold in (lambda storage: storage), lambda storage: torch.ByteTensor().set_(storage):
        held = hold(storages[0])
        assert not c.is_only_reference(storages, 0)
        del held, hold
    assert c.is_only_reference(storages, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_repeats_is_intercepted_only_in_the_block(x, reentrant):
    with c.intercepting(lambda function: lambda *args: RUNS.append(1) or function(*args), None):
        y = checkpoint(torch.sin, x, use_reentrant=reentrant)
    later = checkpoint(torch.sin, x, use_reentrant=reentrant)
    RUNS.clear()
    (y + later).sum().backward()
    assert RUNS == [1] and x.grad.equal(2 * x.cos())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript(x):
    seen, scripted = [], torch.jit.script(nn.Linear(3, 1))

    def noting(script, its_own_call, args, kwargs):
        seen.append(script)
        return its_own_call(script, *args, **kwargs)

    with c.intercepting(None, noting):
        assert scripted(x).shape == (1,)
    scripted(x)
    assert len(seen) == 1 and c.is_script_method(seen[0]) and not c.is_script_method(torch.sin)
    assert not c.has_forward_hooks(scripted)
    assert c.script_attribute(scripted.forward.owner, "bias").equal(scripted.bias)
    assert c.script_dtype(c.script_dtype(torch.float64)) is torch.float64
    graph = scripted.forward.inlined_graph
    assert c.operator_for(graph.findNode("aten::linear"))[0] is torch.ops.aten.linear.default


def test_parameters_are_replaced_for_a_while(x):
    layer = nn.Linear(3, 3)
    bias = layer.bias
    with c.replacing_parameters(nn.Sequential(layer), {id(bias): x}):
        assert layer.bias is x and layer(0 * x).equal(x)
    assert layer.bias is bias


def test_functions_by_name():
    assert {torch.pow, torch.Tensor.__pow__} <= set(c.functions_named("pow"))
    assert torch.Tensor.shape.__get__ in c.functions_named("shape")
    assert c.is_pointwise_operator(torch.ops.aten.sin.default)
    assert not c.is_pointwise_operator(torch.ops.aten.sum)


def wrappers(mesh):
    from torch.distributed.fsdp import fully_shard

    model, x, seen = nn.Linear(1, 1), torch.ones(1), []
    nn.init.constant_(model.bias, mesh.rank)
    setattr(model, c.DDP_IGNORED, ["bias"])
    model.register_forward_hook(lambda *_: seen.append(c.running_ddp()))
    (ddp := nn.parallel.DistributedDataParallel(model))(x).backward()
    assert seen == [ddp] and c.running_ddp() is None and model.bias == mesh.rank
    before, sharded = len(c.parameters_of_fsdp()), nn.Linear(1, 2, bias=False)
    fully_shard(sharded, mesh=mesh.device_mesh["graph"])(x)
    assert [averages for _, averages in c.parameters_of_fsdp()[before:]] == [True]


def test_ddp_and_fsdp(pool):
    pool.run(wrappers, 2, device="cpu")


def test_a_compiled_function_takes_a_subclass(x):
    class Marked(torch.Tensor):
        pass

    with contextlib.ExitStack() as cleanup:
        c.let_graphs_take_subclasses(cleanup)
        assert torch.compile(lambda x: x + 1, backend="aot_eager")(x.as_subclass(Marked)).equal(
            x + 1
        )
    assert torch._functorch.config.check_custom_op_aliasing


def test_compiled_functions_run_eagerly(x, graphs):
    compiled = graphs.compile(lambda x: x + 1)
    with c.running_eagerly():
        compiled(x)
    assert not graphs and compiled(x).equal(x + 1) and graphs


def test_a_chunks_place():
    place = c.storage_info("file", 1, 2)
    assert (place.relative_path, place.offset, place.length) == ("file", 1, 2)


def test_trees(x):
    assert c.tree_leaves({"a": [x, 1]})[1] == 1
    assert c.tree_map_only(int, str, (1, [2.0])) == ("1", [2.0])


LIBRARY = torch.library.Library("gnnscatter_test", "DEF")
RUNS = []


class _Twice(c.SingleLevelFunction):
    forward = staticmethod(lambda ctx, x, done: done[0])
    backward = staticmethod(lambda ctx, grad: (2 * grad, None))


def _autograd(keys, x):
    with c.never_recomputed():
        result = c.redispatch_below_autograd(twice, keys, (x,))
    with c.allow_single_level_function():
        return _Twice.apply(x, (result,))


LIBRARY.define("twice(Tensor x) -> Tensor")
twice = torch.ops.gnnscatter_test.twice.default
LIBRARY.impl("twice", lambda x: RUNS.append(1) or x * 2, "CPU")
LIBRARY.impl("twice", torch.empty_like, "Meta")
LIBRARY.impl("twice", _autograd, "Autograd", with_keyset=True)


def test_a_single_level_function_is_an_autograd_kernel_under_func():
    assert torch.func.grad(lambda x: twice(x).square())(torch.tensor(1.0)) == 8


def test_a_checkpoint_does_not_repeat_what_is_never_recomputed(x):
    def step(x):
        return checkpoint(lambda x: twice(x).sin(), x, use_reentrant=False)

    y = torch.compile(step, backend="aot_eager", fullgraph=True)(x)
    RUNS.clear()
    y.sum().backward()
    assert not RUNS and torch.allclose(x.grad, 2 * (2 * x).cos())


def test_autograd_nodes_are_numbered_in_order(x):
    old, number, new = x * 2, c.next_autograd_node(), x * 3
    assert [c.was_made_since(each, number) for each in (x, old, new)] == [False, False, True]
    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(lambda: c.was_made_since(new, c.next_autograd_node())).result()


def test_modes_can_be_turned_on_again(x):
    with BaseTorchFunctionMode(), c.without_torch_function():
        assert not torch.overrides.has_torch_function_unary(x)
        with c.with_torch_function():
            assert torch.overrides.has_torch_function_unary(x)


def test_hooks_are_seen():
    module = nn.ReLU()
    for register in module.register_forward_hook, nn.modules.module.register_module_forward_hook:
        with register(print):
            assert c.has_hooks(module)
        assert not c.has_hooks(module)


@pytest.mark.parametrize("whole", [False, True])
def test_the_graph_is_broken_only_where_that_is_allowed(x, whole):
    def step(x):
        x = x.sin()
        if not c.needs_one_graph():
            c.break_graph()
        return x.cos()

    torch.compiler.reset()
    found = []
    torch.compile(step, backend=lambda graph, _: found.append(graph) or graph, fullgraph=whole)(x)
    assert len(found) == 2 - whole


def test_compiled_code_follows_the_number_of_threads(x):
    step = torch.compile(lambda x: x * c.thread_count(), backend="eager", fullgraph=True)
    threads = torch.get_num_threads()
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            assert step(x)[0] == count
    finally:
        torch.set_num_threads(threads)


def test_only_compiled_code_gets_a_decomposition():
    LIBRARY.define("same(Tensor x) -> Tensor")
    LIBRARY.impl("same", torch.clone, "CompositeExplicitAutograd")
    same, x = torch.ops.gnnscatter_test.same.default, torch.ones(2)
    c.decompose_when_compiled(same, torch.neg, LIBRARY)
    compiled = torch.compile(lambda x: same(x), backend="aot_eager", fullgraph=True)
    assert torch.equal(same(x), x) and torch.equal(compiled(x), -x)


def test_what_watches_the_operators(x):
    def state():
        return c.in_forward_mode(), c.transforms_active(), c.is_intercepted()

    def mapped(row):
        assert state() == (False, True, True) and c.has_storage(x) and not c.has_storage(row)
        with c.without_transforms():
            torch.rand(())  # which vmap refuses
        return row

    assert state() == (False, False, False)
    with forward_ad.dual_level():
        assert state() == (True, False, True)
    with FlopCounterMode(display=False):
        assert state() == (False, False, True)
    torch.func.vmap(mapped)(x)


def test_forward_grad_is_off_within_a_function(x):
    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * c.is_forward_grad_enabled())

    assert c.is_forward_grad_enabled() and not Probe.apply(x).any()


def test_callbacks_of_a_backward(x):
    events = []

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            c.at_end_of_backward(lambda: events.append("end"))
            c.after_this_backward_node(lambda: events.append("node"))
            events.append(c.current_backward())
            return grad

    x.register_hook(lambda _: events.append("leaf"))
    y = Probe.apply(x).sum()
    for _ in range(2):
        y.backward(retain_graph=True)
    assert events[1:4] == events[5:] == ["node", "leaf", "end"]
    assert c.current_backward() == -1 and 0 <= events[0] != events[4]


def test_the_code_of_a_function_is_told_from_other_code(x):
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(c.in_a_functions_forward())
            return x.clone()

    with torch.inference_mode():
        assert not c.in_a_functions_forward()
    x = x.detach().requires_grad_()
    assert not c.is_a_checkpoint(Noting.apply(x).grad_fn) and seen == [True]
    assert c.is_a_checkpoint(checkpoint(torch.sin, x, use_reentrant=True).grad_fn)


def test_a_backward_knows_which_gradients_are_wanted(x):
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, _, a, b, constant):
            return a + b

        @staticmethod
        def backward(ctx, grad):
            seen.append(c.wanted_gradients(ctx))
            return None, grad, grad, None

    a, b = (x.detach().requires_grad_() for _ in "ab")
    y = Noting.apply(None, a * 2, b * 2, x.detach()).sum()
    torch.autograd.grad(y, a, retain_graph=True), y.backward()
    assert seen == [[True, False, False], [True, True, False]]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripts_attribute_is_set():
    script = torch.jit.script(torch.nn.Dropout())
    c.set_script_attribute(script.forward.owner, "training", False)
    assert not script.training


def test_the_saved_tensors_hook():
    assert c.saved_tensors_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        assert c.saved_tensors_hook() is torch.clone


def test_views_are_replayed(x):
    with c.replaying_views():
        view = (base := x * 1).view(1, 3)
    base.mul_(2)
    assert view.grad_fn.name() == "ViewBackward0"


def test_versions():
    counter = torch.zeros(1).add_(1)
    assert c.version(counter) == 1
    c.set_version(counter, 7)
    assert c.version(counter.add_(1)) == 8


def test_function_modes_and_subclasses(x):
    class Refusing(torch.Tensor):
        __torch_function__ = classmethod(lambda *_, **__: NotImplemented)

    with BaseTorchFunctionMode() as mode:
        with c.without_modes(None):
            assert c.function_modes() == [mode]
        with c.without_modes(mode):
            assert not c.function_modes()
    y = c.make_subclass(Refusing, x.detach(), True)
    with c.without_torch_function():
        assert type(y) is Refusing and y.requires_grad and y.data_ptr() == x.data_ptr()
    with c.without_subclasses():
        assert y.sum() == 3


def test_aten_overloads():
    assert torch.ops.aten.add.Scalar in c.aten_overloads("add")
    assert c.aten_overloads("nothing") == c.aten_overloads("name") == []


def test_profiler_enabled():
    with torch.autograd.profiler.profile():
        assert c.profiler_enabled()
    assert not c.profiler_enabled()


def test_code_that_dynamo_leaves_alone(x, graphs):
    def inner(x):
        return x.sin()

    hidden = c.opaque(inner)
    graphs.compile(lambda x: hidden(x))(x)
    graphs.compile(c.skip_frame(lambda x: inner(x).cos(), callees=True))(x)
    assert not graphs
    graphs.compile(c.skip_frame(lambda x: inner(x).tan(), callees=False))(x)
    assert len(graphs) == 1 and "sin" in graphs[0].code and "tan" not in graphs[0].code


def test_marked_rows_compile_once(graphs):
    compiled = graphs.compile(lambda x: x + 1)
    for rows in 3, 4:
        c.mark_rows_dynamic(x := torch.ones(rows))
        compiled(x)
    assert len(graphs) == 1


def _note(*values):
    RUNS.append(values)


def test_a_call_while_tracing_gets_the_traced_values(x, graphs):
    def step(x):
        c.while_tracing(_note, x, (f"{x.shape[0]} rows", [x.shape[0]]), ValueError)
        return x + 1

    RUNS.clear()
    graphs.compile(step, fullgraph=True, dynamic=True)(x)
    assert RUNS[0][0].fake_mode and RUNS[0][1:] == (("3 rows", [3]), ValueError)


def test_modules(graphs):
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("passing", torch.ones(1), persistent=False)
    assert c.non_persistent_buffers(module) == {"passing"}
    assert c.uncompiled(module) is c.uncompiled(graphs.compile(module)) is module


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_a_cuda_build_has_the_names():
    assert callable(torch._C._cuda_getCurrentRawStream) and callable(dist.ProcessGroup._get_backend)
    grouping = ("_group_start", "_group_end") if torch.__version__ < "2.16" else ()
    assert {*grouping, "abort", "supports_coalescing"} <= set(dir(dist.ProcessGroupNCCL))


@pytest.mark.parametrize("has_group_calls", [True, False])
def test_nccl_backends_are_grouped_with_or_without_calls_of_their_own(has_group_calls):
    group = mock.Mock(spec=dist.ProcessGroup)
    names = ["abort", *["_group_start", "_group_end"] * has_group_calls]
    group._get_backend = mock.Mock(side_effect=[backend := mock.Mock(spec=names)])
    group.attach_mock(backend, "backend")
    with c.grouped_nccl_backends([group]) as backends:
        backends[0].abort()
    start, end = "_start_coalescing", "_end_coalescing"
    if has_group_calls:
        start, end = "backend._group_start", "backend._group_end"
    assert [name for name, _, _ in group.mock_calls[1:4]] == [start, "backend.abort", end]


def _on_a_card(mesh):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert c.raw_cuda_stream(mesh.device) == stream.cuda_stream
    with c.grouped_nccl_backends([mesh.graph_group, mesh.data_group]) as backends:
        assert len({id(backend) for backend in backends if callable(backend.abort)}) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_streams_and_nccl_backends(pool):
    pool.run(_on_a_card, 1, device="cuda", backend="torch")


def test_pyg():
    pyg = pytest.importorskip("torch_geometric")
    data = pyg.data.HeteroData({"a": {"x": torch.ones(1)}})
    assert [c.pyg_store_type(store) for store in data.stores] == [None, "a"]
    sources = Path(sys.modules["torch_geometric.nn.conv"].__file__).parent.glob("*.py")
    caches = {
        name for file in sources for name in re.findall(r"self\.(_cached\w+)", file.read_text())
    }
    assert caches == c.PYG_CACHES | {c.PYG_MATRIX_CACHE}
