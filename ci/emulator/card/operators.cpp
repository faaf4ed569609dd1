// torch's operators on the card: each runs its CPU kernel on the same memory, later.
//
// The caller needs the results' shapes now. They come from a rehearsal of the kernel on zeros, once
// per combination of arguments, which also raises what a card checks on the host. An operator whose
// shapes depend on the data synchronises instead, as on a card.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <map>
#include <set>

#include "card.h"

namespace card {
namespace {

using at::Tensor;
using c10::IValue;
using Operator = c10::OperatorHandle;
using Values = std::vector<IValue>;

const c10::DispatchKeySet ON_HOST(c10::DispatchKey::CPU), ON_CARD(c10::DispatchKey::CUDA);

// For calls on host tensors in the middle of an operator.
struct Plain : c10::impl::ForceDispatchKeyGuard {
  Plain()
      : ForceDispatchKeyGuard(c10::default_included_set,
                              c10::default_excluded_set | c10::python_ks |
                                  c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

// `value` with each tensor in it replaced.
IValue map(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map(item, change));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      for (Tensor& tensor : tensors_in(value.toListRef())) found.push_back(std::move(tensor));
  }
  return found;
}

size_t extent(const Tensor& like) {
  return at::detail::computeStorageNbytes(like.sizes(), like.strides(), like.itemsize());
}

Tensor host_tensor(c10::Storage storage, const Tensor& like, int64_t offset) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), ON_HOST, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), offset);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

Tensor zeros_like(const Tensor& like) {
  void* data = calloc(extent(like) + 1, 1);
  c10::DataPtr owner(data, data, free, c10::kCPU);
  return host_tensor({{}, extent(like), std::move(owner), c10::GetCPUAllocator(), true}, like, 0);
}

// Host tensors on the memory of card tensors. They do not keep it allocated, just as a queued
// kernel does not. Tensors that are one, or share a storage, stay so.
class Aliases {
  std::map<const void*, Tensor> tensors;
  std::map<const void*, c10::Storage> storages;

 public:
  Tensor operator()(const Tensor& tensor) {
    Tensor& alias = tensors[tensor.unsafeGetTensorImpl()];
    if (alias.defined()) return alias;
    const c10::Storage& theirs = tensor.storage();
    TORCH_CHECK(!is_unmapped(theirs.data()),
                "CUDA error: an illegal memory access was encountered");
    c10::Storage& ours = storages[theirs.unsafeGetStorageImpl()];
    if (!ours) ours = {{}, theirs.nbytes(), {const_cast<void*>(theirs.data()), c10::kCPU}};
    return alias = host_tensor(ours, tensor, tensor.storage_offset());
  }
};

// A host tensor as it is now: a kernel's arguments are read when it is queued.
Tensor snapshot(const Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  Plain plain;
  return tensor.clone();
}

void queue(const std::string& name, Task task) {
  count_operation(name.c_str(), current_stream(-1));
  enqueue(current_stream(-1), name, std::move(task));
}

void catch_up() {
  reach(mark(current_stream(-1)));
  raise_fault();
}

Tensor empty_like(const Tensor& like) {
  return at::detail::empty_strided_generic(like.sizes(), like.strides(), device_allocator(),
                                           ON_CARD, like.scalar_type());
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

Values pop_arguments(const Operator& op, Values* stack) {
  const auto first = stack->end() - op.schema().arguments().size();
  Values args(std::make_move_iterator(first), std::make_move_iterator(stack->end()));
  stack->erase(first, stack->end());
  return args;
}

// The card that the operands are on. Only a host scalar that is read may be among them.
c10::Device common_device(const Operator& op, const Values& args) {
  std::optional<c10::Device> device;
  for (const Tensor& tensor : tensors_in(args))
    if (!device && tensor.is_cuda()) device = tensor.device();
  for (const IValue& arg : args)
    if (!device && arg.isDevice()) device = arg.toDevice();
  if (!device) device = c10::Device(c10::kCUDA, current_device());
  for (size_t i = 0; i < args.size(); i++) {
    const c10::Argument& argument = op.schema().arguments()[i];
    for (const Tensor& tensor : tensors_in(args[i]))
      TORCH_CHECK(tensor.device() == *device ||
                      (tensor.is_cpu() && !tensor.dim() && !is_written(argument)),
                  "Expected all tensors to be on the same device, but got ", argument.name(),
                  " is on ", tensor.device(), ", different from other tensors on ", *device,
                  " (when checking argument in method ", op.schema().name(), ")");
  }
  return *device;
}

bool depends_on_data(const Operator& op, const Values& args) {
  const std::string& name = op.schema().name();
  if (name == "aten::index") return false;  // its masks have become positions
  if (name == "aten::repeat_interleave") return args[1].isNone();
  for (const c10::Argument& result : op.schema().returns())
    if (result.type()->kind() != c10::TypeKind::TensorType &&
        result.type()->kind() != c10::TypeKind::ListType)
      return true;
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
         name.find("unique") != std::string::npos;
}

// The arguments for the CPU kernel, with `replace` applied to the card's tensors.
Values for_host(const Values& args, const std::function<Tensor(const Tensor&)>& replace) {
  Values changed;
  for (const IValue& arg : args) {
    if (arg.isDevice())
      changed.emplace_back(c10::Device(c10::kCPU));
    else
      changed.push_back(map(arg, [&](auto& t) { return t.is_cuda() ? replace(t) : snapshot(t); }));
  }
  return changed;
}

Values call_on_host(const Operator& op, Values args) {
  Plain plain;
  op.redispatchBoxed(ON_HOST, &args);
  return args;
}

// Appends all of an argument that can bear on the shapes of the results.
void describe(const IValue& value, std::string& key) {
  const auto add = [&](auto word) { key.append((const char*)&word, sizeof word); };
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    add('t'), add(tensor.scalar_type()), add(tensor.dim());
    add(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    for (int64_t i = 0; i < tensor.dim(); i++) add(tensor.sizes()[i]), add(tensor.strides()[i]);
  } else if (value.isList()) {
    add('[');
    for (const IValue& item : value.toListRef()) describe(item, key);
    add(']');
  } else if (value.isInt()) {
    add('i'), add(value.toInt());
  } else if (value.isDouble()) {
    add('d'), add(value.toDouble());
  } else if (value.isBool()) {
    add('b'), add(value.toBool());
  } else if (value.isString()) {
    add('s'), key += value.toStringRef(), add('\0');
  } else {
    add(value.isNone() ? '-' : '?');
  }
}

// The results of a call, as host tensors that have a shape but no data.
using Shapes = std::shared_ptr<const Values>;

// Nothing if the kernel accepts neither zeros nor ones, which a divisor may need.
Shapes rehearse(const Operator& op, const Values& args) {
  static auto& known = *new std::unordered_map<std::string, Shapes>;
  static auto& mutex = *new std::mutex;
  std::string key = op.schema().name() + op.schema().overload_name();
  for (const IValue& arg : args) describe(arg, key);
  {
    std::lock_guard lock(mutex);
    if (auto found = known.find(key); found != known.end()) return found->second;
  }
  Plain plain;
  for (const bool ones : {false, true}) {
    Values dummies = for_host(args, [&](const Tensor& tensor) {
      return ones ? zeros_like(tensor).fill_(1) : zeros_like(tensor);
    });
    for (IValue& arg : dummies)
      if (arg.isGenerator()) arg = arg.toGenerator().clone();
    // The counts must add up to the size that the caller has promised.
    if (op.schema().name() == "aten::repeat_interleave" && dummies[0].toTensor().numel())
      dummies[0].toTensor().select(0, 0).fill_(args[1].toInt());
    Values results;
    try {
      results = call_on_host(op, std::move(dummies));
    } catch (const std::exception&) {
      continue;
    }
    for (IValue& result : results)
      result = map(result, [](auto& t) { return host_tensor({{}, 0, c10::DataPtr()}, t, 0); });
    std::lock_guard lock(mutex);
    if (known.size() > 50000) known.clear();
    return known[key] = std::make_shared<Values>(std::move(results));
  }
  return nullptr;
}

const Tensor& written_argument(const Operator& op, const Values& args, size_t result) {
  const c10::AliasInfo& wanted = *op.schema().returns()[result].alias_info();
  const auto& arguments = op.schema().arguments();
  size_t i = 0;
  while (!is_written(arguments.at(i)) || *arguments[i].alias_info() != wanted) i++;
  return args[i].toTensor();
}

// The card's tensors for results like these: the argument that each is written to, or a new one.
Values results_like(const Operator& op, const Values& args, const Values& shapes) {
  Values results;
  for (size_t r = 0; r < shapes.size(); r++) {
    if (!is_written(op.schema().returns()[r])) {
      results.push_back(map(shapes[r], empty_like));
      continue;
    }
    const Tensor &out = written_argument(op, args, r), &like = shapes[r].toTensor();
    if (out.sizes() != like.sizes()) out.resize_(like.sizes());
    results.push_back(out);
  }
  return results;
}

void deliver(const std::vector<Tensor>& targets, const Values& results) {
  const std::vector<Tensor> made = tensors_in(results);
  for (size_t i = 0; i < targets.size(); i++) {
    TORCH_CHECK(targets[i].sizes() == made.at(i).sizes(),
                "the emulator does not know that this operator's shapes depend on its data");
    if (targets[i].const_data_ptr() != made[i].const_data_ptr()) targets[i].copy_(made[i]);
  }
}

// Any operator that computes.
void compute(const Operator& op, Values* stack) {
  Values args = pop_arguments(op, stack);
  const auto& arguments = op.schema().arguments();
  const std::string& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(c10::DispatchKey::CPU), name,
                              " has no CPU kernel, so the emulated card cannot run it");
  c10::DeviceGuard guard(common_device(op, args));
  for (size_t i = 0; i < args.size(); i++)
    if (arguments[i].name() == "generator")
      args[i] = split(args[i].isNone() ? default_generator(-1) : args[i].toGenerator());

  const bool synchronises = depends_on_data(op, args);
  const Shapes shapes = synchronises ? nullptr : rehearse(op, args);
  Aliases alias;
  Values results, early;
  if (shapes) {
    results = results_like(op, args, *shapes);
  } else {
    if (synchronises) count_sync(name.c_str());
    catch_up();
    Values now = for_host(args, Aliases());
    for (size_t i = 0; i < args.size(); i++)  // the kernel may resize these
      if (arguments[i].is_out()) now[i] = map(now[i], zeros_like);
    early = call_on_host(op, std::move(now));
    results = results_like(op, args, early);
  }
  std::vector<Tensor> targets = tensors_in(results);
  for (Tensor& target : targets) target = alias(target);
  if (shapes)
    queue(name, [op, targets, later = for_host(args, std::ref(alias))] {
      deliver(targets, call_on_host(op, later));
    });
  else if (!targets.empty())
    queue(name, [targets, early] { deliver(targets, early); });
  stack->insert(stack->end(), results.begin(), results.end());
}

// The CPU's kernel suits any device if it only makes a view, or only calls other operators.
void as_on_host(const Operator& op, Values* stack) { op.redispatchBoxed(ON_HOST, stack); }

bool is_view(const Operator& op) {
  const auto& results = op.schema().returns();
  return op.hasTag(at::Tag::inplace_view) ||
         (!results.empty() && results[0].alias_info() && !is_written(results[0]));
}

// An operator that takes or gives a sparse tensor runs at once, on copies.
void compute_sparse(const Operator& op, Values* stack) {
  const Values args = pop_arguments(op, stack);
  const c10::Device device = common_device(op, args);
  const bool before = std::exchange(uncounted, true);
  const std::shared_ptr<void> restore(nullptr, [&](void*) { uncounted = before; });
  Plain plain;
  Values results = for_host(args, [](const Tensor& tensor) { return tensor.cpu(); });
  op.callBoxed(&results);
  for (size_t r = 0; r < results.size(); r++) {
    if (!is_written(op.schema().returns()[r])) {
      stack->push_back(map(results[r], [&](const Tensor& made) { return made.to(device); }));
      continue;
    }
    const Tensor &out = written_argument(op, args, r), &made = results[r].toTensor();
    if (out.layout() == c10::kStrided) out.resize_(made.sizes());
    stack->push_back(out.copy_(made.to(device)));
  }
}

template <c10::DispatchKey on_host>
void sparse_operator(const Operator& op, Values* stack) {
  // These only put a sparse tensor together from dense ones, or take it apart.
  static const std::set<std::string> structural = {
      "_coalesced_", "_dimI", "_dimV", "_nnz", "_sparse_coo_tensor_with_dims",
      "_sparse_coo_tensor_with_dims_and_tensors", "clone", "copy_", "copy_sparse_to_sparse_",
      "dense_dim", "empty", "empty_like", "is_coalesced", "resize_", "resize_as_sparse_",
      "sparse_dim", "sparse_resize_", "sparse_resize_and_clear_"};
  if (is_view(op) || structural.count(op.schema().name().substr(strlen("aten::"))))
    op.redispatchBoxed(c10::DispatchKeySet(on_host), stack);
  else
    compute_sparse(op, stack);
}

void any_operator(const Operator& op, Values* stack) {
  if (op.schema().name().starts_with("aten::_to_sparse")) return compute_sparse(op, stack);
  (is_view(op) ? as_on_host : compute)(op, stack);
}

// empty.memory_format(size, dtype, layout, device, pin_memory, memory_format) and
// empty_strided(size, stride, dtype, layout, device, pin_memory)
void empty(const Operator& op, Values* stack) {
  const Values args = pop_arguments(op, stack);
  const bool strided = args[1].isList();
  const auto dtype = c10::dtype_or_default(args[1 + strided].toOptional<c10::ScalarType>());
  TORCH_CHECK(!args[4 + strided].toOptional<bool>().value_or(false),
              "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(args[3 + strided].toDevice());
  const std::vector<int64_t> size = args[0].toIntVector();
  stack->emplace_back(Tensor(
      strided ? at::detail::empty_strided_generic(size, args[1].toIntVector(), device_allocator(),
                                                  ON_CARD, dtype)
              : at::detail::empty_generic(size, device_allocator(), ON_CARD, dtype,
                                          args[5].toOptional<c10::MemoryFormat>())));
}

// resize_(self, size, memory_format). The CPU's kernel would move the data at once.
void resize(const Operator& op, Values* stack) {
  const Tensor& self = stack->end()[-3].toTensor();
  const std::vector<int64_t> size = stack->end()[-2].toIntVector();
  const c10::Storage& storage = self.storage();
  const size_t bytes =
      at::detail::computeStorageNbytesContiguous(size, self.itemsize(), self.storage_offset());
  if (self.sizes() != c10::IntArrayRef(size) && bytes > storage.nbytes()) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DeviceGuard guard(self.device());
    c10::DataPtr larger = device_allocator()->allocate(bytes);
    if (storage.nbytes())
      device_allocator()->copy_data(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  as_on_host(op, stack);
}

// copy_(self, src, non_blocking)
void copy(const Operator& op, Values* stack) {
  const Values args = pop_arguments(op, stack);
  const Tensor &to = args[0].toTensor(), &from = args[1].toTensor();
  stack->push_back(to);
  if (to.is_meta() || to.is_same(from)) return;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  c10::DeviceGuard guard(to.is_cuda() ? to.device() : from.device());
  Aliases alias;
  Tensor target = alias(to), source = alias(from);
  Plain plain;
  source.expand(target.sizes());  // raises if it cannot
  if (!to.numel()) return;
  if (to.is_cpu() || from.is_cpu()) {
    const Tensor& host = to.is_cpu() ? to : from;
    const bool blocking = !args[2].toBool(), pinned = is_pinned(host.storage().data());
    if (blocking) count_sync(to.is_cpu() ? "copy to the host" : "copy to the card");
    // Only pinned memory is read or written behind the host's back.
    if (blocking || (to.is_cpu() && !pinned)) {
      catch_up();
      target.copy_(source);
      return;
    }
    if (pinned)
      record_stream(host.storage().data_ptr(), current_stream(-1));
    else
      source = source.clone();
  } else if (to.device() != from.device()) {
    enqueue_wait(current_stream(-1), mark(current_stream(from.get_device())));
  }
  queue("aten::copy_", [target, source] { target.copy_(source); });
  if (from.is_cuda()) enqueue_wait(current_stream(from.get_device()), mark(current_stream(-1)));
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
}

// As CUDA does: a mask becomes positions, and an index on the host is copied. Both synchronise.
IValue positions_on_card(const Tensor& self, const IValue& indices) {
  c10::impl::GenericList changed(indices.toList().elementType());
  for (const IValue& item : indices.toListRef()) {
    if (!item.isTensor() || !item.toTensor().defined()) {
      changed.push_back(item);
      continue;
    }
    const Tensor& index = item.toTensor();
    TORCH_CHECK(index.is_cpu() || index.device() == self.device(),
                "indices should be either on cpu or on the same device as the indexed tensor (",
                self.device(), ")");
    if (!is_mask(index)) {
      changed.push_back(index.to(self.device()));
      continue;
    }
    TORCH_CHECK_INDEX(int64_t(changed.size()) + index.dim() <= self.dim() &&
                          index.sizes() == self.sizes().slice(changed.size(), index.dim()),
                      "The shape of the mask ", index.sizes(),
                      " does not match the shape of the indexed tensor ", self.sizes());
    for (const Tensor& column : index.nonzero().unbind(1))
      changed.push_back(column.to(self.device()));
  }
  return changed;
}

// index(self, indices, ...)
void index(const Operator& op, Values* stack) {
  IValue* args = &stack->at(stack->size() - op.schema().arguments().size());
  args[1] = positions_on_card(args[0].toTensor(), args[1]);
  compute(op, stack);
}

// _index_put_impl_(self, indices, values, accumulate, unsafe)
void index_put(const Operator& op, Values* stack) {
  IValue* args = &stack->end()[-5];
  const Tensor self = args[0].toTensor(), values = args[2].toTensor();
  const std::vector<Tensor> indices = tensors_in(args[1]);
  if (values.is_cpu() && values.numel() == 1 && !args[3].toBool() && indices.size() == 1 &&
      is_mask(indices[0]) && indices[0].device() == self.device())
    return as_on_host(op, stack);  // which makes it a masked_fill_
  if (values.is_cpu() && !values.dim()) args[2] = values.to(self.device());
  index(op, stack);
}

// record_stream(self, stream)
void record(const Operator& op, Values* stack) {
  const Values args = pop_arguments(op, stack);
  record_stream(args[0].toTensor().storage().data_ptr(), stream_of(args[1].toStream()));
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
void implement(const c10::OperatorName& name, c10::DispatchKey key = c10::DispatchKey::CUDA) {
  new auto(c10::Dispatcher::singleton().registerImpl(
      name, key, c10::KernelFunction::makeFromBoxedFunction<kernel>(),
      std::nullopt, nullptr, "the emulated card"));
}

}  // namespace

extern "C" void card_register_operators() {
  using Key = c10::DispatchKey;
  auto& dispatcher = c10::Dispatcher::singleton();
  new auto(dispatcher.registerFallback(
      Key::CUDA, c10::KernelFunction::makeFromBoxedFunction<any_operator>(), "the emulated card"));
  implement<empty>({"aten::empty", "memory_format"});
  implement<empty>({"aten::empty_strided", ""});
  implement<resize>({"aten::resize_", ""});
  implement<copy>({"aten::copy_", ""});
  implement<index>({"aten::index", "Tensor"});
  implement<index>({"aten::index", "Tensor_out"});
  implement<index_put>({"aten::_index_put_impl_", ""});
  implement<record>({"aten::record_stream", ""});
  implement<as_on_host>({"aten::is_set_to", ""});
  implement<as_on_host>({"aten::native_dropout", ""});
  // A kernel for all devices takes precedence over the fallback, but where there is also one for
  // the CPU it is a slow or partial substitute.
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<Operator> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    const auto has = [&](Key key) { return op->hasKernelForDispatchKey(key); };
    if (has(Key::CPU) && !has(Key::CUDA) && has(Key::CompositeExplicitAutograd))
      implement<any_operator>(name);
    if (has(Key::SparseCPU)) implement<sparse_operator<Key::SparseCPU>>(name, Key::SparseCUDA);
    if (has(Key::SparseCsrCPU))
      implement<sparse_operator<Key::SparseCsrCPU>>(name, Key::SparseCsrCUDA);
  }
}

}  // namespace card
