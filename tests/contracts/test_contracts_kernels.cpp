// The custom kernels of test_contracts_cpp.py. They share one file because each takes long to compile.
#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

namespace {

// Takes any float dtypes, and gives the first.
at::Tensor gate(const at::Tensor& x, const at::Tensor& gate) {
  return x.mul(gate.sigmoid().to(x.scalar_type()));
}

// Takes any float dtype, the same for both.
at::Tensor blend(const at::Tensor& first, const at::Tensor& second) {
  TORCH_CHECK(first.sizes() == second.sizes(), "blend takes tensors of one shape.");
  auto a = first.contiguous(), b = second.contiguous(), result = at::empty_like(a);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, a.scalar_type(), "blend", [&] {
    const auto *left = a.const_data_ptr<scalar_t>(), *right = b.const_data_ptr<scalar_t>();
    auto* out = result.mutable_data_ptr<scalar_t>();
    for (int64_t i = 0; i < a.numel(); ++i) out[i] = 0.75 * left[i] + 0.25 * right[i];
  });
  return result;
}

// Takes float32 alone.
at::Tensor running_sum(const at::Tensor& input) {
  auto x = input.contiguous(), result = at::empty_like(x);
  const float* in = x.const_data_ptr<float>();
  float* out = result.mutable_data_ptr<float>();
  for (int64_t i = 0; i < x.numel(); ++i) out[i] = in[i] + (i % x.size(-1) ? out[i - 1] : 0);
  return result;
}

at::Tensor like_first(const at::Tensor& first, const at::Tensor&) {
  return at::empty_like(first);
}

}  // namespace

TORCH_LIBRARY(cpp_kernels, library) {
  library.def("gate(Tensor x, Tensor gate) -> Tensor");
  library.def("blend(Tensor first, Tensor second) -> Tensor");
  library.def("running_sum(Tensor input) -> Tensor", running_sum);  // a catch-all, with no fake kernel
}

TORCH_LIBRARY_IMPL(cpp_kernels, CPU, library) {
  library.impl("gate", gate);
  library.impl("blend", blend);
}

TORCH_LIBRARY_IMPL(cpp_kernels, Meta, library) {
  library.impl("gate", like_first);
  library.impl("blend", like_first);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("running_sum", running_sum);
}
