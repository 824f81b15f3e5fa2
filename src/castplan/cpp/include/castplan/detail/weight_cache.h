// libtorch keeps one cache of cast weights for the whole process, and does not note which dtype an entry has.
// A bfloat16 region would be handed the float16 weights of an outer region, or of another thread.
#pragma once

#include <ATen/autocast_mode.h>

#include <cstddef>
#include <mutex>

namespace castplan::detail {

/// The right to use the weight cache. Any number of regions may hold it at once, if they have the same dtype.
class CacheLease {
 public:
  CacheLease() = default;
  CacheLease(const CacheLease&) = delete;
  CacheLease& operator=(const CacheLease&) = delete;

  ~CacheLease() {
    if (held_) {
      const std::lock_guard<std::mutex> lock(holders().mutex);
      if (--holders().count == 0) {
        at::autocast::clear_cache();
      }
    }
  }

  bool try_acquire(at::ScalarType dtype) {
    if (thread_casts_to_other_than(dtype)) {
      return false;
    }
    const std::lock_guard<std::mutex> lock(holders().mutex);
    held_ = holders().count == 0 || holders().dtype == dtype;
    if (held_) {
      holders().dtype = dtype;
      ++holders().count;
    }
    return held_;
  }

 private:
  struct Holders {
    std::mutex mutex;
    at::ScalarType dtype = at::ScalarType::Undefined;
    std::size_t count = 0;
  };

  static Holders& holders() {
    static Holders instance;
    return instance;
  }

  // An outer region may hold no lease, as when Python opened it. And a thread has one cache switch for all devices.
  static bool thread_casts_to_other_than(at::ScalarType dtype) {
    for (const auto device : at::autocast::_AUTOCAST_SUPPORTED_DEVICES) {
      if (at::autocast::is_autocast_enabled(device) && at::autocast::get_autocast_dtype(device) != dtype) {
        return true;
      }
    }
    return false;
  }

  bool held_ = false;
};

/// Puts this thread's cache switch back as it was.
class CacheSwitchRestorer {
 public:
  CacheSwitchRestorer() = default;
  CacheSwitchRestorer(const CacheSwitchRestorer&) = delete;
  CacheSwitchRestorer& operator=(const CacheSwitchRestorer&) = delete;
  ~CacheSwitchRestorer() { at::autocast::set_autocast_cache_enabled(was_on); }

  const bool was_on = at::autocast::is_autocast_cache_enabled();
};

}  // namespace castplan::detail
