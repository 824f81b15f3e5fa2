// What really ran: the dtypes of the matmuls, convolutions, attention and recurrent kernels in a scope.
#pragma once

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>

namespace castplan {

/// The number of calls, by op name and dtype: `{{"aten::addmm", torch::kHalf}, 2}`.
using AuditCounts = std::map<std::pair<std::string, at::ScalarType>, int64_t>;

namespace detail {

/// Kernels only: `linear`, `matmul`, `einsum` and `conv2d` are seen as the ones that they call.
inline bool is_heavy_kernel(std::string_view name) {
  static constexpr std::string_view names[] = {
      "aten::mm", "aten::addmm", "aten::addmm_", "aten::_addmm_activation", "aten::bmm", "aten::baddbmm",
      "aten::baddbmm_", "aten::addbmm", "aten::addbmm_", "aten::mv", "aten::addmv", "aten::addmv_", "aten::dot",
      "aten::convolution", "aten::_convolution", "aten::convolution_backward", "aten::_cudnn_rnn",
      "aten::_cudnn_rnn_backward"};
  static constexpr std::string_view families[] = {
      "aten::_scaled_dot_product_flash", "aten::_scaled_dot_product_efficient", "aten::_scaled_dot_product_cudnn",
      "aten::cudnn_convolution",         "aten::mkldnn_convolution",            "aten::mkldnn_linear",
      "aten::mkldnn_rnn_layer",          "mkldnn::_convolution",                "mkldnn::_linear"};
  const auto begins = [name](std::string_view family) { return name.substr(0, family.size()) == family; };
  return std::find(std::begin(names), std::end(names), name) != std::end(names) ||
         std::any_of(std::begin(families), std::end(families), begins);
}

/// libtorch's callbacks carry no state. Its debug info does, and follows work into autograd's threads as they do.
class AuditLog final : public c10::DebugInfoBase {
 public:
  // The kinds are a closed list in the oldest supported libtorch, and nothing but its own tests uses this one.
  static c10::DebugInfoKind kind() { return c10::DebugInfoKind::TEST_INFO_2; }
  static AuditLog* innermost() { return dynamic_cast<AuditLog*>(c10::ThreadLocalDebugInfo::get(kind())); }

  void add(const char* op, at::ScalarType dtype) {
    if (outer_) {
      outer_->add(op, dtype);
    }
    const std::lock_guard<std::mutex> lock(mutex_);
    ++counts_[{op, dtype}];
  }

  AuditCounts counts() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return counts_;
  }

  bool is_outermost() const { return outer_ == nullptr; }

 private:
  AuditLog* outer_ = innermost();  // the chain of debug info keeps it alive
  mutable std::mutex mutex_;
  AuditCounts counts_;
};

/// Lives as long as a heavy call. Calls inside it, such as autocast's repeat with cast arguments, are the same work.
struct HeavyCall final : at::ObserverContext {
  HeavyCall() { is_running() = true; }
  ~HeavyCall() override { is_running() = false; }

  static bool& is_running() {
    thread_local bool running = false;
    return running;
  }

  static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& call) {
    return !is_running() && is_heavy_kernel(call.name()) ? std::make_unique<HeavyCall>() : nullptr;
  }

  // The arguments are recorded before autocast casts them. The result has the dtype that the kernel was given.
  static void end(const at::RecordFunction& call, at::ObserverContext* heavy) {
    auto* log = heavy ? AuditLog::innermost() : nullptr;
    if (log == nullptr) {
      return;
    }
    for (const auto& output : call.outputs()) {
      if (output.isTensor() && output.toTensor().defined()) {
        log->add(call.name(), output.toTensor().scalar_type());
        return;
      }
    }
  }
};

}  // namespace detail

/// Counts the heavy kernels that run until the end of the scope: on this thread, in its backward passes, and in
/// functions wrapped by `carry_region`.
class Audit {
 public:
  [[nodiscard]] Audit() {
    if (log_->is_outermost()) {
      at::RecordFunctionCallback observer(detail::HeavyCall::begin, detail::HeavyCall::end);
      callback_ = at::addThreadLocalCallback(observer.needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
    }
  }

  Audit(const Audit&) = delete;
  Audit& operator=(const Audit&) = delete;

  ~Audit() {
    if (log_->is_outermost()) {
      at::removeCallback(callback_);
    }
  }

  AuditCounts counts() const { return log_->counts(); }

  /// How many calls ran in `dtype`.
  int64_t count(at::ScalarType dtype) const {
    int64_t total = 0;
    for (const auto& [kernel, calls] : counts()) {
      total += kernel.second == dtype ? calls : 0;
    }
    return total;
  }

  friend std::ostream& operator<<(std::ostream& out, const Audit& audit) {
    const auto counts = audit.counts();
    for (const auto& [kernel, calls] : counts) {
      out << kernel.first << "  " << kernel.second << "  x" << calls << '\n';
    }
    return counts.empty() ? out << "no matmul or convolution went through the dispatcher\n" : out;
  }

 private:
  std::shared_ptr<detail::AuditLog> log_ = std::make_shared<detail::AuditLog>();
  c10::DebugInfoGuard scope_{detail::AuditLog::kind(), log_};
  at::CallbackHandle callback_ = 0;
};

}  // namespace castplan
