// Mixed-precision training with Adam, clipping and a checkpoint. Run it again with more steps and it resumes.
//
//   train [STEPS] [CHECKPOINT]
#include <castplan/amp.h>
#include <torch/torch.h>

#include <filesystem>
#include <iomanip>
#include <iostream>
#include <string>

struct Training {
  explicit Training(torch::Device on) : device(on) { model->to(device); }

  torch::Tensor train_step() {
    torch::manual_seed(++step);  // each step has its own batch, so a resumed run sees the same data
    const auto x = torch::randn({64, 8}, device);
    const auto y = x.abs().sum(1, /*keepdim=*/true);

    optimizer.zero_grad();
    torch::Tensor loss;
    {
      castplan::AutocastGuard amp(device.type(), torch::kHalf);
      loss = torch::mse_loss(model->forward(x), y);
    }
    scaler.scale(loss).backward();
    scaler.unscale_(optimizer);  // the limit below is for the true gradients
    torch::nn::utils::clip_grad_norm_(model->parameters(), 1.0);
    scaler.step(optimizer);
    scaler.update();
    return loss;
  }

  void save(const std::string& path) const {
    torch::serialize::OutputArchive all, weights, moments, scaling;
    model->save(weights);
    optimizer.save(moments);
    scaler.save(scaling);
    all.write("model", weights);
    all.write("optimizer", moments);
    all.write("scaler", scaling);
    all.write("step", c10::IValue(step));
    all.save_to(path);
  }

  void load(const std::string& path) {
    torch::serialize::InputArchive all, weights, moments, scaling;
    c10::IValue saved_step;
    all.load_from(path, device);
    all.read("model", weights);
    all.read("optimizer", moments);
    all.read("scaler", scaling);
    all.read("step", saved_step);
    model->load(weights);
    optimizer.load(moments);
    scaler.load(scaling);
    step = saved_step.toInt();
  }

  torch::Device device;
  torch::nn::Sequential model{torch::nn::Linear(8, 64), torch::nn::ReLU(), torch::nn::Linear(64, 1)};
  torch::optim::Adam optimizer{model->parameters(), torch::optim::AdamOptions(1e-2)};
  castplan::GradScaler scaler{castplan::GradScalerOptions().growth_interval(40).min_scale(1)};
  int64_t step = 0;
};

int main(int argc, char** argv) try {
  const int64_t steps = argc > 1 ? std::stoll(argv[1]) : 200;
  const std::string checkpoint = argc > 2 ? argv[2] : "checkpoint.pt";

  torch::manual_seed(0);
  Training training(torch::cuda::is_available() ? torch::kCUDA : torch::kCPU);
  if (std::filesystem::exists(checkpoint)) {
    training.load(checkpoint);
    std::cout << "resumed after step " << training.step << '\n';
  }
  while (training.step < steps) {
    const auto loss = training.train_step();
    if (training.scaler.last_step_skipped()) {
      std::cout << "step " << training.step << "  skipped: the gradients overflowed\n";
    } else if (training.step % 20 == 0) {
      std::cout << std::setprecision(9) << "step " << training.step << "  loss " << loss.item<float>() << "  scale "
                << training.scaler.get_scale() << '\n';
    }
  }
  training.save(checkpoint);
} catch (const std::exception& error) {
  std::cerr << error.what() << "\nusage: train [STEPS] [CHECKPOINT]\n";
  return 1;
}
