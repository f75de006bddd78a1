// Calls the exports of kernels.py, from a bundle or with LAZY through Python. test_hosts.py has what must come of it.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#ifdef LAZY
#include <Python.h>

#include <ferrule/lazy.hpp>
static ferrule::Module module("tests.bundles.lazily");
#define KERNEL(name) module[#name]
#else
#define n 1024  // as a program may have
#include <kernels/kernels.hpp>
#undef n
#define KERNEL(name) kernels::name
#endif

using ferrule::Tensor;

template <class Function>
static Function* standin(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

// Prints the launches since the last step, or the error.
template <class Work>
static void step(const char* name, Work&& work) {
  std::printf("== %s\n", name);
  try {
    work();
  } catch (const ferrule::Error& error) {
    std::printf("error %d: %s\n", error.status, error.what());
  }
  if (char* launches = standin<char*()>("standin_take")()) std::fputs(launches, stdout), std::free(launches);
}

int main([[maybe_unused]] int count, [[maybe_unused]] char** arguments) {
#ifdef LAZY
  if (count == 3) {  // starts a module, and exits once a file exists
    ferrule::Module(arguments[1]).start();
    while (access(arguments[2], F_OK)) usleep(1000);
    return 0;
  }
#endif
  char* memory;
  standin<int(char**, size_t)>("cuMemAlloc_v2")(&memory, 1 << 20);
  const float* floats = reinterpret_cast<float*>(memory);
  void* const stream = reinterpret_cast<void*>(0x5000);
  auto arena = [&](size_t bytes, size_t alignment, void* on) -> void* {
    std::printf("scratch %zu %zu %d\n", bytes, alignment, on == stream);
    return memory + (1 << 19);
  };
  const ferrule::Queue queue = ferrule::Queue(stream).with(arena);
  const Tensor<float, 1> vector(floats, {1000}), sums(floats + 4096, {104});
  const Tensor<float, 2> matrix(floats, {80, 32});
  const Tensor<ferrule::float16, 2> halves(reinterpret_cast<ferrule::float16*>(memory), {20, 104}, {128, 1});

  auto scalars = [&](const ferrule::Queue& on, int64_t i8) {
    KERNEL(scalars)(on, vector, true, -7, -(int64_t(1) << 40) - 1, UINT64_MAX - 2, 0.125f, 9, 0.1, i8, -30000,
                    -2000000001, INT64_MIN + 1, false, 255, 65535, 4000000001, uint64_t(1) << 63 | 1, 0.1, 1.00390626,
                    0.1, 0.1, 3, 2, 1);
  };
  auto everything = [&] {
    scalars(queue, 127);
    KERNEL(scratching)(queue, matrix, 80, 32);
    KERNEL(described)(queue, halves, 3, sums);
    KERNEL(clustered)(queue, vector, 1000);
  };

#ifdef LAZY
  step("start twice", [] { module.start(), module.start(), ferrule::Module("tests.bundles.lazily").start(); });
  step("no module", [] { ferrule::Module("tests.bundles.nowhere").start(); });
  step("no name", [] { module["scalers"]; });
  step("first call in a capture", [&] { module["scale"](reinterpret_cast<void*>(0xca97), vector, 1000, 2); });
  step("first call with a wrong type", [&] { module["scale"](queue, halves, 1000, 2); });
  step("first call that is refused",
       [&] { module["described"](queue, Tensor<ferrule::float16, 2>(halves.data, {4, 5}), 3, sums); });
  step("failed compile", [&] { module["broken"](queue, vector, 1, 1, 1); });
  step("first calls", everything);
  step("tuning", [&] {
    auto call = [&] { module["scale"](queue, vector, 1000, 2); };
    std::thread one(call), two(call);
    one.join(), two.join();
  });
  step("same name", [&] { ferrule::Module("tests.bundles.lazily_too")["scale"](queue, vector, 1000, 2); });
  PyGILState_Ensure();  // from here on, another thread that needs it waits for ever
  std::thread([&] {
    step("unseen size", [&] { std::puts(module["scale"](queue, vector, 777, 2)->config); });
    step("wrong type", [&] { module["scale"](queue, vector, 0.5, 2); });
    step("wrong count", [&] { module["scale"](queue, vector); });
#else
  std::thread([&] {
    step("second device", [&] { scalars(queue.on(1), 127); });
    step("at a thread's end", [&] {
      std::thread([&] {
        thread_local const std::shared_ptr<void> last(nullptr,
                                                      [&](void*) { KERNEL(described)(queue, halves, 3, sums); });
        KERNEL(described)(queue, halves, 3, sums);
      }).join();
    });
    step("no such device", [&] { scalars(queue.on(2), 127); });
    step("from C", [&] {
      int released = 0;
      ferrule_queue plain = {};
      plain.allocate = [](void*, size_t, size_t, void*) { return reinterpret_cast<void*>(0x1000); };
      plain.release = [](void* user, void*, void*) { ++*static_cast<int*>(user); };
      plain.user = &released;
      const int status = kernels_scratching(&plain, floats, 0, 32) | kernels_scratching(&plain, floats, 16, 32);
      std::printf("status %d, released %d\n", status, released);
      ferrule::checked(kernels_described(nullptr, sums.view(), 3, sums.view()));
    });
#endif
    step("everything", everything);
    step("too large", [&] { scalars(queue, 128); });
    step("no allocator", [&] { KERNEL(scratching)(stream, matrix, 80, 32); });
    step("threads", [&] {
      std::vector<std::thread> threads;
      for (int made = 0; made < 4; made++)
        threads.emplace_back([&] {
          for (int turn = 0; turn < 25; turn++) KERNEL(clustered)(queue, vector, 1024 - turn);
        });
      for (auto& thread : threads) thread.join();
    });
  }).join();
#ifdef LAZY
  std::fflush(stdout);
  std::_Exit(0);
#endif
}
