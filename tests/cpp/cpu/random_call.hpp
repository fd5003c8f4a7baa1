#pragma once

#include "call.hpp"

namespace tilewise::cpu_test {

// A small call whose shapes, strides and options all follow from the seed.
Call random_call(DType type, unsigned seed, int extra_kv_heads = 0);

}  // namespace tilewise::cpu_test
