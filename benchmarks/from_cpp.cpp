// Runs and times a TorchScript file for from_cpp.py.
//
//   from_cpp model.pt inputs.pt outputs.pt
//
// For each line of standard input it reads the inputs again. After "run" it writes the outputs, and after "time" it
// times one round as castplan's worker does. It answers each line with the seconds of one call.
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <thread>

static torch::jit::Kwargs read_inputs(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const auto inputs = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  torch::jit::Kwargs by_name;
  for (const auto& item : inputs.toGenericDict()) {
    by_name[item.key().toStringRef()] = item.value();
  }
  return by_name;
}

int main(int, char** argv) {
  const at::NoGradGuard no_grad;
  auto model = torch::jit::load(argv[1]);
  for (std::string request; std::getline(std::cin, request);) {
    const auto inputs = read_inputs(argv[2]);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const auto outputs = model.forward({}, inputs);
    std::vector<double> seconds(3);
    if (request == "run") {
      const auto bytes = torch::jit::pickle_save(outputs);
      std::ofstream(argv[3], std::ios::binary).write(bytes.data(), bytes.size());
    } else {
      for (auto& each : seconds) {
        const auto start = std::chrono::steady_clock::now();
        model.forward({}, inputs);
        each = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      }
    }
    std::sort(seconds.begin(), seconds.end());
    std::cout << seconds[1] << std::endl;
  }
}
