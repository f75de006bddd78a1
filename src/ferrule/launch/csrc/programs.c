/* Evaluates a launch plan's expressions and conditions for one call's sizes. launch/plans.py writes the code. */
#include "native.h"

/* The integer operations, in the order of OPERATIONS in symbolic/expressions.py. */
enum Opcode {
  EMIT = -3, REQUIRE, CONSTANT,
  ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, BIT_AND, BIT_OR, BIT_XOR, SHIFT_LEFT, SHIFT_RIGHT, BIT_LENGTH, RECIPROCAL,
  EQUAL, LESS, SELECT,
};

/* Python's arithmetic, on a, b and c. False where Python would raise or need more than 64 bits. */
static inline bool operate(enum Opcode opcode, int64_t a, int64_t b, int64_t c, int64_t *out) {
  switch (opcode) {
    case ADD: return !__builtin_add_overflow(a, b, out);
    case SUBTRACT: return !__builtin_sub_overflow(a, b, out);
    case MULTIPLY: return !__builtin_mul_overflow(a, b, out);
    case DIVIDE:
    case MODULO: {
      if (!b || (b == -1 && a == INT64_MIN)) return false;
      bool rounds_up = a % b && (a ^ b) < 0;
      *out = opcode == DIVIDE ? a / b - rounds_up : a % b + (rounds_up ? b : 0);
      return true;
    }
    case BIT_AND: *out = a & b; return true;
    case BIT_OR: *out = a | b; return true;
    case BIT_XOR: *out = a ^ b; return true;
    case SHIFT_LEFT: return b >= 0 && b < 63 && !__builtin_mul_overflow(a, (int64_t)1 << b, out);
    case SHIFT_RIGHT: *out = a >> (b < 0 || b > 63 ? 63 : b); return b >= 0;
    case BIT_LENGTH: *out = a ? 64 - __builtin_clzll(a < 0 ? -(uint64_t)a : (uint64_t)a) : 0; return true;
    case EQUAL: *out = a == b; return true;
    case LESS: *out = a < b; return true;
    case SELECT: *out = a ? b : c; return true;
    default: return false;
  }
}

/* A new tuple of the numbers that the program emits. NULL without an exception if one of its conditions fails.
 *
 * The inputs are the first registers, and each instruction that has a result takes the next.
 */
PyObject *evaluate_program(PyObject *program, Py_ssize_t emitted, const int64_t *inputs, Py_ssize_t input_count) {
  const Instruction *at = (const Instruction *)PyBytes_AS_STRING(program);
  const Instruction *end = at + PyBytes_GET_SIZE(program) / sizeof(Instruction);
  int64_t registers[input_count + (end - at) + 1], *next = registers + input_count;
  memcpy(registers, inputs, input_count * sizeof(int64_t));
  for (; at < end - emitted; at++) {
    if (at->opcode == CONSTANT) *next++ = at->a;
    else if (at->opcode == REQUIRE ? !registers[at->a]
                                   : !operate(at->opcode, registers[at->a], registers[at->b], registers[at->c], next++))
      return NULL;
  }
  PyObject *numbers = PyTuple_New(emitted);
  for (Py_ssize_t i = 0; numbers && i < emitted; i++) {
    PyTuple_SET_ITEM(numbers, i, PyLong_FromLongLong(registers[at[i].a]));
    if (!PyTuple_GET_ITEM(numbers, i)) Py_CLEAR(numbers);
  }
  return numbers;
}
