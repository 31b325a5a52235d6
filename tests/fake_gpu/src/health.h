// What the driver's other files need of the GPU's health.
#pragma once

#include <cstdint>

namespace health {

void compute_known_answer(uint32_t* answers, unsigned blocks);
// The error with which a module fails to load, or 0.
int loading_error();

}  // namespace health
