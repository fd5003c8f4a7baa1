#pragma once

#include <functional>

#include <tilewise/execution.hpp>

#include "core/base.hpp"

namespace tilewise::cpu {

// How many threads are worth waking for about that many multiply-adds.
int useful_threads(const Execution& execution, double multiply_adds);

// Hands out the items [0, count) in order, each to whichever of the workers is free.
void share_items(const Execution& execution, int workers, core::i64 count,
                 const std::function<void(int worker, core::i64 item)>& process);

}  // namespace tilewise::cpu
