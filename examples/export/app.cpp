// Runs the kernels of kernels.py from a bundle, with neither Python nor PyTorch.
#include <kernels/kernels.hpp>

#include "work.hpp"

int main(int argc, char** argv) try {
  kernels::preload();
  work(argc, argv, kernels::matmul, kernels::shifted_silu, kernels::softmax);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
