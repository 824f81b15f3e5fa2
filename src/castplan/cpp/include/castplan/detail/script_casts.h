// The JIT compiles the casts of the first region that a module runs in into that module, whatever the dtype of later
// regions is. With its pass off, the dispatcher casts a script's ops as it does all others.
#pragma once

#include <c10/core/GradMode.h>
#include <torch/csrc/jit/passes/autocast.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include <cstddef>
#include <mutex>

namespace castplan::detail {

/// While it lives, scripts follow this thread's region. The pass has one switch for the whole process.
class ScriptsFollowRegion {
 public:
  ScriptsFollowRegion() {
    // The optimiser's own backward formulas take the casts to be in the graph, and fail on mixed dtypes.
    torch::jit::setGraphExecutorOptimize(was_optimising_ && !c10::GradMode::is_enabled());
    const std::lock_guard<std::mutex> lock(holders().mutex);
    if (holders().count++ == 0) {
      holders().pass_was_on = torch::jit::setAutocastMode(false);
    }
  }

  ScriptsFollowRegion(const ScriptsFollowRegion&) = delete;
  ScriptsFollowRegion& operator=(const ScriptsFollowRegion&) = delete;

  ~ScriptsFollowRegion() {
    torch::jit::setGraphExecutorOptimize(was_optimising_);
    const std::lock_guard<std::mutex> lock(holders().mutex);
    if (--holders().count == 0) {
      torch::jit::setAutocastMode(holders().pass_was_on);
    }
  }

 private:
  struct Holders {
    std::mutex mutex;
    std::size_t count = 0;
    bool pass_was_on = true;
  };

  static Holders& holders() {
    static Holders instance;
    return instance;
  }

  const bool was_optimising_ = torch::jit::getGraphExecutorOptimize();
};

}  // namespace castplan::detail
