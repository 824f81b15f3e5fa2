// The C++ halves of the comparisons with Python. Their twins are in python_twins.py.
#pragma once

#include <castplan/amp.h>

#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "harness.h"

inline std::vector<torch::Tensor> read_tensors(const std::string& name) {
  std::ifstream file(folder + "/" + name, std::ios::binary);
  const auto list = torch::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));
  std::vector<torch::Tensor> tensors;
  for (const auto& item : list.toListRef()) {
    tensors.push_back(item.toTensor().to(device));
  }
  return tensors;
}

inline void print_values(const std::vector<torch::Tensor>& tensors) {
  for (const auto& tensor : tensors) {
    const auto values = tensor.detach().to(torch::kCPU, torch::kDouble).flatten();
    for (int64_t i = 0; i < values.numel(); ++i) {
      std::cout << ' ' << values.data_ptr<double>()[i];
    }
  }
  std::cout << '\n';
}

/// Prints the scale and whether it skipped for each step, then the parameters.
inline void train(const std::string& optimizer_name) {
  auto weights = read_tensors("weights.pt");
  for (auto& weight : weights) {
    weight.requires_grad_();
  }
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  if (optimizer_name == "sgd") {
    optimizer = std::make_unique<torch::optim::SGD>(weights, torch::optim::SGDOptions(0.05).momentum(0.9));
  } else {
    optimizer = std::make_unique<torch::optim::Adam>(weights, 0.01);
  }
  castplan::GradScaler scaler(castplan::GradScalerOptions().growth_interval(4));
  const auto data = read_tensors("data.pt");
  for (int64_t step = 0; step < data[0].size(0); ++step) {
    optimizer->zero_grad();
    for (int64_t part = 0; part < data[0].size(1); ++part) {
      torch::Tensor loss;
      {
        castplan::AutocastGuard amp(device.type(), torch::kHalf);
        const auto hidden = torch::linear(data[0][step][part], weights[0], weights[1]).relu();
        loss = torch::mse_loss(torch::linear(hidden, weights[2], weights[3]), data[1][step][part]);
      }
      scaler.scale(loss).backward();
    }
    scaler.unscale_(*optimizer);
    torch::nn::utils::clip_grad_value_(weights, 0.5);
    scaler.step(*optimizer);
    scaler.update();
    std::cout << scaler.get_scale() << ' ' << scaler.last_step_skipped() << '\n';
  }
  print_values(weights);
}

/// A scaler and two optimizers over dense, sparse, unused, float64, bfloat16 and float16 parameters.
class Replay {
 public:
  explicit Replay(bool enabled)
      : options_(castplan::GradScalerOptions().init_scale(24).growth_interval(2).enabled(enabled)), scaler_(options_) {
    optimizers_.emplace_back(std::vector{dense_, table_, ones(torch::kFloat)}, 0.125);
    optimizers_.emplace_back(std::vector{wide_, brain_, half_}, 0.125);
  }

  void call(const std::string& name, size_t which, double number) {
    auto& optimizer = optimizers_.at(which);
    if (name == "backward" && which == 0) {
      const auto rows = torch::embedding(table_, torch::tensor({0, 0, 1}).to(device), -1, false, /*sparse=*/true);
      scaler_.scale(dense_.sum() + rows.sum() * number).backward();
    } else if (name == "backward") {
      torch::autograd::backward(scaler_.scale({wide_.sum() * number, brain_.sum()}));
    } else if (name == "backward_half") {
      scaler_.scale(half_.sum()).backward();
    } else if (name == "zero_grad") {
      optimizer.zero_grad();
    } else if (name == "unscale") {
      scaler_.unscale_(optimizer);
    } else if (name == "step") {
      scaler_.step(optimizer);
    } else if (name == "update") {
      scaler_.update();
    } else if (name == "update_to") {
      which == 0 ? scaler_.update(number) : scaler_.update(torch::full({}, number, device));
    } else if (name == "set_factors") {
      which == 0 ? scaler_.set_growth_factor(1 + number) : scaler_.set_backoff_factor(1 / (1 + number));
    } else if (name == "set_interval") {
      scaler_.set_growth_interval(static_cast<int64_t>(which) + 2);
    } else {
      EXPECT(name == "resume");
      const auto state = scaler_.state_dict();
      scaler_ = castplan::GradScaler(options_);
      scaler_.load_state_dict(state);
    }
  }

  void print_state() {
    std::cout << scaler_.get_scale() << ' ' << scaler_.state_dict()["_growth_tracker"];
    print_values({dense_, table_, wide_, brain_, half_});
  }

 private:
  static torch::Tensor ones(torch::ScalarType dtype) {
    return torch::ones({2, 1}, torch::device(device).dtype(dtype).requires_grad(true));
  }

  torch::Tensor dense_ = ones(torch::kFloat), table_ = ones(torch::kFloat), wide_ = ones(torch::kDouble),
                brain_ = ones(device.is_cpu() ? torch::kBFloat16 : torch::kFloat), half_ = ones(torch::kHalf);
  std::vector<torch::optim::SGD> optimizers_;
  castplan::GradScalerOptions options_;
  castplan::GradScaler scaler_;
};

/// Reads "call which number" lines, and prints "error|state" for each.
inline void replay() {
  std::ifstream calls(folder + "/calls.txt");
  std::optional<Replay> run;
  std::string name, number;
  size_t which = 0;
  while (calls >> name >> which >> number) {
    if (name == "new") {
      run.emplace(which != 0);
    } else {
      std::cout << error_of([&] { run->call(name, which, std::stod(number)); });
    }
    std::cout << '|';
    run->print_state();
  }
}
