// Dynamic loss scaling: `torch.amp.GradScaler` for `torch::optim`.
#pragma once

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <castplan/detail/unscale.h>
#include <castplan/grad_scaler_options.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace castplan {

/// Each iteration: `scale(loss).backward()`, optionally `unscale_`, then `step` for each optimizer, then `update`.
/// A disabled scaler only steps the optimizer. A scaler belongs to one thread at a time.
///
/// It takes several losses, optimizers and devices, and sparse or undefined gradients. Parameters may not be float16,
/// nor bfloat16 on CUDA. A mistake throws a `c10::Error`, and training can go on. After a `step` with no gradients at
/// all, start over with `update(get_scale())`.
class GradScaler {
 public:
  using Optimizer = torch::optim::Optimizer;
  using StateDict = std::map<std::string, double>;

  explicit GradScaler(const GradScalerOptions& options = {}) { set_options(options); }

  // A copy would share the scale's tensor.
  GradScaler(const GradScaler&) = delete;
  GradScaler& operator=(const GradScaler&) = delete;
  GradScaler(GradScaler&&) = default;
  GradScaler& operator=(GradScaler&&) = default;

  [[nodiscard]] at::Tensor scale(const at::Tensor& output) {
    if (!is_enabled()) {
      return output;
    }
    TORCH_CHECK(output.defined(), "GradScaler: scale() was given an undefined tensor. Compute the loss first.");
    if (!scale_.defined()) {
      scale_ = at::full({}, options_.init_scale(), at::device(output.device()).dtype(at::kFloat));
      clean_steps_ = at::full({}, initial_clean_steps_, scale_.options().dtype(at::kInt));
    }
    return output * detail::to_device(scale_, output.device());
  }

  [[nodiscard]] std::vector<at::Tensor> scale(at::TensorList outputs) {
    std::vector<at::Tensor> scaled;
    for (const auto& output : outputs) {
      scaled.push_back(scale(output));
    }
    return scaled;
  }

  /// Divides the gradients by the scale ahead of `step`, so that they can be clipped or read.
  void unscale_(Optimizer& optimizer) {
    if (!is_enabled()) {
      return;
    }
    check_has_scaled("unscale_");
    auto& progress = progress_[&optimizer];
    TORCH_CHECK(progress.stage != Stage::Unscaled,
                "GradScaler: unscale_() has already been called on this optimizer since the last update(). Call it "
                "once, after the last backward().");
    TORCH_CHECK(progress.stage != Stage::Stepped,
                "GradScaler: unscale_() is being called after step(). Call it before step(), or call update() first.");
    progress.overflows = detail::unscale_gradients(optimizer, scale_);
    progress.stage = Stage::Unscaled;
  }

  /// Unscales if that is still to do, and steps unless a gradient is infinite or NaN. Waits once for each device.
  /// Only a disabled scaler takes a closure, and returns its loss.
  at::Tensor step(Optimizer& optimizer, Optimizer::LossClosure closure = nullptr) {
    if (!is_enabled()) {
      return step_optimizer(optimizer, std::move(closure));
    }
    TORCH_CHECK(!closure, "GradScaler: closure use is not supported while the scaler is enabled. Call "
                          "scale(loss).backward() yourself, then step(optimizer).");
    check_has_scaled("step");
    auto& progress = progress_[&optimizer];
    TORCH_CHECK(progress.stage != Stage::Stepped,
                "GradScaler: step() has already been called since the last update(). Call update() first.");
    if (progress.stage == Stage::Ready) {
      unscale_(optimizer);
    }
    TORCH_CHECK(!progress.overflows.empty(),
                "GradScaler: no inf checks were recorded for this optimizer, because none of its parameters had a "
                "gradient. Call scale(loss).backward() before step(). To start over, call update(get_scale()).");
    last_step_skipped_ = std::any_of(progress.overflows.begin(), progress.overflows.end(),
                                     [](const at::Tensor& flag) { return flag.item<float>() != 0; });
    auto result = last_step_skipped_ ? at::Tensor() : step_optimizer(optimizer, nullptr);
    progress.stage = Stage::Stepped;
    return result;
  }

  /// Ends the iteration. The scale shrinks after an overflow, and grows after `growth_interval` iterations with none.
  void update() {
    if (!is_enabled()) {
      return;
    }
    check_has_scaled("update");
    at::Tensor overflowed;
    for (const auto& entry : progress_) {
      for (const auto& flag : entry.second.overflows) {
        const auto here = detail::to_device(flag, scale_.device());
        overflowed = overflowed.defined() ? overflowed + here : here;
      }
    }
    TORCH_CHECK(overflowed.defined(),
                "GradScaler: no inf checks were recorded prior to update(). Call step(optimizer) first.");
    at::_amp_update_scale_(scale_, clean_steps_, overflowed, options_.growth_factor(), options_.backoff_factor(),
                           options_.growth_interval());
    end_iteration();
  }

  /// Ends the iteration, and sets the scale.
  void update(double new_scale) {
    if (!is_enabled()) {
      return;
    }
    check_has_scaled("update");
    detail::check_scale("new_scale", new_scale, options_);
    scale_.fill_(new_scale);
    end_iteration();
  }

  /// The same, from a tensor. On a GPU its value is clamped instead of checked, since a check would have to wait.
  void update(const at::Tensor& new_scale) {
    if (!is_enabled()) {
      return;
    }
    check_has_scaled("update");
    TORCH_CHECK(new_scale.defined() && new_scale.numel() == 1 && !new_scale.requires_grad() &&
                    new_scale.device().type() == scale_.device().type(),
                "GradScaler: new_scale should be a number, or a 1-element tensor with requires_grad=false on ",
                scale_.device().type(), ".");
    if (new_scale.is_cpu()) {
      return update(new_scale.item<double>());
    }
    scale_.copy_(new_scale.reshape({}));
    end_iteration();
  }

  /// 1 if disabled. It waits for the device.
  double get_scale() const {
    if (!is_enabled()) {
      return 1.0;
    }
    return scale_.defined() ? scale_.item<double>() : options_.init_scale();
  }

  /// Whether the latest `step` left the parameters alone. It does not wait, and `update` does not reset it.
  bool last_step_skipped() const { return last_step_skipped_; }

  bool is_enabled() const { return options_.enabled(); }
  double get_growth_factor() const { return options_.growth_factor(); }
  double get_backoff_factor() const { return options_.backoff_factor(); }
  int64_t get_growth_interval() const { return options_.growth_interval(); }
  void set_growth_factor(double factor) { set_options(GradScalerOptions(options_).growth_factor(factor)); }
  void set_backoff_factor(double factor) { set_options(GradScalerOptions(options_).backoff_factor(factor)); }
  void set_growth_interval(int64_t steps) { set_options(GradScalerOptions(options_).growth_interval(steps)); }

  /// Python's five entries and the two bounds; empty if disabled. Take it after `update`.
  StateDict state_dict() const {
    if (!is_enabled()) {
      return {};
    }
    return {{"scale", get_scale()},
            {"growth_factor", options_.growth_factor()},
            {"backoff_factor", options_.backoff_factor()},
            {"growth_interval", static_cast<double>(options_.growth_interval())},
            {"_growth_tracker", clean_steps_.defined() ? clean_steps_.item<double>() : initial_clean_steps_},
            {"min_scale", options_.min_scale()},
            {"max_scale", options_.max_scale()}};
  }

  /// A state with no bounds, such as Python's, leaves this scaler's bounds as they are.
  void load_state_dict(StateDict state) {
    if (!is_enabled()) {
      return;
    }
    TORCH_CHECK(!state.empty(), "GradScaler: the source state is empty, possibly because it was saved from a disabled "
                                "scaler. Leave this scaler as it is, or load another state.");
    state.insert({{"min_scale", options_.min_scale()}, {"max_scale", options_.max_scale()}});
    const auto clean_steps = count_in(state, "_growth_tracker");
    set_options(GradScalerOptions()
                    .init_scale(number_in(state, "scale"))
                    .growth_factor(number_in(state, "growth_factor"))
                    .backoff_factor(number_in(state, "backoff_factor"))
                    .growth_interval(count_in(state, "growth_interval"))
                    .min_scale(state.at("min_scale"))
                    .max_scale(state.at("max_scale")));
    initial_clean_steps_ = clean_steps;
    if (scale_.defined()) {
      scale_.fill_(options_.init_scale());
      clean_steps_.fill_(clean_steps);
    }
  }

  void save(torch::serialize::OutputArchive& archive) const {
    for (const auto& [key, number] : state_dict()) {
      archive.write(key, c10::IValue(number));
    }
  }

  void load(torch::serialize::InputArchive& archive) {
    StateDict state;
    for (const auto& key : archive.keys()) {
      c10::IValue value;
      if (archive.try_read(key, value) && value.isDouble()) {
        state[key] = value.toDouble();
      }
    }
    load_state_dict(std::move(state));
  }

  // For torch::save(scaler, path) and torch::load(scaler, path).
  friend torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive, const GradScaler& self) {
    self.save(archive);
    return archive;
  }

  friend torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive, GradScaler& self) {
    self.load(archive);
    return archive;
  }

 private:
  enum class Stage { Ready, Unscaled, Stepped };

  /// How far one optimizer has come in this iteration.
  struct Progress {
    Stage stage = Stage::Ready;
    std::vector<at::Tensor> overflows;
  };

  static at::Tensor step_optimizer(Optimizer& optimizer, Optimizer::LossClosure closure) {
    auto loss = optimizer.step(std::move(closure));
    at::autocast::clear_cache();  // a region that is still open would go on with casts of the old weights
    return loss;
  }

  static double number_in(const StateDict& state, const char* key) {
    TORCH_CHECK(state.count(key) == 1, "GradScaler: the source state has no \"", key,
                "\". Load one that a scaler saved.");
    return state.at(key);
  }

  static int32_t count_in(const StateDict& state, const char* key) {
    const auto number = number_in(state, key);
    TORCH_CHECK(number >= 0 && number <= INT32_MAX && number == std::floor(number), "GradScaler: \"", key,
                "\" in the source state must be a count, not ", number, ".");
    return static_cast<int32_t>(number);
  }

  void set_options(const GradScalerOptions& options) {
    if (options.enabled()) {
      detail::check_options(options);
    }
    options_ = options;
  }

  void check_has_scaled(const char* call) const {
    TORCH_CHECK(scale_.defined(), "GradScaler: attempted ", call,
                "() before any scale(). Call scaler.scale(loss).backward() earlier in the iteration.");
  }

  void end_iteration() {
    if (options_.min_scale() > 0 || options_.max_scale() < FLT_MAX) {
      scale_.clamp_(options_.min_scale(), options_.max_scale());
    }
    progress_.clear();
  }

  GradScalerOptions options_;
  int32_t initial_clean_steps_ = 0;
  // These two are made by the first `scale`, on its device, so that `update` never waits for it.
  at::Tensor scale_;
  at::Tensor clean_steps_;
  std::unordered_map<const Optimizer*, Progress> progress_;
  bool last_step_skipped_ = false;
};

}  // namespace castplan
