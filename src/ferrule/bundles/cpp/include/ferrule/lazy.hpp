// For a C++ host that embeds Python: kernels compile in the background, tune on their first call, and from then on
// launch without Python. The interpreter must outlive every call.
#pragma once

#include <atomic>
#include <cstring>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <type_traits>

#include "runtime.hpp"

namespace ferrule {

struct Bundle;

template <class Element>
inline constexpr const char* element_name = nullptr;  // as PyTorch has it
#define FERRULE_ELEMENT(type, name) \
  template <>                       \
  inline constexpr const char* element_name<type> = #name;
FERRULE_ELEMENT(bool, bool) FERRULE_ELEMENT(float, float32) FERRULE_ELEMENT(double, float64)
FERRULE_ELEMENT(int8_t, int8) FERRULE_ELEMENT(int16_t, int16) FERRULE_ELEMENT(int32_t, int32)
FERRULE_ELEMENT(int64_t, int64) FERRULE_ELEMENT(uint8_t, uint8) FERRULE_ELEMENT(uint16_t, uint16)
FERRULE_ELEMENT(uint32_t, uint32) FERRULE_ELEMENT(uint64_t, uint64) FERRULE_ELEMENT(float16, float16)
FERRULE_ELEMENT(bfloat16, bfloat16) FERRULE_ELEMENT(float8_e4m3fn, float8_e4m3fn)
FERRULE_ELEMENT(float8_e4m3fnuz, float8_e4m3fnuz) FERRULE_ELEMENT(float8_e5m2, float8_e5m2)
FERRULE_ELEMENT(float8_e5m2fnuz, float8_e5m2fnuz) FERRULE_ELEMENT(float8_e8m0fnu, float8_e8m0fnu)
#undef FERRULE_ELEMENT

// A hash of a type's name, which is quicker to compare.
constexpr uint32_t code_of(const char* name, uint32_t so_far = 0) {
  return *name ? code_of(name + 1, so_far * 131 + uint32_t(*name)) : so_far;
}

// A tensor or a number. It refers to the tensor's sizes, so it must not outlive the tensor.
struct Argument {
  enum Kind { tensor, boolean, integer, large_integer, real };

  template <class Element, int Rank>
  Argument(const Tensor<Element, Rank>& given) : kind(tensor), view(given.view()), element(element_name<Element>) {
    element_code = std::integral_constant<uint32_t, code_of(element_name<Element>)>::value;
  }
  Argument(const ferrule_tensor& given, const char* element)
      : kind(tensor), element_code(code_of(element)), view(given), element(element) {}

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Argument(Number number) {
    if constexpr (std::is_floating_point_v<Number>) {
      const double wide = static_cast<double>(number);
      kind = real;
      std::memcpy(&word, &wide, sizeof word);
    } else {
      word = static_cast<int64_t>(number);
      kind = std::is_same_v<Number, bool> ? boolean : std::is_unsigned_v<Number> && word < 0 ? large_integer : integer;
    }
  }

  Kind kind;
  uint32_t element_code = 0;
  int64_t word = 0;
  ferrule_tensor view = {};
  const char* element = "";
};

class Kernel {
 public:
  // Takes the arguments of the exported function of this name. Returns the record of its last launch, or null.
  template <class... Arguments>
  const Record* operator()(const Queue& queue, const Arguments&... arguments) {
    const Argument given[] = {Argument(arguments)..., Argument(0)};
    return call(queue, given, sizeof...(arguments));
  }
  const Record* call(const Queue& queue, const Argument* arguments, size_t count);

 private:
  friend class Module;
  Kernel(std::string module, std::string name) : module_(std::move(module)), name_(std::move(name)) {}

  static constexpr int most_devices = 64;
  const std::string module_, name_;
  std::atomic<Bundle*> ready_[most_devices] = {}, latest_ = {};
};

// A Python module whose `exports` has examples, as `ferrule.export` takes them.
class Module {
 public:
  explicit Module(std::string name) : name_(std::move(name)) {}

  // Imports the module, and returns once its kernels have begun to compile on the queue's device. A second call does
  // nothing. If the host has not started Python, this starts it, and leaves the GIL free.
  void start(const Queue& queue = {});

  // Starts the module if need be. The reference lasts as long as the module.
  Kernel& operator[](const std::string& name);

 private:
  const std::string name_;
  std::mutex lock_;  // never held while waiting for the GIL
  bool started_ = false;
  std::map<std::string, std::unique_ptr<Kernel>> kernels_;
};

}  // namespace ferrule
