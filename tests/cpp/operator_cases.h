#pragma once

#include <castplan/amp.h>
#include <torch/library.h>

#include <future>
#include <sstream>

#include "harness.h"

using castplan::Rule;

/// Returns the float arguments as they arrived, and their product as a matmul inside the operator gives it.
inline std::vector<at::Tensor> echo(const at::Tensor& a, at::TensorList b, const std::optional<at::Tensor>& c) {
  return {a.clone(), b[0].clone(), c ? c->clone() : a.clone(), a.to(torch::kFloat).mm(a.to(torch::kFloat))};
}

TORCH_LIBRARY(probe, m) {
  for (const std::string name : {"fp32", "low", "match", "plain"}) {
    m.def((name + "(Tensor a, Tensor[] b, Tensor? c) -> Tensor[]").c_str(), echo);
  }
  m.def("fp32.second(Tensor a, Tensor[] b, Tensor? c) -> Tensor[]", echo);
  m.def("plain.out(Tensor(a!) out) -> ()");
  castplan::register_autocast_rule("probe::fp32", Rule::FP32);
  castplan::register_autocast_rule("probe::low", Rule::Low);
  castplan::register_autocast_rule("probe::match", Rule::Match);
}

using Dtypes = std::vector<torch::ScalarType>;

inline auto probe(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<decltype(echo)>();
}

inline Dtypes arrived(const char* name, const Dtypes& given, const char* overload = "") {
  const auto a = noise({2, 2}, given[0]), b = noise({2}, given[1]), c = noise({2}, given[2]);
  Dtypes seen;
  for (const auto& each : probe(name, overload).call(a, {b}, c)) {
    seen.push_back(each.scalar_type());
  }
  EXPECT(seen.back() == torch::kFloat);  // autocast is off inside
  seen.pop_back();
  return seen;
}

CASE(rules_cast_the_arguments_of_custom_operators) {
  const auto F = torch::kFloat, H = torch::kHalf, B = torch::kBFloat16, D = torch::kDouble, L = torch::kLong;
  EXPECT(arrived("probe::fp32", {H, H, B}) == Dtypes{H, H, B});
  for (const auto low : {H, B}) {
    castplan::AutocastGuard guard(device.type(), low);
    EXPECT(arrived("probe::fp32", {H, H, B}) == Dtypes{F, F, F});
    EXPECT(arrived("probe::fp32", {H, L, D}, "second") == Dtypes{F, L, D});
    EXPECT(arrived("probe::low", {F, F, F}) == Dtypes{low, low, low});
    EXPECT(arrived("probe::match", {H, H, L}) == Dtypes{H, H, L});
    EXPECT(arrived("probe::match", {H, F, H}) == Dtypes{F, F, F});
    EXPECT(arrived("probe::match", {H, H, B}) == Dtypes{F, F, F});
  }
}

CASE(gradients_pass_through_a_rule) {
  const auto weight = noise({2, 2}).requires_grad_();
  castplan::AutocastGuard guard(device.type(), torch::kHalf);
  probe("probe::low").call(weight, {weight}, std::nullopt)[1].sum().backward();
  EXPECT(same(weight.grad(), torch::ones_like(weight)));
}

CASE(bad_rules_are_named_and_register_nothing) {
  EXPECT_ERROR("no operator \"probe::typo\"", castplan::register_autocast_rule("probe::typo", Rule::FP32));
  EXPECT_ERROR("already has", castplan::register_autocast_rule("probe::low", Rule::FP32));
  EXPECT_ERROR("writes to", castplan::register_autocast_rule("probe::plain", Rule::FP32));
  castplan::register_autocast_rule("probe::plain.default", Rule::Low);
  castplan::AutocastGuard guard(device.type(), torch::kHalf);
  EXPECT(arrived("probe::plain", Dtypes(3, torch::kFloat)) == Dtypes(3, torch::kHalf));
}

CASE(one_call_runs_in_fp32) {
  const auto big = torch::full({2, 2}, 300, torch::device(device).dtype(torch::kHalf));
  auto layer = make_layer();
  const auto x = noise({4, 8}, torch::kHalf), expected = layer(x.to(torch::kFloat));
  castplan::AutocastGuard guard(device.type(), torch::kHalf);
  EXPECT(big.mm(big).isinf().all().item<bool>());
  EXPECT(castplan::run_in_fp32(torch::matmul, big, big).eq(180000).all().item<bool>());
  EXPECT(same(castplan::run_in_fp32(layer, x), expected));
  for (const auto& each : castplan::run_in_fp32(echo, big, std::vector{big}, std::optional(big))) {
    EXPECT(each.scalar_type() == torch::kFloat);
  }
  const auto boxed = [](std::vector<c10::IValue> stack, int i) { return stack[0].toTupleRef().elements()[i]; };
  const std::vector<c10::IValue> inputs = {std::tuple(big, big.to(torch::kLong))};
  EXPECT(castplan::run_in_fp32(boxed, inputs, 0).toTensor().scalar_type() == torch::kFloat);
  EXPECT(castplan::run_in_fp32(boxed, inputs, 1).toTensor().scalar_type() == torch::kLong);
  EXPECT_ERROR("cannot be multiplied", castplan::run_in_fp32(torch::matmul, big, x));
  EXPECT(castplan::autocast_dtype(device.type()) == torch::kHalf);
}

CASE(a_write_in_fp32_reaches_the_argument) {
  for (const bool inference : {false, true}) {
    const c10::InferenceMode mode(inference);
    auto total = torch::ones({2}, torch::device(device).dtype(torch::kHalf));
    castplan::run_in_fp32([](torch::Tensor& sum) { sum.mul_(1e6).div_(5e5); }, total);
    EXPECT(same(total, torch::full_like(total, 2)));
  }
}

CASE(an_audit_counts_what_reached_the_kernels) {
  auto layer = make_layer();
  const auto x = noise({4, 8}), image = noise({1, 2, 5, 5}), filter = noise({2, 2, 3, 3});
  std::ostringstream text;
  castplan::Audit outer;
  text << outer;
  {
    castplan::AutocastGuard guard(device.type(), torch::kHalf);
    torch::mm(x, x.t());
    castplan::Audit inner;
    torch::conv2d(image, filter);
    std::async(std::launch::async, castplan::carry_region([&] { layer(x); })).get();
    std::async(std::launch::async, [&] { layer(x); }).get();
    EXPECT_ERROR("cannot be multiplied", torch::mm(x, x));
    castplan::run_in_fp32(layer, x);
    EXPECT(inner.counts() == castplan::AuditCounts{{{"aten::convolution", torch::kHalf}, 1},
                                                   {{"aten::addmm", torch::kHalf}, 1},
                                                   {{"aten::addmm", torch::kFloat}, 1}});
  }
  layer(x).sum().backward();
  EXPECT(outer.count(torch::kHalf) == 3 && outer.count(torch::kFloat) == 3);
  text << outer;
  EXPECT(text.str().starts_with("no matmul") && text.str().find("aten::addmm  Float  x2\n") != std::string::npos);
}

CASE(an_audit_leaves_no_callback_behind) {
  {
    castplan::Audit audit;
    EXPECT(at::hasThreadLocalCallbacks());
  }
  EXPECT(!at::hasThreadLocalCallbacks());
}
