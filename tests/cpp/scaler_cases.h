#pragma once

#include <castplan/amp.h>

#include <sstream>

#include "harness.h"

using castplan::GradScaler;
using castplan::GradScalerOptions;

/// One weight vector whose true gradient is the `slope` given to `backward`.
struct Descent {
  explicit Descent(const GradScalerOptions& options = {}) : scaler(options) {}

  void backward(double slope) {
    optimizer.zero_grad();
    scaler.scale((weight * slope).sum()).backward();
  }

  double iterate(double slope) {
    backward(slope);
    scaler.step(optimizer);
    scaler.update();
    return scaler.get_scale();
  }

  double value() const { return weight[0].item<double>(); }

  torch::Tensor weight = torch::zeros({3}, device).requires_grad_();
  torch::optim::SGD optimizer{{weight}, 1.0};
  GradScaler scaler;
};

CASE(the_scale_stays_between_its_floor_and_ceiling) {
  Descent run(GradScalerOptions().init_scale(8).growth_interval(1).min_scale(3).max_scale(20));
  EXPECT(run.iterate(1) == 16 && run.iterate(1) == 20 && run.iterate(1) == 20 && !run.scaler.last_step_skipped());
  const auto before = run.value();
  EXPECT(run.iterate(NAN) == 10 && run.iterate(INFINITY) == 5 && run.iterate(NAN) == 3 && run.iterate(NAN) == 3);
  EXPECT(run.scaler.last_step_skipped() && run.value() == before);
  EXPECT_ERROR("between min_scale (3) and max_scale (20)", run.scaler.update(21));
  EXPECT(run.iterate(1) == 6 && !run.scaler.last_step_skipped());
}

CASE(calls_out_of_order_are_named_and_do_no_harm) {
  Descent run;
  EXPECT_ERROR("before any scale()", run.scaler.step(run.optimizer));
  EXPECT_ERROR("undefined tensor", std::ignore = run.scaler.scale(torch::Tensor()));
  run.backward(2);
  EXPECT_ERROR("Call step(optimizer) first", run.scaler.update());
  run.scaler.unscale_(run.optimizer);
  EXPECT_ERROR("unscale_() has already been called", run.scaler.unscale_(run.optimizer));
  EXPECT_ERROR("closure", run.scaler.step(run.optimizer, [] { return torch::ones({}); }));
  run.scaler.step(run.optimizer);
  EXPECT_ERROR("step() has already been called", run.scaler.step(run.optimizer));
  EXPECT_ERROR("after step()", run.scaler.unscale_(run.optimizer));
  EXPECT_ERROR("positive and finite", run.scaler.update(NAN));
  EXPECT_ERROR("1-element", run.scaler.update(torch::ones({2}, device)));
  run.scaler.update();
  run.optimizer.zero_grad();
  EXPECT_ERROR("update(get_scale())", run.scaler.step(run.optimizer));
  run.scaler.update(run.scaler.get_scale());
  EXPECT(run.iterate(1) == 65536 && run.value() == -3);
}

CASE(bad_options_are_named) {
  EXPECT_ERROR("init_scale", GradScaler(GradScalerOptions().init_scale(0)));
  EXPECT_ERROR("init_scale", GradScaler(GradScalerOptions().init_scale(1e39)));
  EXPECT_ERROR("init_scale", GradScaler(GradScalerOptions().max_scale(8)));
  EXPECT_ERROR("growth_factor", GradScaler(GradScalerOptions().growth_factor(1)));
  EXPECT_ERROR("backoff_factor", GradScaler(GradScalerOptions().backoff_factor(1)));
  EXPECT_ERROR("growth_interval", GradScaler(GradScalerOptions().growth_interval(0)));
  EXPECT_ERROR("min_scale <= max_scale", GradScaler(GradScalerOptions().min_scale(9).max_scale(8)));
  GradScaler scaler;
  const auto before = scaler.state_dict();
  EXPECT_ERROR("growth_factor", scaler.set_growth_factor(NAN));
  EXPECT_ERROR("backoff_factor", scaler.set_backoff_factor(0));
  EXPECT_ERROR("empty", scaler.load_state_dict({}));
  EXPECT_ERROR("has no", scaler.load_state_dict({{"scale", 2.0}}));
  auto broken = before;
  broken["scale"] = 2;
  broken["_growth_tracker"] = 0.5;
  EXPECT_ERROR("must be a count", scaler.load_state_dict(broken));
  EXPECT(scaler.state_dict() == before);
}

CASE(gradients_that_cannot_be_unscaled_leave_the_others_alone) {
  for (const auto dtype : {torch::kHalf, torch::kComplexFloat}) {
    Descent run;
    auto other = noise({3}, dtype).requires_grad_();
    run.optimizer.param_groups()[0].params().push_back(other);
    run.backward(1);
    other.mutable_grad() = torch::ones_like(other);
    EXPECT_ERROR(dtype == torch::kHalf ? "FP16 gradients" : "ComplexFloat", run.scaler.step(run.optimizer));
    other.mutable_grad().reset();
    run.scaler.step(run.optimizer);
    EXPECT(run.value() == -1);
  }
}

CASE(a_disabled_scaler_only_steps) {
  Descent run(GradScalerOptions().enabled(false));
  EXPECT(run.scaler.scale(run.weight).is_same(run.weight) && run.iterate(2) == 1 && run.value() == -2);
  EXPECT(run.scaler.step(run.optimizer, [] { return torch::full({}, 7); }).item<int>() == 7);
  std::stringstream file;
  torch::save(run.scaler, file);
  GradScaler enabled;
  EXPECT_ERROR("saved from a disabled", torch::load(enabled, file));
}

CASE(a_loaded_scaler_goes_on_as_the_saved_one) {
  Descent saved(GradScalerOptions().init_scale(5).growth_factor(3).backoff_factor(0.3).growth_interval(3).min_scale(2));
  saved.iterate(1);
  Descent fresh, used;
  used.iterate(NAN);
  for (auto* run : {&fresh, &used}) {
    std::stringstream file;
    torch::save(saved.scaler, file);
    torch::load(run->scaler, file);
  }
  for (const double slope : {1.f, 1.f, NAN, NAN, 1.f, 1.f, 1.f}) {
    const auto scale = saved.iterate(slope);
    EXPECT(fresh.iterate(slope) == scale && used.iterate(slope) == scale);
  }
  EXPECT(saved.scaler.get_scale() == 6 && fresh.scaler.state_dict() == saved.scaler.state_dict());
}

CASE(an_iteration_reads_one_value_from_the_device) {
  static int reads = 0;
  Descent run(GradScalerOptions().min_scale(1));
  at::addThreadLocalCallback(at::RecordFunctionCallback([](const at::RecordFunction& call) {
    reads += std::string_view(call.name()) == "aten::_local_scalar_dense";
    return std::unique_ptr<at::ObserverContext>();
  }));
  run.backward(1);
  run.scaler.unscale_(run.optimizer);
  EXPECT(reads == 0);
  run.scaler.step(run.optimizer);
  run.scaler.update();
  EXPECT(!run.scaler.last_step_skipped() && reads == 1);
}

inline void parameters_on_two_devices(torch::Device first) {
  const std::vector weights = {torch::zeros({3}, first).requires_grad_(), torch::zeros({3}, device).requires_grad_()};
  torch::optim::SGD optimizer(weights, 1.0);
  GradScaler scaler(GradScalerOptions().init_scale(8));
  for (const auto& slopes : {std::pair(1.f, 2.f), {NAN, 2.f}, {1.f, NAN}, {1.f, 2.f}}) {
    optimizer.zero_grad();
    torch::autograd::backward(scaler.scale({(weights[0] * slopes.first).sum(), (weights[1] * slopes.second).sum()}));
    scaler.step(optimizer);
    scaler.update();
  }
  EXPECT(scaler.get_scale() == 2 && weights[0].eq(-2).all().item<bool>() && weights[1].eq(-4).all().item<bool>());
}

CASE(parameters_here_and_on_the_cpu) { parameters_on_two_devices(torch::kCPU); }
