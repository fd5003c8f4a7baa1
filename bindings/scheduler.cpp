#include "serving/scheduler.hpp"

#include <vector>

#include <nanobind/stl/vector.h>

#include "api/cache_internals.hpp"
#include "module.hpp"

namespace tilewise::bindings {
namespace {

namespace nb = nanobind;
using serving::Scheduler;

void construct(Scheduler* place, const PagedKVCache& cache, int step_tokens, int running_jobs) {
  new (place) Scheduler(CacheInternals::ledger(cache), {step_tokens, running_jobs});
}

nb::tuple plan(Scheduler& scheduler) {
  const serving::Batch batch = scheduler.plan();
  std::vector<std::uint64_t> sequences;
  std::vector<std::vector<Token>> chunks;
  for (const NewTokens& chunk : batch.chunks) {
    sequences.push_back(static_cast<std::uint64_t>(chunk.sequence));
    chunks.emplace_back(chunk.tokens.begin(), chunk.tokens.end());
  }
  return nb::make_tuple(sequences, chunks, batch.ready, batch.ready_rows);
}

// In the order of the engine's Statistics.
nb::tuple counts(const Scheduler& scheduler) {
  const auto [running, waiting, reused, preemptions, pages, shared, contiguous] =
      scheduler.counts();
  return nb::make_tuple(running, waiting, reused, preemptions, pages, shared, contiguous);
}

}  // namespace

void bind_scheduler(nb::module_& module) {
  nb::class_<Scheduler>(module, "Scheduler")
      .def("__init__", construct, nb::keep_alive<1, 2>())
      .def_prop_ro("max_length", &Scheduler::max_length)
      .def("submit", &Scheduler::submit)
      .def("extend", &Scheduler::extend)
      .def("remove", &Scheduler::remove)
      .def("plan", plan)
      .def("complete", &Scheduler::complete)
      .def("counts", counts);
}

}  // namespace tilewise::bindings
