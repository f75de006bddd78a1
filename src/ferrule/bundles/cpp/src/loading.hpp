// Contexts, and what a bundle has loaded in each.
#pragma once

#include <atomic>
#include <memory>

#include "driver.hpp"
#include "ferrule/plan.hpp"

namespace ferrule {

// Makes the queue's device current for as long as it lives. A context that the caller made for that device is kept.
class Context {
 public:
  explicit Context(const ferrule_queue& queue);
  ~Context() {
    if (switched_) driver().cuCtxSetCurrent(before_);
  }
  Context(const Context&) = delete;

  ferrule_status status = FERRULE_OK;
  unsigned long long id = 0;  // unlike its address, never used again

 private:
  void* before_ = nullptr;
  bool switched_ = false;
};

struct Loaded {
  Loaded* next;
  unsigned long long context;
  int target, multiprocessors, shared_limit;
  std::unique_ptr<std::atomic<void*>[]> functions;  // of each record
};

ferrule_status find_loaded(Bundle& bundle, const Context& context, Loaded*& found);
ferrule_status load(const Bundle& bundle, Loaded& loaded, Word record, void*& function);

}  // namespace ferrule
