#pragma once

#include <ATen/Parallel.h>
#include <castplan/amp.h>
#include <torch/csrc/jit/passes/autocast.h>
#include <torch/csrc/jit/serialization/import.h>

#include <barrier>
#include <future>
#include <tuple>

#include "harness.h"

using castplan::AutocastGuard;
using castplan::NoAutocastGuard;

static_assert(!std::is_copy_constructible_v<AutocastGuard> && !std::is_move_constructible_v<AutocastGuard>);
static_assert(!std::is_copy_constructible_v<NoAutocastGuard> && !std::is_copy_assignable_v<NoAutocastGuard>);

inline auto thread_state() {
  at::autocast::increment_nesting();
  return std::tuple(at::autocast::is_autocast_enabled(device.type()), at::autocast::get_autocast_dtype(device.type()),
                    at::autocast::is_autocast_cache_enabled(), at::autocast::decrement_nesting());
}

inline bool is_cached(const torch::Tensor& weight, torch::ScalarType dtype) {
  const auto first = at::autocast::cached_cast(dtype, weight, device.type());
  return first.is_same(at::autocast::cached_cast(dtype, weight, device.type()));
}

CASE(regions_nest_over_the_same_weights) {
  auto layer = make_layer();
  const auto x = noise({4, 8});
  const auto full = layer(x), half = by_hand(layer, x, torch::kHalf), brain = by_hand(layer, x, torch::kBFloat16);
  const auto before = thread_state();
  {
    AutocastGuard outer(device.type(), torch::kHalf);
    EXPECT(same(layer(x), half) && castplan::autocast_dtype(device.type()) == torch::kHalf);
    {
      NoAutocastGuard off(device.type());
      EXPECT(same(layer(x), full) && !castplan::autocast_dtype(device.type()));
      AutocastGuard inherits_dtype(device.type());
      EXPECT(same(layer(x), half));
      AutocastGuard other_dtype(device.type(), torch::kBFloat16, true, /*cache=*/true);
      EXPECT(same(layer(x), brain));
    }
    EXPECT(same(layer(x), half));
  }
  EXPECT(same(layer(x), full) && thread_state() == before);
}

CASE(an_exception_restores_every_depth) {
  auto layer = make_layer();
  const auto x = noise({4, 8});
  const std::function<void(int)> descend = [&](int depth) {
    const auto before = thread_state();
    try {
      AutocastGuard guard(device.type(), depth % 2 ? torch::kHalf : torch::kBFloat16, depth % 3 != 0, depth % 5 != 0);
      layer(x);
      depth == 0 ? void(layer(noise({4, 7}))) : descend(depth - 1);
    } catch (const c10::Error&) {
      EXPECT(thread_state() == before);
      throw;
    }
  };
  EXPECT_ERROR("shapes cannot be multiplied", descend(100));
  layer->weight.data().add_(1);
  const auto expected = by_hand(layer, x, torch::kHalf);
  AutocastGuard guard(device.type(), torch::kHalf);
  EXPECT(same(layer(x), expected));
}

CASE(threads_in_different_modes_share_a_model) {
  auto layer = make_layer();
  const auto x = noise({4, 8});
  std::barrier all_inside(3);
  const auto work = [&](torch::ScalarType dtype) {
    const auto expected = by_hand(layer, x, dtype);
    bool correct = true;
    for (int round = 0; round < 100; ++round) {
      AutocastGuard guard(device.type(), dtype, dtype != torch::kFloat);
      correct &= error_of([&] { correct &= same(layer(x), expected); }).empty();
      all_inside.arrive_and_wait();
      correct &= error_of([&] { correct &= same(layer(x), expected); }).empty();
    }
    return correct;
  };
  auto half = std::async(std::launch::async, work, torch::kHalf);
  auto brain = std::async(std::launch::async, work, torch::kBFloat16);
  EXPECT(work(torch::kFloat) && half.get() && brain.get());
}

CASE(a_region_is_carried_into_other_threads) {
  at::set_num_threads(2);
  auto layer = make_layer();
  const auto x = noise({4, 8});
  const auto forward = [&] { return layer(x); };
  const auto half = by_hand(layer, x, torch::kHalf);
  std::function<torch::Tensor()> later;
  {
    AutocastGuard guard(device.type(), torch::kHalf);
    const auto inside = thread_state();
    EXPECT(std::async(std::launch::async, forward).get().scalar_type() == torch::kFloat);
    EXPECT(same(std::async(std::launch::async, castplan::carry_region(forward)).get(), half));
    std::vector<torch::Tensor> outputs(2);
    std::vector<std::thread::id> threads(2);
    at::parallel_for(0, 2, 1, castplan::carry_region([&](int64_t begin, int64_t end) {
      for (auto i = begin; i < end; ++i) {
        outputs[i] = forward();
        threads[i] = std::this_thread::get_id();
      }
    }));
    EXPECT(threads[0] != threads[1] && same(outputs[0], half) && same(outputs[1], half) && thread_state() == inside);
    later = castplan::carry_region(forward);
  }
  EXPECT(same(later(), half) && !castplan::autocast_dtype(device.type()));
  layer->weight.data().add_(1);
  EXPECT(same(later(), by_hand(layer, x, torch::kHalf)));
}

CASE(weights_are_cached_until_the_outermost_region_ends) {
  const auto weight = make_layer()->weight;
  for (const auto dtype : {torch::kHalf, torch::kBFloat16}) {
    AutocastGuard outer(device.type(), dtype);
    const auto first = at::autocast::cached_cast(dtype, weight, device.type());
    {
      AutocastGuard inner(device.type(), dtype);
      EXPECT(is_cached(weight, dtype));
      AutocastGuard no_cache(device.type(), dtype, true, /*cache=*/false);
      EXPECT(!is_cached(weight, dtype));
    }
    EXPECT(first.is_same(at::autocast::cached_cast(dtype, weight, device.type())));
  }
}

CASE(weights_are_fresh_after_a_step) {
  auto layer = make_layer();
  const auto x = noise({4, 8});
  torch::optim::SGD optimizer(layer->parameters(), 0.1);
  const auto train = [&] {
    for (int step = 0; step < 3; ++step) {
      const auto expected = by_hand(layer, x, torch::kHalf);
      {
        AutocastGuard guard(device.type(), torch::kHalf);
        EXPECT(same(layer(x), expected));
      }
      expected.sum().backward();
      optimizer.step();
      EXPECT(!same(by_hand(layer, x, torch::kHalf), expected));
    }
  };
  train();
  NoAutocastGuard around_the_loop(device.type());
  train();
}

CASE(weights_are_fresh_after_a_scaler_step_inside_a_region) {
  auto layer = make_layer();
  const auto x = noise({4, 8});
  torch::optim::SGD optimizer(layer->parameters(), 0.1);
  castplan::GradScaler scaler(castplan::GradScalerOptions().init_scale(4));
  AutocastGuard guard(device.type(), torch::kHalf);
  const auto before = layer(x);
  scaler.scale(before.sum()).backward();
  scaler.step(optimizer);
  EXPECT(!same(layer(x), before) && same(layer(x), by_hand(layer, x, torch::kHalf)));
}

CASE(a_whole_training_loop_may_be_inside_a_region) {
  auto layer = make_layer(), exact = make_layer();
  const auto x = noise({4, 8}), weights = noise({4, 8});
  const auto loss = [&] { return (castplan::run_in_fp32(exact, layer(x)) * weights).sum(); };
  torch::optim::SGD optimizer(layer->parameters(), 0.1);
  {
    AutocastGuard guard(device.type(), torch::kHalf);
    const auto first = loss();
    NoAutocastGuard off(device.type());
    first.backward();
  }
  const auto expected = exact->weight.grad().clone();
  exact->zero_grad();
  AutocastGuard guard(device.type(), torch::kHalf);
  const auto before = layer(x);
  loss().backward();
  optimizer.step();
  EXPECT(same(exact->weight.grad(), expected) && castplan::autocast_dtype(device.type()) == torch::kHalf);
  EXPECT(!same(layer(x), before) && same(layer(x), by_hand(layer, x, torch::kHalf)));
}

inline void expect_script_obeys(torch::jit::Module script, torch::ScalarType dtype) {
  torch::nn::Linear layer = make_layer();
  layer->weight.set_data(script.attr("weight").toTensor());
  layer->bias.set_data(script.attr("bias").toTensor());
  const auto x = noise({4, 8});
  const auto low = by_hand(layer, x, dtype);
  for (int run = 0; run < 4; ++run) {  // the JIT optimises after a few runs
    EXPECT(same(script.forward({x}).toTensor(), layer(x)));
    AutocastGuard guard(device.type(), dtype);
    EXPECT(same(script.forward({x}).toTensor(), low));
  }
}

CASE(loaded_scripts_obey_regions) {
  expect_script_obeys(torch::jit::load(folder + "/layer.pt", device), torch::kHalf);
  expect_script_obeys(torch::jit::load(folder + "/layer.pt", device), torch::kBFloat16);
}

CASE(one_script_takes_both_dtypes_and_trains_in_them) {
  auto script = torch::jit::load(folder + "/layer.pt", device);
  {
    const torch::NoGradGuard inference;
    expect_script_obeys(script, torch::kHalf);
    expect_script_obeys(script, torch::kBFloat16);
  }
  for (const auto dtype : {torch::kHalf, torch::kBFloat16}) {
    expect_script_obeys(script, dtype);
    for (int step = 0; step < 4; ++step) {
      torch::Tensor output;
      {
        AutocastGuard guard(device.type(), dtype);
        output = script.forward({noise({4, 8}).requires_grad_()}).toTensor();
      }
      output.sum().backward();
      EXPECT(output.scalar_type() == dtype && script.attr("weight").toTensor().grad().scalar_type() == torch::kFloat);
    }
  }
  EXPECT(torch::jit::autocastEnabled() && torch::jit::getGraphExecutorOptimize());
}

CASE(a_refused_guard_changes_nothing) {
  AutocastGuard outer(device.type(), torch::kHalf);
  const auto before = thread_state();
  EXPECT_ERROR("unsupported dtype Double", AutocastGuard guard(device.type(), torch::kDouble, true, false));
  EXPECT_ERROR("unsupported dtype Float", AutocastGuard guard(device.type(), torch::kFloat));
  EXPECT_ERROR("unsupported device type meta", AutocastGuard guard(torch::kMeta, torch::kHalf));
  EXPECT(thread_state() == before && make_layer()(noise({4, 8})).scalar_type() == torch::kHalf);
}

CASE(a_cuda_region_leaves_the_cpu_alone) {
  struct Warnings : c10::WarningHandler {
    void process(const c10::Warning& warning) override { text += warning.msg(); }
    std::string text;
  } warnings;
  const c10::WarningUtils::WarningHandlerGuard listening(&warnings);
  AutocastGuard guard(torch::kCUDA, torch::kHalf);
  EXPECT(torch::mm(torch::eye(2), torch::eye(2)).scalar_type() == torch::kFloat);
  EXPECT(castplan::autocast_dtype(torch::kCUDA).has_value() == torch::cuda::is_available());
  EXPECT((warnings.text.find("CUDA is not available") == std::string::npos) == torch::cuda::is_available());
}
