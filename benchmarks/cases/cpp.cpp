// The C++ half of cpp.py. Each line "WHAT DTYPE WIDTH ROWS REPEATS" is answered with the seconds a repeat took.
#include <castplan/amp.h>
#include <torch/torch.h>

#include <chrono>
#include <iostream>
#include <string>

template <typename Work>
double seconds_each(int repeats, torch::Device device, Work work) {
  const auto now = [device] {
    if (device.is_cuda()) {
      torch::cuda::synchronize();
    }
    return std::chrono::steady_clock::now();
  };
  work();
  const auto start = now();
  for (int i = 0; i < repeats; ++i) {
    work();
  }
  return std::chrono::duration<double>(now() - start).count() / repeats;
}

double time_step(torch::Device device, torch::ScalarType dtype, int64_t width, int64_t rows, int repeats) {
  torch::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(width, width), torch::nn::ReLU(), torch::nn::Linear(width, width));
  model->to(device);
  torch::optim::SGD optimizer(model->parameters(), 0.01);
  castplan::GradScaler scaler(castplan::GradScalerOptions().init_scale(1024).enabled(dtype == torch::kHalf));
  const auto x = torch::randn({rows, width}, device), y = torch::randn({rows, width}, device);
  return seconds_each(repeats, device, [&] {
    optimizer.zero_grad();
    std::optional<castplan::AutocastGuard> amp;
    if (dtype != torch::kFloat) {
      amp.emplace(device.type(), dtype);
    }
    const auto loss = torch::mse_loss(model->forward(x), y);
    amp.reset();
    scaler.scale(loss).backward();
    scaler.step(optimizer);
    scaler.update();
  });
}

int main(int, char** argv) {
  const torch::Device device(argv[1]);
  torch::set_num_threads(std::stoi(argv[2]));
  std::string what, name;
  int64_t width = 0, rows = 0;
  int repeats = 0;
  while (std::cin >> what >> name >> width >> rows >> repeats) {
    const auto dtype = name == "float32" ? torch::kFloat : name == "float16" ? torch::kHalf : torch::kBFloat16;
    const auto enter = [&] { const castplan::AutocastGuard amp(device.type(), dtype); };
    const auto seconds =
        what == "guard" ? seconds_each(repeats, device, enter) : time_step(device, dtype, width, rows, repeats);
    std::cout << seconds << std::endl;
  }
}
