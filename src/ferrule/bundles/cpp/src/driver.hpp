// The CUDA driver, opened at run time. Its few constants and structures are spelt out, so that cuda.h is not needed.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <string>

namespace ferrule {

struct LaunchAttribute {
  int id, padding;
  unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// The driver functions and their parameters. All return a status.
#define FERRULE_DRIVER(X)                                                                                              \
  X(cuInit, unsigned) X(cuDriverGetVersion, int*) X(cuGetErrorString, int, const char**) X(cuDeviceGet, int*, int)     \
  X(cuDeviceGetName, char*, int, int) X(cuDeviceGetAttribute, int*, int, int) X(cuDevicePrimaryCtxRetain, void**, int) \
  X(cuCtxGetCurrent, void**) X(cuCtxSetCurrent, void*) X(cuCtxGetDevice, int*)                                         \
  X(cuCtxGetId, void*, unsigned long long*) X(cuStreamIsCapturing, void*, int*)                                        \
  X(cuModuleLoadData, void**, const void*) X(cuModuleGetFunction, void**, void*, const char*)                          \
  X(cuFuncGetAttribute, int*, int, void*) X(cuFuncSetAttribute, void*, int, int) X(cuFuncSetCacheConfig, void*, int)   \
  X(cuTensorMapEncodeTiled, void*, int, unsigned, uint64_t, const uint64_t*, const uint64_t*, const uint32_t*,         \
    const uint32_t*, int, int, int, int)                                                                               \
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,       \
    void**)                                                                                                            \
  X(cuLaunchKernelEx, const LaunchConfig*, void*, void**, void**)

struct Driver {
#define FERRULE_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  FERRULE_DRIVER(FERRULE_DECLARE)
#undef FERRULE_DECLARE
  int version = 0;
  bool is_usable = false;
  std::string trouble;  // why not

  __attribute__((cold, noinline)) Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) {
      trouble = std::string("there is no CUDA driver (") + dlerror() + "). Install NVIDIA's, or run on a GPU machine";
      return;
    }
#define FERRULE_FIND(name, ...) \
  if (!(name = reinterpret_cast<decltype(name)>(dlsym(library, #name)))) trouble = "the CUDA driver lacks " #name;
    FERRULE_DRIVER(FERRULE_FIND)
#undef FERRULE_FIND
    if (!trouble.empty())
      trouble += ". Install one for CUDA 12 or later";
    else if (int code = cuInit(0))
      trouble = std::string("the CUDA driver cannot start: ") + message(code);
    else
      is_usable = !cuDriverGetVersion(&version);
  }

  const char* message(int code) const {
    const char* text = nullptr;
    cuGetErrorString(code, &text);
    return text ? text : "unknown error";
  }
};

// Never destroyed, since other threads may launch while the program ends.
inline const Driver& driver() {
  static const Driver* opened = new Driver;
  return *opened;
}

}  // namespace ferrule
