// Runs a model that convert_model.py saved. The casts are in the file, so it needs no guard.
//
//   infer model.pt | model.pt2
#include <castplan/audit.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <string>

static at::Tensor run(const std::string& path, const at::Tensor& input) {
  if (path.ends_with(".pt2")) {
    return torch::inductor::AOTIModelPackageLoader(path).run({input})[0];
  }
  auto model = torch::jit::load(path);
  const castplan::Audit audit;  // it cannot see into compiled code, such as the package above
  auto output = model.forward({input}).toTensor();
  std::cout << audit;
  return output;
}

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: infer model.pt | model.pt2\n";
    return 2;
  }
  const at::NoGradGuard no_grad;
  const auto output = run(argv[1], at::linspace(-2, 2, 2 * 16).reshape({2, 16})).flatten();

  std::cout << "output:";
  for (int64_t i = 0; i < output.numel(); ++i) {
    std::cout << ' ' << output[i].item<float>();
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
