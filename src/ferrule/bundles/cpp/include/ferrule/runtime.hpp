// ferrule's runtime, for C++17: typed tensors, and exceptions in place of statuses.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "runtime.h"

namespace ferrule {

using Record = ferrule_record;

// Element types that C++ lacks. CUDA's own, such as __half, have the same bits.
struct float16 { uint16_t bits; };
struct bfloat16 { uint16_t bits; };
struct float8_e4m3fn { uint8_t bits; };
struct float8_e4m3fnuz { uint8_t bits; };
struct float8_e5m2 { uint8_t bits; };
struct float8_e5m2fnuz { uint8_t bits; };
struct float8_e8m0fnu { uint8_t bits; };

class Error : public std::runtime_error {
 public:
  Error(ferrule_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  ferrule_status status;
};

// Made from a stream, as in `Queue(stream).on(1).with(arena)`. A stream alone converts to one.
struct Queue : ferrule_queue {
  Queue(void* stream = nullptr) : ferrule_queue{stream, nullptr, nullptr, nullptr, false, 0} {}

  Queue on(int index) const {
    Queue changed = *this;
    changed.has_device = true;
    changed.device = index;
    return changed;
  }

  // `scratch(bytes, alignment, stream)` returns device memory. It is referred to, not copied.
  template <class Allocator>
  Queue with(Allocator& scratch) const {
    Queue changed = *this;
    changed.user = const_cast<void*>(static_cast<const void*>(&scratch));
    changed.release = nullptr;
    changed.allocate = [](void* user, size_t bytes, size_t alignment, void* stream) -> void* {
      return (*static_cast<Allocator*>(user))(bytes, alignment, stream);
    };
    return changed;
  }
};

// Device memory that the caller owns. Strides count elements, and default to row-major order.
template <class Element, int Rank>
struct Tensor {
  using Sizes = std::array<int64_t, Rank>;

  Tensor(const Element* data, const Sizes& shape, const Sizes& strides) : data(data), shape(shape), strides(strides) {}
  Tensor(const Element* data, const Sizes& shape) : data(data), shape(shape), strides{} {
    uint64_t step = 1;
    for (int axis = Rank - 1; axis >= 0; step *= shape[axis--]) strides[axis] = static_cast<int64_t>(step);
  }

  // Where a function reads neither sizes nor strides, it takes a pointer.
  operator const Element*() const { return data; }
  ferrule_tensor view() const { return {data, Rank, shape.data(), strides.data()}; }

  const Element* data;
  Sizes shape, strides;
};

inline const Record* checked(ferrule_status status) {
  if (status != FERRULE_OK) throw Error(status, ferrule_last_error());
  return ferrule_last_record();
}

}  // namespace ferrule
