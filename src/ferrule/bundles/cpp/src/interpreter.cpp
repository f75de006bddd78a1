// Runs a program that was not compiled as C++: one that a lazy host got from Python, or that Python loaded.
#include <alloca.h>

#include "ferrule/plan.hpp"

namespace ferrule {
namespace {

// native.py writes the code. A block begins with its length in words, and an operand is the number of a register.
enum Opcode {
#define FERRULE_NAME(name, count) do_##name,  // the result, then the operands
  FERRULE_OPERATIONS(FERRULE_NAME)
#undef FERRULE_NAME
  do_require_equal,  // two operands, a value to show, the outcome that passes, the text, whether to show the value
  do_require_less,   // likewise
  do_cases,     // how many, then each one's condition and block
  do_first,     // how many, then the blocks
  do_reserve,   // the end
  do_launch,    // the record, how many words, the grid, the words
};

struct Machine {
  Plan& plan;
  Word* registers;
  const char* const* texts;

  bool refuse(const Word* at) {
    return at[5] ? plan.refuse(texts[at[4]], registers[at[2]]) : plan.refuse(texts[at[4]]);
  }

  bool run(const Word* block) {
    const Word *at = block + 1, *end = at + *block;
    auto operand = [&](int place) { return registers[at[place]]; };
    while (at < end) {
      switch (*at++) {
#define FERRULE_OPERANDS_1 operand(1)
#define FERRULE_OPERANDS_2 operand(1), operand(2)
#define FERRULE_OPERANDS_3 operand(1), operand(2), operand(3)
#define FERRULE_CASE(name, count)                          \
  case do_##name:                                          \
    registers[at[0]] = plan.name(FERRULE_OPERANDS_##count); \
    at += 1 + count;                                       \
    break;
        FERRULE_OPERATIONS(FERRULE_CASE)
        case do_require_equal:
          if ((operand(0) == operand(1)) != at[3]) return refuse(at);
          at += 6;
          break;
        case do_require_less:
          if ((operand(0) < operand(1)) != at[3]) return refuse(at);
          at += 6;
          break;
        case do_cases: {
          const Word* chosen = nullptr;
          for (Word left = *at++; left; left--, at += 2 + at[1])
            if (!chosen && operand(0)) chosen = at + 1;
          if (!chosen || !run(chosen)) return false;
          break;
        }
        case do_first: {
          bool done = false;
          for (Word left = *at++; left; left--, at += 1 + *at) done = done || plan.attempt([&] { return run(at); });
          if (!done) return false;
          break;
        }
        case do_reserve:
          plan.reserve(operand(0));
          at++;
          break;
        case do_launch: {
          const int count = int(at[1]);
          Word* room = plan.launch(at[0], operand(2), operand(3), operand(4), count);
          for (int word = 0; word < count; word++) room[word] = operand(5 + word);
          at += 5 + count;
          break;
        }
        default:
          return plan.refuse("its program is damaged");
      }
    }
    return true;
  }
};

}  // namespace

bool interpret(const Code& code, Plan& plan, const Word* inputs) {
  Word* constants = static_cast<Word*>(alloca(sizeof(Word) * (code.constant_count + code.register_count)));
  Word* registers = std::copy_n(code.constants, code.constant_count, constants);
  std::copy_n(inputs, code.input_count, registers);
  return Machine{plan, registers, code.texts}.run(code.words);
}

}  // namespace ferrule
