// The one header that is quick to compile. It needs castplan's folder, both of libtorch's, and its libraries.
#include <castplan/grad_scaler_options.h>

#include <iostream>

static_assert(__cplusplus >= 202002L);

int main() {
  try {
    castplan::detail::check_options(castplan::GradScalerOptions().growth_interval(0));
  } catch (const c10::Error& error) {
    std::cout << error.what_without_backtrace();
  }
}
