// One launch, with the parameter bytes that Triton's launcher would pass.
#pragma once

#include "ferrule/plan.hpp"

namespace ferrule {

// `scratch` has the global and the profile scratch. The context is current.
ferrule_status launch(const ferrule_record& record, void* function, const Plan::Launch& planned, void* stream,
                      void* scratch[2]);

}  // namespace ferrule
