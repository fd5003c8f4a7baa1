#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/aligned_buffer.hpp"
#include "cpu/backend.hpp"
#include "cpu/backward_schedule.hpp"
#include "cpu/instruction_set.hpp"
#include "cpu/part_gradient.hpp"
#include "cpu/prepared_problem.hpp"
#include "cpu/threads.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::cpu {
namespace {

using core::i64;

double most_multiply_adds(const core::AttentionProblem& problem) {
  const core::Batch& batch = problem.batch;
  return (batch.packed() ? 1.0 : batch.sequences) * batch.q_rows * problem.heads * batch.k_rows *
         (3 * problem.head_dim + 2 * problem.value_dim);
}

// Memory is allocated before tasks start, as they must not throw.
class ChainRunner {
 public:
  ChainRunner(const BackwardCall& call, const BackwardKernels& kernels, const Execution& execution,
              int threads)
      : call_(call),
        kernels_(kernels),
        execution_(execution),
        threads_(threads),
        scratch_bytes_(kernels.scratch_bytes(call)) {}

  void run_whole(std::span<const Chain> chains) const {
    std::size_t sums_bytes = 0;
    for (const Chain& chain : chains) {
      sums_bytes = std::max(sums_bytes, sums_bytes_of(chain, 1));
    }
    const int workers = workers_for(std::ssize(chains));
    const AlignedBuffer memory((scratch_bytes_ + sums_bytes) * workers);
    share_items(execution_, workers, std::ssize(chains), [&](int worker, i64 item) {
      std::byte* scratch = memory.data() + (scratch_bytes_ + sums_bytes) * worker;
      for (i64 link = 0; link < chains[item].size(); ++link) {
        HeadTask task = chains[item].task(link);
        task.sums = scratch + scratch_bytes_;
        kernels_.differentiate(call_, task, scratch);
      }
    });
  }

  void run_in_waves(std::span<const Chain> chains, int shares) const {
    const i64 items = std::ssize(chains) * shares;
    const int workers = workers_for(items);
    std::vector<std::size_t> sums_starts{scratch_bytes_ * workers};
    for (const Chain& chain : chains) {
      sums_starts.push_back(sums_starts.back() + sums_bytes_of(chain, shares));
    }
    const AlignedBuffer memory(sums_starts.back());
    for (i64 step = 0; step < chains.front().size() * shares; ++step) {
      share_items(execution_, workers, items, [&](int worker, i64 item) {
        HeadTask task = chains[item / shares].task(step / shares);
        task.shares = shares;
        task.share = static_cast<int>(item % shares);
        task.wave = static_cast<int>(step % shares);
        task.sums = memory.data() + sums_starts[item / shares];
        kernels_.differentiate(call_, task, memory.data() + scratch_bytes_ * worker);
      });
    }
  }

 private:
  [[nodiscard]] int workers_for(i64 items) const {
    return static_cast<int>(std::min<i64>(items, threads_));
  }

  [[nodiscard]] std::size_t sums_bytes_of(const Chain& chain, int shares) const {
    std::size_t most = 0;
    for (int index = chain.sequences.begin; index < chain.sequences.end; ++index) {
      const core::Sequence sequence = call_.problem.forward.batch.sequence(index);
      most = std::max(most, kernels_.sums_bytes(call_, sequence, shares));
    }
    return most;
  }

  const BackwardCall& call_;
  const BackwardKernels& kernels_;
  const Execution& execution_;
  int threads_;
  std::size_t scratch_bytes_;
};

void differentiate(core::BackwardProblem problem, const Execution& execution) {
  const PreparedProblem prepared(problem.forward, execution);
  const core::AttentionProblem& forward = problem.forward = prepared.get();
  const Kernels& kernels = select_kernels(forward.out.type);
  BackwardCall call = tiled_call(problem, kernels.panel_rows);

  std::vector<PartGradient> part_gradients;
  forward.features.for_each_enabled([&]<class Part>(const Part& /*part*/) {
    if (const core::Strided& wanted = problem.d_features.of<Part>(); wanted.data != nullptr) {
      call.part_sums.of<Part>() = part_gradients.emplace_back(forward, wanted).sums();
    }
  });

  // A user's hooks add to their gradients in whatever order the threads come.
  const bool is_serial =
      problem.deterministic && forward.features.get<core::UserVariant>().adds_gradients;
  const int threads = is_serial ? 1 : useful_threads(execution, most_multiply_adds(forward));
  const BackwardSchedule schedule(call, kernels.panel_rows, threads);
  const ChainRunner runner(call, *kernels.backward, execution, threads);
  if (!schedule.shared().empty()) {
    runner.run_in_waves(schedule.shared(), schedule.shares());
  }
  if (!schedule.whole().empty()) {
    runner.run_whole(schedule.whole());
  }
  for (const PartGradient& gradient : part_gradients) {
    gradient.write(*kernels.backward, execution);
  }
}

// A sink's gradient is made of the output and the row's sum alone, and their FP32 rounding errors
// can exceed twice standard attention's. So both are computed again, in FP64.
void differentiate_sinks_widely(core::BackwardProblem problem, const Execution& execution) {
  core::AttentionProblem& forward = problem.forward;
  const i64 row_stride = forward.value_dim + 2;
  const i64 head_stride = row_stride * forward.batch.q_rows;
  std::vector<double> rows(head_stride * forward.heads * forward.batch.slabs());
  const i64 batch_stride = forward.batch.packed() ? 0 : head_stride * forward.heads;
  forward.state = {rows.data(), batch_stride, head_stride, row_stride, 1, core::Element::Float64};
  forward.out = forward.state;
  forward.out.data = rows.data() + 2;
  forward.lse = {};
  cpu::forward(forward, execution);

  const core::Strided d_sinks = problem.d_features.of<core::Sinks>();
  problem.dq = problem.dk = problem.dv = {};
  problem.d_features = {};
  forward.features.get<core::UserVariant>().adds_gradients = false;
  problem.d_features.of<core::Sinks>() = d_sinks;
  differentiate(problem, execution);
}

}  // namespace

void backward(const core::BackwardProblem& problem, const Execution& execution) {
  problem::for_each_gradient(problem.forward.features.get<core::UserVariant>(),
                             [](void* data, std::size_t bytes) { std::memset(data, 0, bytes); });
  core::BackwardProblem rest = problem;
  core::Strided& d_sinks = rest.d_features.of<core::Sinks>();
  if (d_sinks.data != nullptr && problem.forward.q.type == core::Element::Float32 &&
      !problem.forward.has_no_rows()) {
    differentiate_sinks_widely(problem, execution);
    d_sinks = {};
  }
  differentiate(rest, execution);
}

}  // namespace tilewise::cpu
