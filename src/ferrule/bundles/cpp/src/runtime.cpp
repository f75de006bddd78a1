// A call: plan it, load its binaries, allocate its scratch, and only then launch.
#include <cstdarg>
#include <cstdio>

#include "launching.hpp"
#include "loading.hpp"

namespace ferrule {
namespace {

constexpr Word workspace_alignment = 256;
// Stands for the workspace until its size is known. It is as aligned, and overlaps no real memory.
constexpr Word unplaced = Word(1) << 61;
constexpr ferrule_queue default_queue = {};

thread_local char last_error[2048];
thread_local const ferrule_record* last_record;

class Scratch {
 public:
  Scratch(const ferrule_queue& queue, const char* function) : queue_(queue), function_(function) {}
  ~Scratch() {
    while (queue_.release && count_) queue_.release(queue_.user, taken_[--count_], queue_.stream);
  }

  ferrule_status take(Word bytes, Word alignment, void*& memory) {
    memory = nullptr;
    if (!bytes) return FERRULE_OK;
    if (queue_.allocate && (memory = queue_.allocate(queue_.user, bytes, alignment, queue_.stream))) taken_[count_++] = memory;
    if (memory && reinterpret_cast<uintptr_t>(memory) % std::max<Word>(alignment, 1) == 0) return FERRULE_OK;
    const char* cause = memory ? "its allocator gave a misaligned address" : queue_.allocate ? "its allocator gave none" : "its queue has no allocator";
    return fail(FERRULE_NO_SCRATCH, "%s needs %lld bytes of scratch at a multiple of %lld, but %s.", function_,
                static_cast<long long>(bytes), static_cast<long long>(alignment), cause);
  }

 private:
  const ferrule_queue& queue_;
  const char* function_;
  void* taken_[2 * Plan::most_launches + 1];
  int count_ = 0;
};

ferrule_status make_plan(const char* name, const Program& program, const Word* inputs, Plan& plan) {
  plan.used = {};
  if (plan.attempt([&] { return program.compiled ? program.compiled(plan, inputs) : interpret(program, plan, inputs); }))
    return FERRULE_OK;
  const char* why = *plan.why ? plan.why : "no variant was exported for such arguments";
  if (!plan.is_shown) return fail(FERRULE_BAD_ARGUMENTS, "%s cannot run this call: %s.", name, why);
  return fail(FERRULE_BAD_ARGUMENTS, "%s cannot run this call: %s (it is %lld).", name, why, static_cast<long long>(plan.shown));
}

// As in Triton, a grid with no programs launches nothing.
bool is_empty(const Word grid[3]) { return grid[0] <= 0 || grid[1] <= 0 || grid[2] <= 0; }

ferrule_status check_grid(const ferrule_record& record, const Word grid[3]) {
  const Word limits[3] = {record.cluster > 1 ? INT32_MAX / record.cluster : INT32_MAX, 65535, 65535};
  for (int axis = 0; axis < 3; axis++)
    if (grid[axis] > limits[axis])
      return fail(FERRULE_BAD_ARGUMENTS, "%s: grid[%d] is %lld, past the device's limit of %lld.", record.symbol, axis,
                  static_cast<long long>(grid[axis]), static_cast<long long>(limits[axis]));
  return FERRULE_OK;
}

Word scratch_bytes(const ferrule_record& record, const Word grid[3], Word each) {
  Word bytes;
  return !__builtin_mul_overflow(grid[0] * record.cluster * grid[1] * grid[2], each, &bytes) ? bytes : INT64_MAX;
}

}  // namespace

ferrule_status fail(ferrule_status status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  last_record = nullptr;
  return status;
}

ferrule_status wrong_rank(const char* function, const char* parameter, int wanted, int given) {
  return fail(FERRULE_BAD_ARGUMENTS, "%s: %s must have %d dimension(s), not %d.", function, parameter, wanted, given);
}

ferrule_status locate(const ferrule_queue* given, int& device, bool* capturing) {
  const ferrule_queue& queue = given ? *given : default_queue;
  const Context context(queue);
  if (context.status) return context.status;
  int state = 0, code = driver().cuCtxGetDevice(&device);
  if (!code && capturing) code = driver().cuStreamIsCapturing(queue.stream, &state), *capturing = state;
  return code ? fail(FERRULE_DRIVER_ERROR, "Cannot use the stream: %s.", driver().message(code)) : FERRULE_OK;
}

}  // namespace ferrule

using namespace ferrule;

#define TRY(step) \
  if (ferrule_status status = (step)) return status

const char* ferrule_last_error(void) { return last_error; }
const ferrule_record* ferrule_last_record(void) { return last_record; }

ferrule_status ferrule_run(Bundle* bundle, int index, const ferrule_queue* given, int64_t* inputs, bool dry) {
  const ferrule_queue& queue = given ? *given : default_queue;
  const Context context(queue);
  Loaded* loaded;
  TRY(find_loaded(*bundle, context, loaded));
  const Function& function = bundle->functions[index];
  const Program& program = function.programs[loaded->target];

  Plan plan;
  Scratch scratch(queue, function.name);
  inputs[0] = unplaced;
  inputs[1] = loaded->multiprocessors;
  TRY(make_plan(function.name, program, inputs, plan));
  if (plan.used.workspace && !dry) {
    void* workspace;
    TRY(scratch.take(plan.used.workspace, workspace_alignment, workspace));
    inputs[0] = reinterpret_cast<Word>(workspace);
    TRY(make_plan(function.name, program, inputs, plan));
  }

  struct { void *function, *scratch[2]; } ready[Plan::most_launches];
  const ferrule_record* last = nullptr;
  for (int at = 0; at < plan.used.launches; at++) {
    const Plan::Launch& each = plan.launches[at];
    if (is_empty(each.grid)) continue;
    const ferrule_record& record = *(last = &bundle->records[each.record]);
    TRY(check_grid(record, each.grid));
    TRY(load(*bundle, *loaded, each.record, ready[at].function));
    if (dry) continue;
    TRY(scratch.take(scratch_bytes(record, each.grid, record.global_scratch_size), record.global_scratch_align, ready[at].scratch[0]));
    TRY(scratch.take(scratch_bytes(record, each.grid, record.profile_scratch_size), record.profile_scratch_align, ready[at].scratch[1]));
  }
  for (int at = 0; at < plan.used.launches && !dry; at++) {
    const Plan::Launch& each = plan.launches[at];
    if (is_empty(each.grid)) continue;
    TRY(launch(bundle->records[each.record], ready[at].function, each, queue.stream, ready[at].scratch));
  }
  last_record = last;
  return FERRULE_OK;
}

ferrule_status ferrule_preload(Bundle* bundle, const ferrule_queue* queue) {
  const Context context(queue ? *queue : default_queue);
  Loaded* loaded;
  TRY(find_loaded(*bundle, context, loaded));
  for (Word record = 0; record < bundle->record_count; record++) {
    void* function;
    if (bundle->records[record].capability != bundle->targets[loaded->target].capability) continue;
    TRY(load(*bundle, *loaded, record, function));
  }
  last_record = nullptr;
  return FERRULE_OK;
}
