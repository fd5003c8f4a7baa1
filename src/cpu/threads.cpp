#include "cpu/threads.hpp"

#include <atomic>

// Declared here because clang-tidy cannot read g++'s omp.h.
extern "C" int omp_get_max_threads();
extern "C" int omp_get_thread_num();

namespace tilewise::cpu {
namespace {

// A few microseconds' work, which is what waking a team costs.
constexpr double kLeastSharedWork = 1 << 17;

int thread_count(const Execution& execution) {
  return execution.threads > 0 ? execution.threads : omp_get_max_threads();
}

}  // namespace

int useful_threads(const Execution& execution, double multiply_adds) {
  return multiply_adds < kLeastSharedWork ? 1 : thread_count(execution);
}

void share_items(const Execution& execution, int workers, core::i64 count,
                 const std::function<void(int worker, core::i64 item)>& process) {
  std::atomic<core::i64> next = 0;
  const auto work = [&](int worker) {
    for (core::i64 item = next++; item < count; item = next++) {
      process(worker, item);
    }
  };
  if (execution.parallel_for) {
    execution.parallel_for(workers, work);
  } else if (workers == 1) {
    work(0);
  } else {
    // Always the whole team: OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(thread_count(execution))
    if (omp_get_thread_num() < workers) {
      work(omp_get_thread_num());
    }
  }
}

}  // namespace tilewise::cpu
