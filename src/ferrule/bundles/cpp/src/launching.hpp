// One launch, with the parameter bytes that Triton's launcher would pass.
#pragma once

#include "driver.hpp"
#include "ferrule/plan.hpp"

namespace ferrule {

// The context must be current. Overwrites the planned words.
ferrule_status launch(const Driver& cuda, const ferrule_record& record, Plan::Launch& planned, void* stream);

}  // namespace ferrule
