// A backward pass inherits its caller's autocast, which would lower the gradients of FP32 ops. And the optimizer step
// that follows it changes the weights, which libtorch's cache of their casts does not notice.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>

#include <memory>

namespace castplan::detail {

/// While it lives, a backward pass that this thread starts acts as it does after the region has ended.
class BackwardLeavesRegion {
 public:
  BackwardLeavesRegion()
      : handle_(at::addThreadLocalCallback(
            at::RecordFunctionCallback(&leave_region).scopes({at::RecordScope::BACKWARD_FUNCTION}))) {}

  BackwardLeavesRegion(const BackwardLeavesRegion&) = delete;
  BackwardLeavesRegion& operator=(const BackwardLeavesRegion&) = delete;
  ~BackwardLeavesRegion() { at::removeCallback(handle_); }

 private:
  // It runs before each node, and the engine restores the thread's state after that node.
  static std::unique_ptr<at::ObserverContext> leave_region(const at::RecordFunction&) {
    for (const auto device : at::autocast::_AUTOCAST_SUPPORTED_DEVICES) {
      at::autocast::set_autocast_enabled(device, false);
    }
    at::autocast::clear_cache();
    return nullptr;
  }

  at::CallbackHandle handle_;
};

}  // namespace castplan::detail
