// What both programs do: softmax(shifted_silu(a @ b, bias, scale)), at sizes that no example has.
#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <ferrule/runtime.hpp>
#include <vector>

// Stands for cudaMalloc and cudaMemcpy, so that the examples build without the CUDA toolkit.
template <class... Arguments>
void cuda(const char* name, Arguments... arguments) {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...))
    throw std::runtime_error(std::string(name) + " failed");
}

template <class Element>
Element* upload(const std::vector<Element>& values) {
  Element* memory;
  cuda("cuMemAlloc_v2", &memory, values.size() * sizeof(Element));
  cuda("cuMemcpyHtoD_v2", memory, values.data(), values.size() * sizeof(Element));
  return memory;
}

// Numbers from 0.5 to 1, with either sign.
inline std::vector<ferrule::float16> halves(int64_t count, uint32_t state) {
  std::vector<ferrule::float16> values(count);
  for (auto& value : values) value.bits = 0x3800 | ((state = state * 1664525 + 1013904223) >> 16 & 0x83ff);
  return values;
}

// Takes M, N and K from the command line, and then a file for the result.
template <class Matmul, class ShiftedSilu, class Softmax>
void work(int argc, char** argv, Matmul&& matmul, ShiftedSilu&& shifted_silu, Softmax&& softmax) {
  using ferrule::Tensor;
  const int64_t M = argc > 3 ? atol(argv[1]) : 300, N = argc > 3 ? atol(argv[2]) : 1000,
                K = argc > 3 ? atol(argv[3]) : 136;
  if (M < 1 || N < 1 || K < 1) throw std::runtime_error("M, N and K must be positive");
  std::vector<float> result(M * N);
  const Tensor<ferrule::float16, 2> a(upload(halves(M * K, 1)), {M, K}), b(upload(halves(K * N, 2)), {K, N});
  const Tensor<float, 1> bias(upload(std::vector<float>(N, 0.25f)), {N});
  const Tensor<float, 2> product(upload(result), {M, N}), activated(upload(result), {M, N}),
      out(upload(result), {M, N});

  void* stream = nullptr;  // a cudaStream_t
  for (int turn = 0; turn < 2; turn++) {
    const ferrule::Record* record = matmul(stream, a, b, product);
    shifted_silu(stream, product, bias, 0.125, activated);
    softmax(stream, activated, out);
    std::printf("%s ran with %s\n", record->symbol, record->config);
  }

  cuda("cuMemcpyDtoH_v2", result.data(), out.data, result.size() * sizeof(float));
  double total = 0;
  for (float value : result) total += value;
  std::printf("The %lld rows add up to %.3f\n", static_cast<long long>(M), total);
  if (FILE* file = argc > 4 ? std::fopen(argv[4], "wb") : nullptr) {
    std::fwrite(result.data(), sizeof(float), result.size(), file);
    std::fclose(file);
  }
}
