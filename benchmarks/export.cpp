// The loops of the suite `export`: from a bundle, from a lazy module, and the driver alone.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <ferrule/lazy.hpp>
#include <kernels/kernels.hpp>

#define SPELT(name) #name  // after cuda.h has added its suffix
#define DRIVER(name) reinterpret_cast<decltype(&name)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), SPELT(name)))

namespace {

enum Way { from_bundle, lazily, by_the_driver };

void check(CUresult code) {
  if (code) throw std::runtime_error("the driver returned " + std::to_string(code));
}

// The function, grid and parameter bytes of the one launch that `call` makes, read back from a graph.
template <class Call>
CUDA_KERNEL_NODE_PARAMS captured(CUstream stream, Call call) {
  CUgraph graph;
  CUgraphNode nodes[2];
  size_t count = 2;
  CUDA_KERNEL_NODE_PARAMS found = {};
  check(DRIVER(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  call();
  check(DRIVER(cuStreamEndCapture)(stream, &graph));
  check(DRIVER(cuGraphGetNodes)(graph, nodes, &count));
  if (count != 1) throw std::runtime_error("the call is not one launch");
  check(DRIVER(cuGraphKernelNodeGetParams)(nodes[0], &found));
  return found;
}

template <auto function, class... Arguments>
void repeat(const char* name, int way, int calls, CUstream stream, const Arguments&... arguments) {
  if (way == from_bundle) {
    while (calls--) function(stream, arguments...);
  } else if (way == lazily) {
    static ferrule::Module module("benchmarks.export_cases");
    static ferrule::Kernel& kernel = module[name];
    while (calls--) kernel(stream, arguments...);
  } else {
    static const auto launch = DRIVER(cuLaunchKernel);
    static const CUDA_KERNEL_NODE_PARAMS it = captured(stream, [&] { function(stream, arguments...); });
    while (calls--)
      check(launch(it.func, it.gridDimX, it.gridDimY, it.gridDimZ, it.blockDimX, it.blockDimY, it.blockDimZ,
                   it.sharedMemBytes, stream, it.kernelParams, nullptr));
  }
}

// Each tensor is an address and its sizes.
struct Reader {
  const int64_t* next;

  template <class Element, int Rank>
  ferrule::Tensor<Element, Rank> tensor() {
    auto data = reinterpret_cast<const Element*>(*next++);
    std::array<int64_t, Rank> shape;
    for (int64_t& size : shape) size = *next++;
    return {data, shape};
  }
};

}  // namespace

extern "C" int burst(const char* name, int way, int calls, CUstream stream, const int64_t* words) try {
  using ferrule::bfloat16, ferrule::float16;
  const std::string_view which = name;
  Reader read{words};
  auto matrix = [&] { return read.tensor<float, 2>(); };
  if (which == "add") {
    const auto x = read.tensor<float, 1>(), y = read.tensor<float, 1>(), out = read.tensor<float, 1>();
    repeat<kernels::add>(name, way, calls, stream, x, y, out, *read.next);
  } else if (which == "blend") {
    const auto a = matrix(), b = matrix(), c = matrix(), d = matrix(), e = matrix(), f = matrix(), g = matrix(),
               out = matrix();
    const int64_t* n = read.next;
    repeat<kernels::blend>(name, way, calls, stream, a, b, c, d, e, f, g, out, n[0], n[1], n[2], n[3], n[4], n[5], n[6],
                           n[7], n[8], n[9], n[10], 0.5);
  } else if (which == "softmax") {
    const auto x = matrix(), out = matrix();
    repeat<kernels::softmax>(name, way, calls, stream, x, out);
  } else if (which == "shifted_silu") {
    const auto x = matrix();
    const auto bias = read.tensor<float, 1>();
    repeat<kernels::shifted_silu>(name, way, calls, stream, x, bias, 0.125, matrix());
  } else if (which == "matmul") {
    const auto a = read.tensor<float16, 2>(), b = read.tensor<float16, 2>();
    repeat<kernels::matmul>(name, way, calls, stream, a, b, matrix());
  } else {
    const auto a = read.tensor<bfloat16, 2>(), b = read.tensor<bfloat16, 2>(), out = read.tensor<bfloat16, 2>();
    repeat<kernels::product>(name, way, calls, stream, a, b, out);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
