// Autocast regions: `torch.autocast` as RAII guards.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <castplan/detail/backward_inside.h>
#include <castplan/detail/script_casts.h>
#include <castplan/detail/weight_cache.h>

#include <optional>
#include <utility>

namespace castplan {

/// The dtype that this thread autocasts to on `device`, or nothing if autocast is off.
inline std::optional<at::ScalarType> autocast_dtype(at::DeviceType device) {
  if (at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device)) {
    return at::autocast::get_autocast_dtype(device);
  }
  return std::nullopt;
}

/// Autocast on this thread, for one device type, until the end of the scope.
/// `dtype` and `cache` default to those of the enclosing region. `backward()` runs with autocast off.
/// A CUDA guard with no CUDA warns and stays off.
///
/// Unlike Python's, regions of both dtypes may share weights, and a step inside a region leaves no stale ones.
/// On inputs that are not 2-D, libtorch's `nn::Linear` rounds once more than Python's.
class AutocastGuard {
 public:
  [[nodiscard]] explicit AutocastGuard(at::DeviceType device, std::optional<at::ScalarType> dtype = std::nullopt,
                                       bool enabled = true, std::optional<bool> cache = std::nullopt)
      : device_(checked(device)),
        was_enabled_(at::autocast::is_autocast_enabled(device)),
        previous_dtype_(at::autocast::get_autocast_dtype(device)) {
    const auto low = dtype.value_or(previous_dtype_);
    TORCH_CHECK(!enabled || low == at::kHalf || low == at::kBFloat16, "AutocastGuard: unsupported dtype ", low,
                ". Use torch::kHalf or torch::kBFloat16, or a NoAutocastGuard to stay in FP32.");
    if (enabled && device == at::kCUDA && !at::hasCUDA()) {
      TORCH_WARN_ONCE("AutocastGuard: CUDA is not available, so autocast stays off. For the CPU, pass torch::kCPU.");
      enabled = false;
    }
    const bool wants_cache = cache.value_or(cache_switch_.was_on);
    at::autocast::set_autocast_cache_enabled(wants_cache && (enabled ? lease_.try_acquire(low) : cache_switch_.was_on));
    at::autocast::set_autocast_enabled(device, enabled);
    at::autocast::set_autocast_dtype(device, low);
    at::autocast::increment_nesting();
    turned_on_ = enabled && !was_enabled_;
    if (enabled) {
      scripts_.emplace();
    }
    if (turned_on_) {
      backward_.emplace();
    }
  }

  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

  ~AutocastGuard() {
    // Depth alone is not enough: a disabled region around a training loop would keep the first step's weights.
    if (at::autocast::decrement_nesting() == 0 || turned_on_) {
      at::autocast::clear_cache();
    }
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, previous_dtype_);
  }

 private:
  static at::DeviceType checked(at::DeviceType device) {
    TORCH_CHECK(at::autocast::is_autocast_available(device), "AutocastGuard: unsupported device type ", device,
                ". Use one that libtorch has autocast for, such as torch::kCPU or torch::kCUDA.");
    return device;
  }

  at::DeviceType device_;
  bool was_enabled_;
  at::ScalarType previous_dtype_;
  bool turned_on_ = false;
  detail::CacheSwitchRestorer cache_switch_;
  detail::CacheLease lease_;
  std::optional<detail::ScriptsFollowRegion> scripts_;
  std::optional<detail::BackwardLeavesRegion> backward_;
};

/// No autocast on this thread, for one device type, until the end of the scope. It casts nothing: see `run_in_fp32`.
class NoAutocastGuard {
 public:
  [[nodiscard]] explicit NoAutocastGuard(at::DeviceType device) : region_(device, std::nullopt, /*enabled=*/false) {}

 private:
  AutocastGuard region_;
};

/// Wraps `function` so that, on any thread, it runs with the autocast state, grad mode and audits that hold here.
template <typename Function>
[[nodiscard]] auto carry_region(Function function) {
  return [state = at::ThreadLocalState(), function = std::move(function)](auto&&... arguments) -> decltype(auto) {
    const at::ThreadLocalStateGuard region(state);
    // The call may outlive the region, and then nobody would clear what it had cached.
    const detail::CacheSwitchRestorer cache_switch;
    at::autocast::set_autocast_cache_enabled(false);
    std::optional<detail::ScriptsFollowRegion> scripts;
    for (const auto device : at::autocast::_AUTOCAST_SUPPORTED_DEVICES) {
      if (!scripts && at::autocast::is_autocast_enabled(device)) {
        scripts.emplace();
      }
    }
    return function(std::forward<decltype(arguments)>(arguments)...);
  };
}

}  // namespace castplan
