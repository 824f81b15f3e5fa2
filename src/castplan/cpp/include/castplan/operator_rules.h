// Autocast rules for custom operators. Without one, an operator gets whatever dtypes the ops before it gave.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <castplan/detail/tensors.h>
#include <torch/library.h>

#include <array>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace castplan {

/// What an operator's float arguments are cast to inside a region. float64 is left alone, as autocast leaves it.
enum class Rule {
  FP32,
  Low,    ///< the region's dtype
  Match,  ///< the widest among them; float16 with bfloat16 gives FP32
};

namespace detail {

inline constexpr std::array<at::DeviceType, 4> kRuleDevices = {at::kCPU, at::kCUDA, at::kXPU, at::kMPS};

class RuleKernel final : public c10::OperatorKernel {
 public:
  RuleKernel(Rule rule, at::DeviceType device) : rule_(rule), device_(device) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(
        at::autocast::get_autocast_dispatch_key_from_device_type(device_));
    const auto count = op.schema().arguments().size();
    const auto dtype = dtype_for(torch::jit::last(*stack, count));
    const auto cast = [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, device_); };
    for (auto index = stack->size() - count; index < stack->size(); ++index) {
      (*stack)[index] = map_tensors((*stack)[index], cast);
    }
    op.callBoxed(stack);
  }

 private:
  at::ScalarType dtype_for(c10::ArrayRef<c10::IValue> arguments) const {
    if (rule_ != Rule::Match) {
      return rule_ == Rule::Low ? at::autocast::get_autocast_dtype(device_) : at::kFloat;
    }
    std::optional<at::ScalarType> widest;
    for (const auto& argument : arguments) {
      map_tensors(argument, [&](const at::Tensor& tensor) {
        if (at::autocast::is_eligible(tensor, device_)) {
          widest = c10::promoteTypes(widest.value_or(tensor.scalar_type()), tensor.scalar_type());
        }
        return tensor;
      });
    }
    return widest.value_or(at::kFloat);
  }

  Rule rule_;
  at::DeviceType device_;
};

inline std::vector<c10::OperatorHandle> find_overloads(const std::string& name) {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> overloads;
  for (const auto& known : dispatcher.getAllOpNames()) {
    const auto overload = known.overload_name.empty() ? std::string("default") : known.overload_name;
    if (name == known.name || name == known.name + "." + overload) {
      if (const auto op = dispatcher.findSchema(known)) {
        overloads.push_back(*op);
      }
    }
  }
  TORCH_CHECK(!overloads.empty(), "register_autocast_rule: no operator \"", name,
              "\" is defined. Name it as \"library::name\", after the `def` that defines it.");
  return overloads;
}

inline void check_takes_rule(const c10::OperatorHandle& op) {
  TORCH_CHECK(!op.schema().hasAnyAliasInfo(), "register_autocast_rule: ", op.schema(),
              " writes to or views an argument, and a cast would hand it a copy. Name only the other overloads, as "
              "\"library::name.default\", or call it through run_in_fp32.");
  for (const auto device : kRuleDevices) {
    TORCH_CHECK(!op.hasKernelForDispatchKey(at::autocast::get_autocast_dispatch_key_from_device_type(device)),
                "register_autocast_rule: ", op.operator_name(), " already has an autocast rule. Keep one of the two.");
  }
}

}  // namespace detail

/// Gives a defined operator an autocast rule, for the life of the process. Autocast is off inside the operator.
/// "library::name" covers all its overloads, and "library::name.overload" one.
/// The operator may not write to or view an argument.
inline void register_autocast_rule(const std::string& name, Rule rule) {
  static std::mutex mutex;
  static std::list<torch::Library> libraries;  // a kernel stays registered while its library lives
  const std::lock_guard<std::mutex> lock(mutex);

  const auto overloads = detail::find_overloads(name);
  for (const auto& op : overloads) {
    detail::check_takes_rule(op);
  }
  for (const auto device : detail::kRuleDevices) {
    auto& library = libraries.emplace_back(torch::Library::IMPL, name.substr(0, name.find("::")),
                                           at::autocast::get_autocast_dispatch_key_from_device_type(device), __FILE__,
                                           static_cast<uint32_t>(__LINE__));
    for (const auto& op : overloads) {
      library.impl(c10::toString(op.operator_name()).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<detail::RuleKernel>(rule, device)));
    }
  }
}

}  // namespace castplan
