// The settings of a GradScaler, and which values they may take.
#pragma once

#include <c10/util/Exception.h>
#include <torch/arg.h>

#include <cfloat>
#include <cmath>
#include <cstdint>

namespace castplan {

/// Python's options and defaults, plus a floor and a ceiling. There is no device: the scale follows the first loss.
struct GradScalerOptions {
  TORCH_ARG(double, init_scale) = 65536.0;
  TORCH_ARG(double, growth_factor) = 2.0;
  TORCH_ARG(double, backoff_factor) = 0.5;
  TORCH_ARG(int64_t, growth_interval) = 2000;
  TORCH_ARG(bool, enabled) = true;
  TORCH_ARG(double, min_scale) = 0.0;
  TORCH_ARG(double, max_scale) = FLT_MAX;
};

namespace detail {

// The scale is kept in FP32, so that is where it must fit and where it meets its bounds.
inline void check_scale(const char* name, double scale, const GradScalerOptions& options) {
  TORCH_CHECK(scale > 0 && scale <= FLT_MAX && static_cast<float>(scale) > 0, "GradScaler: ", name,
              " must be positive and finite in FP32, not ", scale, ".");
  const auto stored = static_cast<float>(scale);
  TORCH_CHECK(stored >= static_cast<float>(options.min_scale()) && stored <= static_cast<float>(options.max_scale()),
              "GradScaler: ", name, " must lie between min_scale (", options.min_scale(), ") and max_scale (",
              options.max_scale(), "), not ", scale, ".");
}

inline void check_options(const GradScalerOptions& options) {
  TORCH_CHECK(options.growth_factor() > 1 && std::isfinite(options.growth_factor()),
              "GradScaler: the growth factor must be > 1.0 and finite, but growth_factor is ", options.growth_factor(),
              ".");
  TORCH_CHECK(options.backoff_factor() > 0 && options.backoff_factor() < 1,
              "GradScaler: the backoff factor must be < 1.0 and > 0, but backoff_factor is ", options.backoff_factor(),
              ".");
  TORCH_CHECK(options.growth_interval() >= 1 && options.growth_interval() <= INT32_MAX,
              "GradScaler: growth_interval must be from 1 to ", INT32_MAX, ", not ", options.growth_interval(), ".");
  TORCH_CHECK(0 <= options.min_scale() && options.min_scale() <= options.max_scale() && options.max_scale() <= FLT_MAX,
              "GradScaler: the bounds must satisfy 0 <= min_scale <= max_scale <= FLT_MAX, but min_scale is ",
              options.min_scale(), " and max_scale is ", options.max_scale(), ".");
  check_scale("init_scale", options.init_scale(), options);
}

}  // namespace detail
}  // namespace castplan
