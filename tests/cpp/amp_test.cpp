// amp_test NAME DEVICE FOLDER. All the cases are in one translation unit, because libtorch is slow to compile.
#include <castplan/amp.h>  // first, to show that it needs no other header

#include "guard_cases.h"
#include "operator_cases.h"
#include "parity.h"
#include "scaler_cases.h"

int main(int argc, char** argv) try {
  EXPECT(argc == 4);
  device = torch::Device(argv[2]);
  folder = argv[3];
  torch::manual_seed(0);
  std::cout << std::setprecision(17);

  auto programs = cases();
  programs["train_sgd"] = [] { train("sgd"); };
  programs["train_adam"] = [] { train("adam"); };
  programs["replay"] = replay;
  programs["two_gpus"] = [] { parameters_on_two_devices(torch::Device("cuda:0")); };
  programs.at(argv[1])();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
