#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/kernels/parameters.hpp"
#include "cuda/launch/devices.hpp"
#include "cuda/launch/loaded_kernels.hpp"
#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;

constexpr std::size_t kCounterBytes = 16;

// Equal for problems whose tensors are all equally aligned.
std::uint64_t address_signature(const core::AttentionProblem& problem) {
  std::uint64_t signature = 0;
  const auto add = [&](const core::Strided& tensor) {
    signature = signature * 16 + reinterpret_cast<std::uintptr_t>(tensor.data) % 16;
  };
  for (const core::Strided* tensor : {&problem.q, &problem.k, &problem.v, &problem.out}) {
    add(*tensor);
  }
  problem.features.for_each_enabled([&]<class Part>(const Part& part) {
    if constexpr (core::HasOperand<Part>) {
      add(part.operand);
    }
  });
  return signature;
}

void encode_maps(const kernels::sm90::ForwardConfig& config, kernels::ForwardParameters& into) {
  const core::AttentionProblem& problem = into.problem;
  const core::Batch& batch = problem.batch;
  if (config.q_granule == kernels::sm90::kByTma) {
    const RowCounts counts = {batch.sequences, problem.heads, batch.q_rows, problem.head_dim};
    encode_tensor_map(&into.q_map, describe_rows(problem.q, counts, tile::kWarpgroupRows));
  }
  if (config.kv_granule == kernels::sm90::kByTma) {
    RowCounts counts = {batch.sequences, problem.kv_heads, batch.k_rows, problem.head_dim};
    encode_tensor_map(&into.k_map, describe_rows(problem.k, counts, config.tile_keys));
    counts.columns = problem.value_dim;
    encode_tensor_map(&into.v_map, describe_rows(problem.v, counts, config.tile_keys));
  }
}

}  // namespace

// The workspace holds the counter of claimed work, then the splits' statistics and outputs.
struct ForwardPlan::State {
  const Gpu* gpu = nullptr;
  ForwardChoice choice;
  std::uint64_t addresses = 0;
  const Kernel* forward = nullptr;
  const Kernel* combine = nullptr;  // null without splits
  i64 rows = 0;
  std::size_t workspace_bytes = 0;
};

ForwardPlan::ForwardPlan(const core::AttentionProblem& problem, int device) {
  auto state = std::make_shared<State>();
  const Gpu& gpu = supported_gpu(device);
  state->gpu = &gpu;
  state->choice = choose_forward(problem, {gpu.multiprocessors(), gpu.l2_bytes()},
                                 problem::Overrides::from_environment());
  state->addresses = address_signature(problem);
  const ForwardKernel& kernel = state->choice.kernel;
  state->forward = &loaded_kernel(gpu, kernel, kernel.shared_bytes());

  const int batches = problem.batch.packed() ? 1 : problem.batch.sequences;
  state->rows = i64{batches} * problem.heads * problem.batch.q_rows;
  state->workspace_bytes = state->choice.claims_work ? kCounterBytes : 0;
  if (const int splits = state->choice.schedule.splits; splits > 1) {
    state->combine = &loaded_kernel(gpu, CombineKernel{kernel});
    state->workspace_bytes =
        kCounterBytes + state->rows * splits * (2 + problem.value_dim) * sizeof(float);
  }
  state_ = std::move(state);
}

std::size_t ForwardPlan::workspace_bytes() const { return state_->workspace_bytes; }

void ForwardPlan::run(const core::AttentionProblem& problem, const Execution& execution) const {
  const State& state = *state_;
  const ForwardChoice& choice = state.choice;
  kernels::sm90::ForwardConfig config = choice.kernel.config;
  const Kernel* forward = state.forward;
  if (address_signature(problem) != state.addresses) {
    const ForwardKernel realigned = with_access_paths(choice.kernel, problem, false);
    config = realigned.config;
    forward = &loaded_kernel(*state.gpu, realigned, realigned.shared_bytes());
  }

  const ContextScope context(*state.gpu);
  kernels::ForwardParameters parameters = {};
  parameters.problem = problem;
  parameters.schedule = choice.schedule;
  encode_maps(config, parameters);
  if (choice.claims_work) {
    parameters.claimed_items = static_cast<core::u32*>(execution.workspace);
    fill_words(parameters.claimed_items, 0, 1, execution.stream);
  }
  if (state.combine != nullptr) {
    float* statistics = static_cast<float*>(execution.workspace) + kCounterBytes / sizeof(float);
    parameters.splits = {.outputs = statistics + 2 * state.rows * choice.schedule.splits,
                         .statistics = statistics};
  }
  forward->launch({choice.blocks, static_cast<unsigned>(config.threads()), execution.stream},
                  &parameters);

  if (state.combine != nullptr) {
    const kernels::CombineParameters combine = {problem, parameters.splits, choice.schedule.splits};
    state.combine->launch({.blocks = blocks_for_rows(*state.gpu, state.rows),
                           .threads = kernels::kMergeThreads,
                           .stream = execution.stream,
                           .overlaps_previous = true},
                          &combine);
  }
}

}  // namespace tilewise::cuda
