#include "cuda/backend.hpp"
#include "cuda/launch/devices.hpp"
#include "cuda/launch/forward_launch.hpp"
#include "cuda/launch/loaded_kernels.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;

// Where each array of the partial rows starts in the workspace, after the counter.
struct WorkspaceLayout {
  std::size_t own = kCounterBytes;
  std::size_t prefix = own;
  std::size_t outputs = own;
  std::size_t statistics = own;
  std::size_t cut_sequences = own;
  std::size_t end = own;

  WorkspaceLayout() = default;

  WorkspaceLayout(const core::AttentionProblem& problem, const PagedChoice& choice) {
    const kernels::PartialRows& sizes = choice.partials;
    const std::size_t lists = sizes.slots > 0 ? problem.batch.sequences : 0;
    const std::size_t rows = static_cast<std::size_t>(sizes.slots) * problem.heads;
    prefix = own + lists * sizes.row_tiles * sizeof(kernels::PartSlots);
    outputs = prefix + lists * sizeof(kernels::PartSlots);
    statistics = outputs + rows * sizes.width * sizeof(float);
    cut_sequences = statistics + rows * 2 * sizeof(float);
    end = cut_sequences + (choice.joins_by_team ? choice.decode_shares.teams * sizeof(int) : 0);
  }

  [[nodiscard]] kernels::PartialRows within(void* workspace, kernels::PartialRows sizes) const {
    auto* bytes = static_cast<std::byte*>(workspace);
    sizes.own = reinterpret_cast<kernels::PartSlots*>(bytes + own);
    sizes.prefix = reinterpret_cast<kernels::PartSlots*>(bytes + prefix);
    sizes.outputs = reinterpret_cast<float*>(bytes + outputs);
    sizes.statistics = reinterpret_cast<float*>(bytes + statistics);
    sizes.cut_sequences =
        end > cut_sequences ? reinterpret_cast<int*>(bytes + cut_sequences) : nullptr;
    return sizes;
  }
};

}  // namespace

struct PagedPlan::State {
  const Gpu* gpu = nullptr;
  int device = 0;
  PagedChoice choice;
  std::uint64_t addresses = 0;
  WorkspaceLayout workspace;
  ForwardKernels forward;
  const Kernel* decode = nullptr;
  const Kernel* join = nullptr;
};

PagedPlan::PagedPlan(const core::AttentionProblem& problem, int device) {
  auto state = std::make_shared<State>();
  const Gpu& gpu = supported_gpu(device);
  state->gpu = &gpu;
  state->device = device;
  state->choice = choose_paged(problem, hardware_of(gpu), problem::Overrides::from_environment());
  const PagedChoice& choice = state->choice;
  state->addresses = forward_addresses(problem);
  state->workspace = {problem, choice};
  if (choice.forward) {
    state->forward = load_forward(gpu, *choice.forward);
  }
  if (choice.decode) {
    state->decode = &loaded_kernel(gpu, *choice.decode);
  }
  if (choice.partials.slots > 0) {
    state->join = &loaded_kernel(gpu, join_entry(problem));
  }
  state_ = std::move(state);
}

std::size_t PagedPlan::workspace_bytes() const { return state_->workspace.end; }

void PagedPlan::run(core::AttentionProblem problem, const Execution& execution) const {
  const std::shared_ptr<const State> chosen =
      forward_addresses(problem) == state_->addresses
          ? state_
          : within_workspace(PagedPlan(problem, state_->device), execution).state_;
  const State& state = *chosen;
  const PagedChoice& choice = state.choice;
  if (!choice.forward_shares.takes_prefixes) {
    problem.shared_prefixes = {};
  }
  const kernels::PartialRows partials =
      state.workspace.within(execution.workspace, choice.partials);

  kernels::Division division = choice.division;
  if (division.prefixes.teams > 0) {
    division.idle_prefix_teams = static_cast<int*>(execution.workspace) + 1;  // beside the counter
  }

  const ContextScope context(*state.gpu);
  if (choice.decode) {
    const kernels::DecodeParameters parameters = {
        problem,
        choice.routes,
        choice.decode_shares,
        partials,
        problem.group_size(),
        choice.forward ? static_cast<core::u32*>(execution.workspace) : nullptr,
        division};
    state.decode->launch({.blocks = choice.decode_blocks,
                          .threads = static_cast<unsigned>(choice.decode->config.threads()),
                          .stream = execution.stream,
                          .overlaps_previous = true},
                         &parameters);
  }
  if (choice.forward) {
    kernels::ForwardParameters parameters = {};
    parameters.problem = problem;
    parameters.routes = choice.routes;
    parameters.shares = choice.forward_shares;
    parameters.partials = partials;
    parameters.follows_decode = choice.decode.has_value();
    parameters.idle_teams = division.idle_prefix_teams;
    launch_forward(state.forward, *choice.forward, parameters, execution);
  }
  if (state.join != nullptr) {
    const kernels::JoinParameters parameters = {problem, choice.routes, choice.join, partials};
    const i64 warps = i64{choice.join.candidates} * choice.join.warps_per_candidate();
    state.join->launch({.blocks = static_cast<unsigned>(
                            core::ceil_div<i64>(warps, kernels::kRowKernelThreads / 32)),
                        .threads = kernels::kRowKernelThreads,
                        .stream = execution.stream,
                        .overlaps_previous = true},
                       &parameters);
  }
}

}  // namespace tilewise::cuda
