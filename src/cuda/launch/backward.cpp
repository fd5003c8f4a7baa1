#include <optional>

#include "cuda/backend.hpp"
#include "cuda/launch/devices.hpp"
#include "cuda/launch/key_shares.hpp"
#include "cuda/launch/loaded_kernels.hpp"
#include "cuda/launch/part_gradients.hpp"
#include "cuda/launch/row_map.hpp"
#include "cuda/launch/tile_listing.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::cuda {
namespace {

using kernels::QueryTiles;

// Bulk additions are fastest on whole cache lines, and the caller's workspace need not start on
// one.
constexpr std::size_t kLineBytes = 128;

std::uint64_t addresses_of(const core::BackwardProblem& problem) {
  const core::AttentionProblem& forward = problem.forward;
  return address_signature(
      {&forward.q, &forward.k, &forward.v, &forward.out, &forward.state, &problem.d_out,
       &problem.dq, &problem.dk, &problem.dv, &problem.d_features.of<core::Bias>()},
      forward.features);
}

void encode_maps(const kernels::BackwardShape& config, kernels::BackwardParameters& into) {
  const core::AttentionProblem& problem = into.problem.forward;
  const auto encode = [&](kernels::TensorMap& map, kernels::TensorMap& value_map, bool of_keys,
                          int tile_rows) {
    encode_tensor_map(&map,
                      describe_rows(of_keys ? problem.k : problem.q, problem.head_dim, tile_rows));
    encode_tensor_map(&value_map, describe_rows(of_keys ? problem.v : into.problem.d_out,
                                                problem.value_dim, tile_rows));
  };
  encode(into.row_map, into.row_value_map, config.key_major, tile::kWarpgroupRows);
  encode(into.column_map, into.column_value_map, !config.key_major, config.tile_columns);
}

void encode_result_maps(const kernels::sm90::BackwardConfig& config,
                        kernels::BackwardParameters& into) {
  const core::BackwardProblem& problem = into.problem;
  const int head_dim = problem.forward.head_dim;
  if (config.finishes_dq()) {
    encode_tensor_map(&into.dq_map, describe_rows(problem.dq, head_dim, tile::kWarpRows));
  }
  if (!config.stores_rows_with_tma()) {
    return;
  }
  const int rows = config.stages_rows() ? tile::kWarpgroupRows : tile::kWarpRows;
  if (config.writes_rows) {
    encode_tensor_map(&into.row_gradient_map,
                      describe_rows(config.key_major ? problem.dk : problem.dq, head_dim, rows));
  }
  if (config.writes_dv) {
    encode_tensor_map(&into.dv_map, describe_rows(problem.dv, problem.forward.value_dim, rows));
  }
}

}  // namespace

// The workspace holds the passes' counters, a relay's flags, dQ's sums, the queries' arrays, the
// shares of dK and dV, those of the parts, and then the lists of tiles.
struct BackwardPlan::State {
  const Gpu* gpu = nullptr;
  int device = 0;
  std::uint64_t addresses = 0;
  BackwardChoice choice;
  std::optional<PartGradients> parts;  // empty when there are no queries
  const Kernel* prepare = nullptr;
  unsigned prepare_threads = 0;
  std::vector<const Kernel*> passes;
  const Kernel* finish = nullptr;
  std::size_t sums_offset = 0;
  std::size_t arrays_offset = 0;
  std::optional<KeyShares> shares;
  std::size_t shares_offset = 0;
  std::size_t parts_offset = 0;
  std::optional<TileListing> listing;
  std::size_t lists_offset = 0;
  std::size_t workspace_bytes = 0;

  void launch_finish(const kernels::QueryTileParameters& queries, std::byte* workspace,
                     void* stream) const {
    const int threads =
        choice.is_relayed() ? kernels::Relay::kFinishingThreads : kernels::kQueryTileThreads;
    const kernels::FinishParameters parameters = {
        queries, choice.leaves_sums() ? choice.query_tiles.items() : 0,
        shares ? shares->sums(queries.problem, workspace + shares_offset, threads)
               : kernels::ShareSums{}};
    const auto& [dk, dv] = parameters.shares.gradients;
    finish->launch({.blocks = parameters.dq_blocks + dk.blocks + dv.blocks,
                    .threads = static_cast<unsigned>(threads),
                    .stream = stream,
                    .overlaps_previous = true},
                   &parameters);
  }
};

BackwardPlan::BackwardPlan(const core::BackwardProblem& problem, int device) {
  const Gpu& gpu = supported_gpu(device);
  auto state = std::make_shared<State>();
  state_ = state;
  state->gpu = &gpu;
  state->device = device;
  state->addresses = addresses_of(problem);
  if (problem.forward.has_no_rows()) {
    loaded_kernel(gpu, round_values_entry());  // now, so that `run` need not compile it
    return;
  }
  state->choice =
      choose_backward(problem, hardware_of(gpu), problem::Overrides::from_environment());
  const BackwardChoice& choice = state->choice;
  const Entry prepare = prepare_queries_entry(problem.forward, choice);
  state->prepare = &loaded_kernel(gpu, prepare);
  state->prepare_threads = prepare.threads;
  for (const BackwardPass& pass : choice.passes) {
    state->passes.push_back(&loaded_kernel(gpu, pass.kernel));
  }
  if (choice.needs_finishing()) {
    state->finish =
        &loaded_kernel(gpu, finish_entry(problem.forward.q.type, choice.stores_vectors));
  }
  const PartGradients& parts = state->parts.emplace(problem, choice.part_gradients, gpu);

  const std::size_t tile_floats = choice.query_tiles.items() * sizeof(float);
  const std::size_t flags =
      !choice.is_relayed() && !choice.adds_in_order()
          ? 0
          : std::size_t{choice.query_tiles.items()} + choice.passes.front().grid.schedule.items();
  state->sums_offset = core::round_up(kLineBytes + flags * sizeof(core::u32), kLineBytes);
  state->arrays_offset =
      state->sums_offset + tile_floats * choice.dq_slices * QueryTiles::kSliceFloats;
  state->shares_offset = state->parts_offset =
      state->arrays_offset + tile_floats * kernels::kQueryArrays * choice.query_tile_rows;
  if (choice.cuts.shares() > 1) {
    state->parts_offset += state->shares.emplace(problem, choice.cuts.shares()).workspace_bytes();
  }
  state->parts_offset = core::round_up(state->parts_offset, kLineBytes);
  state->lists_offset = state->parts_offset + parts.workspace_bytes();
  state->workspace_bytes = state->lists_offset + kLineBytes;
  if (is_listed(problem.forward)) {
    TileListing& listing = state->listing.emplace(problem.forward, gpu);
    for (const auto& [kernel, grid] : choice.passes) {
      listing.add_pass(problem.forward, kernel.shape().side(), grid.schedule, kernel.tile_rows(),
                       kernel.shape().tile_columns);
    }
    state->workspace_bytes += listing.workspace_bytes();
  }
}

std::size_t BackwardPlan::workspace_bytes() const { return state_->workspace_bytes; }

void BackwardPlan::run(const core::BackwardProblem& problem, const Execution& execution) const {
  const std::shared_ptr<const State> chosen =
      addresses_of(problem) == state_->addresses
          ? state_
          : within_workspace(BackwardPlan(problem, state_->device), execution).state_;
  const State& state = *chosen;
  const ContextScope context(*state.gpu);
  problem::for_each_gradient(
      problem.forward.features.get<core::UserVariant>(),
      [&](void* data, std::size_t bytes) { fill_words(data, 0, bytes / 4, execution.stream); });
  if (!state.parts) {
    clear_gradients(problem, *state.gpu, execution.stream);
    return;
  }

  const BackwardChoice& choice = state.choice;
  auto* workspace = static_cast<std::byte*>(execution.workspace);
  workspace += -reinterpret_cast<std::uintptr_t>(workspace) % kLineBytes;
  const PartGradients::Targets targets =
      state.parts->begin(problem, workspace + state.parts_offset, execution.stream);
  // Before a kernel that waits for them, so that the passes may take the lists as constant.
  if (state.listing) {
    state.listing->launch(problem.forward, workspace + state.lists_offset, execution.stream);
  }
  kernels::Relay relay = choice.relay;
  auto* flags = reinterpret_cast<core::u32*>(workspace + kLineBytes);
  relay.added = flags + choice.query_tiles.items();
  if (choice.is_relayed()) {
    fill_words(workspace, 0, state.sums_offset / sizeof(core::u32), execution.stream);
    relay.prepared = flags;
  }
  const kernels::QueryTileParameters queries = {
      .problem = problem,
      .schedule = choice.query_tiles,
      .tiles = {.arrays = reinterpret_cast<float*>(workspace + state.arrays_offset),
                .dq_sums = reinterpret_cast<float*>(workspace + state.sums_offset),
                .rows = choice.query_tile_rows,
                .slices = choice.dq_slices,
                .per_strip = static_cast<core::u32>(choice.query_tiles.tiles_per_strip)},
      .counters = reinterpret_cast<core::u32*>(workspace),
      .relay = relay,
      .ordered_items = choice.adds_in_order() ? choice.passes.front().grid.schedule.items() : 0,
      .sink_shares = targets.of_extra_logit};
  state.prepare->launch(
      {.blocks = choice.is_relayed() ? state.gpu->multiprocessors() : choice.query_tiles.items(),
       .threads = state.prepare_threads,
       .stream = execution.stream,
       .overlaps_previous = true},
      &queries);

  for (std::size_t index = 0; index < choice.passes.size(); ++index) {
    const auto& [kernel, grid] = choice.passes[index];
    kernels::BackwardParameters parameters = {};
    parameters.problem = state.shares
                             ? state.shares->with_shares(problem, workspace + state.shares_offset)
                             : problem;
    parameters.schedule = grid.schedule;
    parameters.claimed_items = grid.claims_work ? queries.counters + index : nullptr;
    parameters.tiles = queries.tiles;
    parameters.problem.d_features = targets.of_passes;
    parameters.relay = index == 0 ? relay : kernels::Relay{};
    parameters.follows_pass = index > 0;
    if (state.listing) {
      parameters.lists = state.listing->lists(index, workspace + state.lists_offset);
    }
    if (kernel.shape().granule == tile::kByTma) {
      encode_maps(kernel.shape(), parameters);
    }
    if (const auto* config = kernel.on_hopper()) {
      encode_result_maps(*config, parameters);
    }
    state.passes[index]->launch({.blocks = grid.blocks,
                                 .threads = kernel.threads(),
                                 .stream = execution.stream,
                                 .overlaps_previous = true},
                                &parameters);
  }
  if (state.finish != nullptr) {
    state.launch_finish(queries, workspace, execution.stream);
  }
  state.parts->finish(problem, workspace + state.parts_offset, execution.stream);
}

}  // namespace tilewise::cuda
