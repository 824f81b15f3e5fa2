// Loads an AOTInductor package and TorchScript files with libtorch alone, and prints what each gives.
#include <ATen/ops/linspace.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>

#include <cstdio>

static void show(const at::Tensor& tensor) {
  const auto flat = tensor.contiguous();
  for (int64_t i = 0; i < flat.numel(); ++i) {
    std::printf("%.9g ", flat.data_ptr<float>()[i]);
  }
  std::printf("\n");
}

int main(int argc, char** argv) {
  const auto input = at::linspace(-2, 2, 7 * 16).reshape({7, 16});
  show(torch::inductor::AOTIModelPackageLoader(argv[1]).run({input})[0]);
  for (int i = 2; i < argc; ++i) {
    show(torch::jit::load(argv[i]).forward({input}).toTensor());
  }
}
