// Named cases that pytest runs one by one, and the checks that they share.
#pragma once

#include <torch/torch.h>

#include <functional>
#include <map>
#include <string>

inline torch::Device device = torch::kCPU;  // where the case runs
inline std::string folder;                  // files that pytest and the case exchange

inline std::map<std::string, void (*)()>& cases() {
  static std::map<std::string, void (*)()> all;
  return all;
}

#define CASE(name)                                                   \
  void name();                                                       \
  const bool name##_is_listed = cases().emplace(#name, name).second; \
  void name()

// Not a c10::Error, so that no check can be mistaken for an error that a case expects.
#define EXPECT(...) \
  ((__VA_ARGS__) ? void() : throw std::logic_error(c10::str(__FILE__, ":", __LINE__, ": ", #__VA_ARGS__)))

#define EXPECT_ERROR(words, ...) EXPECT(error_of([&] { __VA_ARGS__; }).find(words) != std::string::npos)

inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return "";
}

inline torch::Tensor noise(torch::IntArrayRef sizes, torch::ScalarType dtype = torch::kFloat) {
  return torch::randn(sizes).to(device, dtype);
}

inline torch::nn::Linear make_layer() {
  torch::nn::Linear layer(8, 8);
  layer->to(device);
  return layer;
}

/// What autocast must give, computed with explicit casts. Call it outside any region.
inline torch::Tensor by_hand(const torch::nn::Linear& layer, const torch::Tensor& x, torch::ScalarType dtype) {
  return torch::linear(x.to(dtype), layer->weight.to(dtype), layer->bias.to(dtype));
}

inline bool same(const torch::Tensor& a, const torch::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && torch::equal(a, b);
}
