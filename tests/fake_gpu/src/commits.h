// The count of device memory.
#pragma once

#include <cstddef>

namespace commits {

// Gives a CUDA result.
int charge(size_t size);
void refund(size_t size);

}  // namespace commits
