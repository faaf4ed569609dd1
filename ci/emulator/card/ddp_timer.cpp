// DistributedDataParallel insists on a timer for its device. This one measures nothing.
#include <c10/core/Device.h>
#include <c10/util/Registry.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace c10d {
namespace {

struct NoTimer final : Timer {
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)

}  // namespace
}  // namespace c10d
