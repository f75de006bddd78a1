// The types that generated code and the runtime share. Programs that only call exported functions do not need them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime.h"

// Each with its number of operands, in the order of OPERATIONS in symbolic/expressions.py.
#define FERRULE_OPERATIONS(X)                                                                                          \
  X(add, 2) X(subtract, 2) X(multiply, 2) X(divide, 2) X(modulo, 2) X(bit_and, 2) X(bit_or, 2) X(bit_xor, 2)           \
  X(shift_left, 2) X(shift_right, 2) X(bit_length, 1) X(reciprocal, 1) X(equal, 2) X(less, 2) X(select, 3)             \
  X(to_real, 1) X(floor, 1) X(real_add, 2) X(real_subtract, 2) X(real_multiply, 2) X(real_divide, 2)                   \
  X(real_power, 2) X(real_abs, 1) X(real_asinh, 1) X(real_equal, 2) X(real_less, 2)

// A call runs between two driver calls, which evict most of its code from the caches. So that code should be short.
#define FERRULE_INLINE inline __attribute__((always_inline))
#define FERRULE_RARE __attribute__((cold))

namespace ferrule {

using Word = int64_t;  // an integer, an address, or the bits of a double

inline double real_of(Word word) {
  double real;
  return std::memcpy(&real, &word, sizeof real), real;
}

inline Word word_of(double real) {
  Word word;
  return std::memcpy(&word, &real, sizeof word), word;
}

// Python's arithmetic. Where Python would raise, or need more than 64 bits, it notes a fault.
struct Arithmetic {
  bool faulty = false;

  FERRULE_RARE Word fault() { return faulty = true, 0; }
  FERRULE_INLINE Word add(Word a, Word b) { return __builtin_add_overflow(a, b, &a) ? fault() : a; }
  FERRULE_INLINE Word subtract(Word a, Word b) { return __builtin_sub_overflow(a, b, &a) ? fault() : a; }
  FERRULE_INLINE Word multiply(Word a, Word b) { return __builtin_mul_overflow(a, b, &a) ? fault() : a; }
  FERRULE_INLINE Word divide(Word a, Word b) {
    return b && !(uint64_t(a | b) >> 32) ? uint32_t(a) / uint32_t(b) : divide_any(a, b);
  }
  FERRULE_RARE Word divide_any(Word a, Word b) {
    return !b ? fault() : b == -1 ? subtract(0, a) : a / b - (a % b && (a ^ b) < 0);
  }
  FERRULE_INLINE Word modulo(Word a, Word b) {
    return !b ? fault() : b == -1 ? 0 : a % b + (a % b && (a ^ b) < 0 ? b : 0);
  }
  FERRULE_INLINE Word bit_and(Word a, Word b) { return a & b; }
  FERRULE_INLINE Word bit_or(Word a, Word b) { return a | b; }
  FERRULE_INLINE Word bit_xor(Word a, Word b) { return a ^ b; }
  FERRULE_INLINE Word shift_left(Word a, Word b) {
    if (b < 0 || b > 63) return b < 0 || a ? fault() : 0;
    Word shifted = Word(uint64_t(a) << b);
    return shifted >> b == a ? shifted : fault();
  }
  FERRULE_INLINE Word shift_right(Word a, Word b) { return b < 0 ? fault() : a >> std::min<Word>(b, 63); }
  FERRULE_INLINE Word bit_length(Word a) { return a ? 64 - __builtin_clzll(a < 0 ? -uint64_t(a) : uint64_t(a)) : 0; }
  FERRULE_INLINE Word reciprocal(Word size) {
    __extension__ typedef unsigned __int128 Wide;
    return size < 1 ? fault() : Word((((Wide(1) << bit_length(size - 1)) - size) << 64) / size + 1);
  }
  FERRULE_INLINE Word equal(Word a, Word b) { return a == b; }
  FERRULE_INLINE Word less(Word a, Word b) { return a < b; }
  FERRULE_INLINE Word select(Word condition, Word yes, Word no) { return condition ? yes : no; }
  FERRULE_INLINE Word to_real(Word a) { return word_of(double(a)); }
  FERRULE_INLINE Word floor(Word a) {
    return real_of(a) >= -0x1p63 && real_of(a) < 0x1p63 ? Word(std::floor(real_of(a))) : fault();
  }
  FERRULE_INLINE Word real_add(Word a, Word b) { return word_of(real_of(a) + real_of(b)); }
  FERRULE_INLINE Word real_subtract(Word a, Word b) { return word_of(real_of(a) - real_of(b)); }
  FERRULE_INLINE Word real_multiply(Word a, Word b) {
    volatile double product = real_of(a) * real_of(b);  // or the compiler may fuse it with a sum
    return word_of(product);
  }
  FERRULE_INLINE Word real_divide(Word a, Word b) {
    return real_of(b) == 0 ? fault() : word_of(real_of(a) / real_of(b));
  }
  FERRULE_INLINE Word real_power(Word a, Word b) {
    double power = std::pow(real_of(a), real_of(b));
    return !std::isfinite(power) && std::isfinite(real_of(a)) && std::isfinite(real_of(b)) ? fault() : word_of(power);
  }
  FERRULE_INLINE Word real_abs(Word a) { return word_of(std::fabs(real_of(a))); }
  FERRULE_INLINE Word real_asinh(Word a) { return word_of(std::asinh(real_of(a))); }
  FERRULE_INLINE Word real_equal(Word a, Word b) { return real_of(a) == real_of(b); }
  FERRULE_INLINE Word real_less(Word a, Word b) { return real_of(a) < real_of(b); }
};

// The launches of one call. All are settled before the first is made, so a call that is refused has no effect.
struct Plan : Arithmetic {
  struct Launch {
    Word record, grid[3];
    Word* words;  // one for each parameter; a descriptor has an address, sizes, strides and two flags
    Word word_count;
    void *function, *scratch[2];  // for the runtime to fill in
  };
  struct Progress {
    int launches = 0, words = 0;
    Word workspace = 0;
  };

  // The arrays have the sizes that the program's `most_launches` and `most_words` ask for.
  Plan(Launch* launches, Word* words) : launches(launches), words(words) {}

  FERRULE_RARE bool refuse(const char* reason) { return why = reason, is_shown = false, false; }
  FERRULE_RARE bool refuse(const char* reason, Word value) {
    return why = reason, shown = value, is_shown = true, false;
  }
  void reserve(Word end) { used.workspace = std::max(used.workspace, end); }

  // Adds a launch, and returns the address for its parameter words.
  FERRULE_INLINE Word* launch(Word record, Word x, Word y, Word z, int count) {
    Word* room = words + used.words;
    launches[used.launches++] = {record, {x, y, z}, room, count, nullptr, {}};
    return used.words += count, room;
  }

  template <class... Words>
  FERRULE_INLINE void launch_with(Word record, Word x, Word y, Word z, Words... given) {
    [[maybe_unused]] Word* room = launch(record, x, y, z, sizeof...(given));
    ((*room++ = given), ...);
  }

  // Tries one of several alternatives. If it refuses, the plan is rolled back and only the reason is kept.
  template <class Alternative>
  FERRULE_INLINE bool attempt(Alternative&& alternative) {
    Progress before = used;
    if (faulty) return false;
    if (alternative() && !faulty) return true;
    if (faulty) refuse(faulted);
    return used = before, faulty = false;
  }

  static constexpr const char* faulted = "its arithmetic divides by zero, or passes 64 bits";
  Progress used;
  const char* why = "";
  Word shown = 0;
  bool is_shown = false;
  Launch* launches;
  Word* words;
};

// A program for the interpreter. Its constants come just before the registers, of which the inputs are the first.
struct Code {
  const Word* words;
  const char* const* texts;
  const Word* constants;
  int64_t constant_count, input_count, register_count;
};

// From a call's inputs to its plan: generated C++, or else code for the interpreter.
struct Program {
  bool (*compiled)(Plan& plan, const Word* inputs);
  int64_t most_launches, most_words;
  const Code* code;
};

// A function's parameter, for callers that pass arguments by position and are checked at run time.
struct Signature {
  const char *name, *type;  // an element's, as PyTorch names it, or "int", "uint", "float" or "bool"
  int64_t type_code, is_tensor, rank, is_measured;
};

struct Function {
  const char* name;
  const Program* programs;  // one for each target
  const Signature* parameters;
  int64_t parameter_count;
};

struct Target {
  int64_t capability;
  const char* model;
};

enum class Mode {
  launch,
  rehearse,         // only finds the records
  where_it_has_run  // gives FERRULE_NO_TARGET, and no message, in a context that is new to the bundle
};

struct Loaded;

// native.py builds these structures too.
struct Bundle {
  int64_t abi;
  const char* name;
  const Target* targets;
  int64_t target_count;
  const ferrule_record* records;
  int64_t record_count;
  const Function* functions;
  Loaded* loaded;  // a list with one item for each context, which only grows
};

bool interpret(const Code& code, Plan& plan, const Word* inputs);

// Leaves the message for ferrule_last_error.
FERRULE_RARE ferrule_status fail(ferrule_status status, const char* format, ...) __attribute__((format(printf, 2, 3)));

ferrule_status wrong_rank(const char* function, const char* parameter, int wanted, int given);

// The queue's device, and whether its stream is being captured.
ferrule_status locate(const ferrule_queue* queue, int& device, bool* capturing = nullptr);

}  // namespace ferrule

extern "C" {
// The runtime fills in the first two inputs.
ferrule_status ferrule_run(ferrule::Bundle* bundle, int function, const ferrule_queue* queue, int64_t* inputs,
                           ferrule::Mode mode);
ferrule_status ferrule_preload(ferrule::Bundle* bundle, const ferrule_queue* queue);
}
