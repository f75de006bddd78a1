// Runs the same kernels with no bundle: Python compiles them meanwhile, and tunes each in its first call.
#include <ferrule/lazy.hpp>

#include "work.hpp"

int main(int argc, char** argv) try {
  const char* inherited = std::getenv("PYTHONPATH");
  setenv("PYTHONPATH", (inherited ? std::string(inherited) + ":" KERNELS_FOLDER : KERNELS_FOLDER).c_str(), 1);
  ferrule::Module kernels("kernels");
  kernels.start();
  work(argc, argv, kernels["matmul"], kernels["shifted_silu"], kernels["softmax"]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
