// CUDA contexts, and the binaries that a bundle has loaded in each.
#pragma once

#include <atomic>
#include <memory>

#include "driver.hpp"
#include "ferrule/plan.hpp"

namespace ferrule {

// Makes the queue's device current for as long as it lives. A context that the caller made for that device is kept.
class Context {
 public:
  explicit Context(const ferrule_queue& queue) {
    if (!cuda.is_usable || queue.has_device || cuda.cuCtxGetId(nullptr, &id)) enter(queue);
  }
  ~Context() {
    if (switched_) cuda.cuCtxSetCurrent(before_);
  }
  Context(const Context&) = delete;

  const Driver& cuda = driver();
  ferrule_status status = FERRULE_OK;
  unsigned long long id = 0;  // unlike the context's address, never reused

 private:
  void enter(const ferrule_queue& queue);

  void* before_ = nullptr;
  bool switched_ = false;
};

struct Loaded {
  Loaded* next;
  unsigned long long context;
  int target, multiprocessors, shared_limit;
  std::unique_ptr<std::atomic<void*>[]> functions;  // of each record
};

inline Loaded* find_loaded(Bundle& bundle, const Context& context) {
  Loaded* each = __atomic_load_n(&bundle.loaded, __ATOMIC_ACQUIRE);
  while (each && each->context != context.id) each = each->next;
  return each;
}

// These do nothing if another thread has already done the work.
FERRULE_RARE ferrule_status add_loaded(Bundle& bundle, const Context& context, Loaded*& found);
FERRULE_RARE ferrule_status load(const Bundle& bundle, Loaded& loaded, Word record, void*& function);

}  // namespace ferrule
