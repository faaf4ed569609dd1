// What a CUDA build of torch registers for the device: its guard, events, generators and hooks.
// Through these, autograd, futures, torch.Stream and torch.Event work with the late streams.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <memory>

#include "card.h"

namespace card {
namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  Mark mark;
  std::shared_ptr<Clock::time_point> time;  // when the stream got there, if it is timed
};

void synchronize(const char* operation, Mark mark) {
  count_sync(operation);
  reach(mark);
  raise_fault();
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  // Autograd asks once and starts a thread for each, so this cannot follow the machine's number.
  c10::DeviceIndex deviceCount() const noexcept override { return MAX_CARDS; }
  c10::Device getDevice() const override { return c10::Device(c10::kCUDA, current_device()); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < MAX_CARDS, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device() = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return torch_stream(current_stream(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return torch_stream(new_stream(device.index()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return torch_stream(std::exchange(current_stream(stream.device_index()), stream_of(stream)));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return (void*)stream.id(); }
  bool queryStream(const c10::Stream& stream) const override {
    return query(mark(stream_of(stream)));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize("Stream.synchronize", mark(stream_of(stream)));
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    count_sync("synchronize");
    reach_all();
    raise_fault();
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream_of(stream));
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (!*handle) *handle = new Event;
    Event& event = *static_cast<Event*>(*handle);
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {
      event.time = std::make_shared<Clock::time_point>();
      when_idle(stream_of(stream), [time = event.time] { *time = Clock::now(); });
    }
    event.mark = mark(stream_of(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) enqueue_wait(stream_of(stream), static_cast<Event*>(event)->mark);
  }
  bool queryEvent(void* event) const override {
    return !event || query(static_cast<Event*>(event)->mark);
  }
  void synchronizeEvent(void* event) const override {
    if (event) synchronize("Event.synchronize", static_cast<Event*>(event)->mark);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    const Event &a = *static_cast<Event*>(first), &b = *static_cast<Event*>(second);
    TORCH_CHECK(reached(a.mark) && reached(b.mark), "CUDA error: device not ready");
    return std::chrono::duration<double, std::milli>(*b.time - *a.time).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

struct Generator final : at::CPUGeneratorImpl {
  explicit Generator(int device) {
    device_ = c10::Device(c10::kCUDA, device);
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::CUDA);
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->set_state(*get_state());
    return copy;
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool hasCUDART() const override { return true; }
  long versionCUDART() const override { return 13000; }
  std::string showConfig() const override { return "  - an emulated card\n"; }
  int getNumGPUs() const override { return MAX_CARDS; }
  c10::DeviceIndex deviceCount() const override { return MAX_CARDS; }
  c10::DeviceIndex current_device() const override { return card::current_device(); }
  c10::DeviceIndex getCurrentDevice() const override { return card::current_device(); }
  c10::Device getDeviceFromPtr(void*) const override { return Guard().getDevice(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(device);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    static auto& generators = *[] {
      auto* made = new std::vector<at::Generator>;
      for (int each = 0; each < MAX_CARDS; each++)
        made->push_back(at::make_generator<Generator>(each));
      return made;
    }();
    return generators.at(device < 0 ? card::current_device() : device);
  }
};

}  // namespace

at::Generator default_generator(int device) { return Hooks().getDefaultGenerator(device); }

// A card's generator moves on when the operation is queued, not when it runs.
at::Generator split(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device(), "'");
  auto* source = generator.get<at::CPUGeneratorImpl>();
  std::lock_guard lock(source->mutex_);
  return at::detail::createCPUGenerator(source->random64());
}

extern "C" {

void card_register_device() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, device_allocator());
  // Importing torch has made the hooks of a build without CUDA, and it never looks for others. So
  // ours take their place in memory.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

// Makes a torch.Generator, given by its `_cdata`, the default one of its card.
void card_adopt_generator(c10::GeneratorImpl* generator) {
  const_cast<at::Generator&>(Hooks().getDefaultGenerator(generator->device().index())) =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}
}

}  // namespace card
