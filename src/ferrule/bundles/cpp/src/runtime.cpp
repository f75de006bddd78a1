// A call: plan it, load its binaries, allocate its scratch, and only then launch.
#include <alloca.h>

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
  Scratch(const ferrule_queue& queue, const char* function, void** room)
      : queue_(queue), function_(function), taken_(room) {}
  ~Scratch() {
    while (queue_.release && count_) queue_.release(queue_.user, taken_[--count_], queue_.stream);
  }

  __attribute__((noinline)) ferrule_status take(Word bytes, Word alignment, void*& memory) {
    memory = nullptr;
    if (!bytes) return FERRULE_OK;
    if (queue_.allocate && (memory = queue_.allocate(queue_.user, bytes, alignment, queue_.stream)))
      taken_[count_++] = memory;
    if (memory && reinterpret_cast<uintptr_t>(memory) % std::max<Word>(alignment, 1) == 0) return FERRULE_OK;
    const char* cause = memory            ? "its allocator gave a misaligned address"
                        : queue_.allocate ? "its allocator gave none"
                                          : "its queue has no allocator";
    return fail(FERRULE_NO_SCRATCH, "%s needs %lld bytes of scratch at a multiple of %lld, but %s.", function_,
                static_cast<long long>(bytes), static_cast<long long>(alignment), cause);
  }

 private:
  const ferrule_queue& queue_;
  const char* function_;
  void** taken_;
  int count_ = 0;
};

FERRULE_RARE ferrule_status refusal(const char* name, const Plan& plan) {
  const char* why = *plan.why ? plan.why : "no variant was exported for such arguments";
  if (!plan.is_shown) return fail(FERRULE_BAD_ARGUMENTS, "%s cannot run this call: %s.", name, why);
  const long long shown = plan.shown;
  return fail(FERRULE_BAD_ARGUMENTS, "%s cannot run this call: %s (it is %lld).", name, why, shown);
}

FERRULE_INLINE ferrule_status make_plan(const char* name, const Program& program, const Word* inputs, Plan& plan) {
  plan.used = {};
  auto run = [&] { return program.compiled ? program.compiled(plan, inputs) : interpret(*program.code, plan, inputs); };
  return plan.attempt(run) ? FERRULE_OK : refusal(name, plan);
}

// As in Triton, a grid with no programs launches nothing.
bool is_empty(const Word grid[3]) { return grid[0] <= 0 || grid[1] <= 0 || grid[2] <= 0; }

bool fits(const ferrule_record& record, const Word grid[3]) {
  return grid[0] <= INT32_MAX && grid[0] * record.cluster <= INT32_MAX && (grid[1] | grid[2]) <= 65535;
}

FERRULE_RARE ferrule_status too_large(const ferrule_record& record, const Word grid[3]) {
  const int axis = grid[1] > 65535 ? 1 : grid[2] > 65535 ? 2 : 0;
  const long long size = grid[axis], limit = axis ? 65535 : INT32_MAX / record.cluster;
  return fail(FERRULE_BAD_ARGUMENTS, "%s: grid[%d] is %lld, past the device's limit of %lld.", record.symbol, axis,
              size, limit);
}

ferrule_status take_scratch(Scratch& scratch, const ferrule_record& record, Plan::Launch& planned) {
  const Word sizes[] = {record.global_scratch_size, record.profile_scratch_size};
  const Word alignments[] = {record.global_scratch_align, record.profile_scratch_align};
  const Word blocks = planned.grid[0] * record.cluster * planned.grid[1] * planned.grid[2];
  for (int use = 0; use < 2; use++) {
    Word bytes;
    if (__builtin_mul_overflow(blocks, sizes[use], &bytes)) bytes = INT64_MAX;
    if (ferrule_status status = scratch.take(bytes, alignments[use], planned.scratch[use])) return status;
  }
  return FERRULE_OK;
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

#define TRY(step)                                      \
  do {                                                 \
    if (ferrule_status status = (step)) return status; \
  } while (false)

const char* ferrule_last_error(void) { return last_error; }
const ferrule_record* ferrule_last_record(void) { return last_record; }

ferrule_status ferrule_run(Bundle* bundle, int index, const ferrule_queue* given, int64_t* inputs, Mode mode) {
  const ferrule_queue& queue = given ? *given : default_queue;
  const Context context(queue);
  TRY(context.status);
  Loaded* loaded = find_loaded(*bundle, context);
  if (!loaded) TRY(mode == Mode::where_it_has_run ? FERRULE_NO_TARGET : add_loaded(*bundle, context, loaded));
  const Function& function = bundle->functions[index];
  const Program& program = function.programs[loaded->target];
  const bool is_real = mode != Mode::rehearse;

  const size_t room =
      (sizeof(Plan::Launch) + 2 * sizeof(void*)) * program.most_launches + sizeof(Word) * (program.most_words + 1);
  Plan::Launch* const launches = static_cast<Plan::Launch*>(alloca(room));
  Word* const words = reinterpret_cast<Word*>(launches + program.most_launches);
  void** const taken = reinterpret_cast<void**>(words + program.most_words);
  Plan plan(launches, words);
  Scratch scratch(queue, function.name, taken);
  inputs[0] = unplaced;
  inputs[1] = loaded->multiprocessors;
  TRY(make_plan(function.name, program, inputs, plan));
  if (plan.used.workspace && is_real) {
    void* workspace;
    TRY(scratch.take(plan.used.workspace, workspace_alignment, workspace));
    inputs[0] = reinterpret_cast<Word>(workspace);
    TRY(make_plan(function.name, program, inputs, plan));
  }

  Plan::Launch* const end = launches + plan.used.launches;
  const ferrule_record* last = nullptr;
  for (Plan::Launch* each = launches; each < end; each++) {
    if (is_empty(each->grid)) continue;
    const ferrule_record& record = *(last = &bundle->records[each->record]);
    if (!fits(record, each->grid)) return too_large(record, each->grid);
    each->function = loaded->functions[each->record].load(std::memory_order_acquire);
    if (!each->function) TRY(load(*bundle, *loaded, each->record, each->function));
    if ((record.global_scratch_size | record.profile_scratch_size) && is_real)
      TRY(take_scratch(scratch, record, *each));
  }
  for (Plan::Launch* each = launches; each < end && is_real; each++)
    if (each->function) TRY(launch(context.cuda, bundle->records[each->record], *each, queue.stream));
  last_record = last;
  return FERRULE_OK;
}

ferrule_status ferrule_preload(Bundle* bundle, const ferrule_queue* queue) {
  const Context context(queue ? *queue : default_queue);
  Loaded* loaded;
  TRY(context.status);
  TRY(add_loaded(*bundle, context, loaded));
  for (Word record = 0; record < bundle->record_count; record++) {
    void* function;
    if (bundle->records[record].capability != bundle->targets[loaded->target].capability) continue;
    TRY(load(*bundle, *loaded, record, function));
  }
  last_record = nullptr;
  return FERRULE_OK;
}
