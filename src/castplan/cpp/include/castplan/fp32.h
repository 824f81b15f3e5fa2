// One call in FP32, wherever it is made.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <castplan/detail/tensors.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace castplan {
namespace detail {

/// Casts the arguments of one call to FP32. A cast is a copy, so what the callee writes to it is copied back.
class Fp32Arguments {
 public:
  template <typename Argument>
  decltype(auto) widen(Argument&& argument) {
    using Type = std::decay_t<Argument>;
    if constexpr (std::is_same_v<Type, at::Tensor>) {
      return widen_tensor(argument);
    } else if constexpr (std::is_same_v<Type, std::optional<at::Tensor>>) {
      return argument ? Type(widen_tensor(*argument)) : Type();
    } else if constexpr (std::is_same_v<Type, c10::IValue>) {
      return map_tensors(argument, [this](const at::Tensor& tensor) { return widen_tensor(tensor); });
    } else if constexpr (std::is_same_v<Type, std::vector<at::Tensor>> || std::is_same_v<Type, at::TensorList> ||
                         std::is_same_v<Type, std::vector<c10::IValue>>) {
      std::vector<typename Type::value_type> items;
      for (const auto& item : argument) {
        items.push_back(widen(item));
      }
      return items;
    } else {
      return std::forward<Argument>(argument);
    }
  }

  void write_back() const {
    for (const auto& cast : casts_) {
      if (cast.copy._version() != cast.version) {
        cast.original.copy_(cast.copy);
      }
    }
  }

 private:
  struct Cast {
    at::Tensor original;
    at::Tensor copy;
    int64_t version;
  };

  at::Tensor widen_tensor(const at::Tensor& tensor) {
    if (!tensor.defined() || !c10::isReducedFloatingType(tensor.scalar_type())) {
      return tensor;
    }
    for (const auto& cast : casts_) {
      if (cast.original.is_same(tensor)) {
        return cast.copy;
      }
    }
    const auto copy = versioned_copy(tensor);
    casts_.push_back({tensor, copy, copy._version()});
    return copy;
  }

  static at::Tensor versioned_copy(const at::Tensor& tensor) {
    if (!c10::InferenceMode::is_enabled()) {
      return tensor.to(at::kFloat);
    }
    const c10::InferenceMode ordinary_tensors(false);  // an inference tensor does not count its changes
    const at::NoGradGuard no_grad;
    return tensor.to(at::kFloat);
  }

  std::vector<Cast> casts_;
};

}  // namespace detail

/// Calls `function` with autocast off on every device, and with its low tensor arguments cast to FP32.
/// The result is not cast. Tensors that `function` captures are not cast either.
template <typename Function, typename... Arguments>
auto run_in_fp32(Function&& function, Arguments&&... arguments) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  detail::Fp32Arguments casts;
  const auto call = [&](auto&&... widened) {
    // A function may take `at::Tensor&`, which a fresh copy binds to only as an lvalue.
    if constexpr (std::is_invocable_v<Function&, decltype(widened)...>) {
      return std::invoke(function, std::forward<decltype(widened)>(widened)...);
    } else {
      return std::invoke(function, widened...);
    }
  };
  if constexpr (std::is_void_v<decltype(call(casts.widen(std::forward<Arguments>(arguments))...))>) {
    call(casts.widen(std::forward<Arguments>(arguments))...);
    casts.write_back();
  } else {
    auto result = call(casts.widen(std::forward<Arguments>(arguments))...);
    casts.write_back();
    return result;
  }
}

}  // namespace castplan
