// The kernel after the backward passes. It rounds dQ's sums, and adds up the shares of dK and dV.
#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/ptx/flags.cuh"
#include "cuda/tile/slices.cuh"
#include "cuda/tile/store.cuh"

namespace tilewise::kernels {

// For a whole block, in a relay.
TILEWISE_INLINE void wait_for_sums(const QueryTileParameters& parameters, const Work& work,
                                   core::i64 tile) {
  const core::AttentionProblem& problem = parameters.problem.forward;
  const Relay& relay = parameters.relay;
  const core::Range keys = parameters.key_tiles_of(work);
  if (threadIdx.x < ptx::kWarpThreads) {
    ptx::wait_for_flags(relay.added + relay.first_added(problem, work) + keys.begin, keys.size(),
                        relay.splits * Relay::kRaised);
    // There may be no such items, or only ones with empty lists, which finish without waiting.
    ptx::wait_for_flags(relay.prepared + tile, 1, Relay::kRaised);
    ptx::acquire_flags();
  }
  __syncthreads();
}

// Scales and rounds the sums that the key-major pass left.
template <core::Element kType, bool kVectors>
TILEWISE_INLINE void finish_dq(const QueryTileParameters& parameters) {
  __shared__ __align__(128) core::u8 scratch[kQueryTileWarps][512];
  const core::AttentionProblem& problem = parameters.problem.forward;
  const core::Strided& dq = parameters.problem.dq;
  const QueryTiles& tiles = parameters.tiles;
  const bool is_relayed = parameters.relay.is_on() && parameters.ordered_items == 0;
  const core::u32 from_end = parameters.schedule.items() - 1 - blockIdx.x;
  const core::u32 item = is_relayed ? blockIdx.x : from_end;
  Work work;
  const bool has_rows = parameters.locate(item, work);
  // What follows in the stream waits only for this kernel, which must therefore outlast the pass.
  if (!is_relayed || from_end == 0) {
    ptx::wait_for_previous_kernel();
  }
  ptx::allow_next_kernel();
  // An ordered pass leaves no sums in the tiles that it skips, whose dQ is already zeroed.
  if (!has_rows || (parameters.ordered_items > 0 && parameters.key_tiles_of(work).size() == 0)) {
    return;
  }
  const core::i64 tile = parameters.schedule.tile_number<Side::Queries>(item);
  if (is_relayed) {
    wait_for_sums(parameters, work, tile);
  }
  const int warp = ptx::warp();
#pragma unroll 1
  for (int slice = warp; slice < tiles.slices; slice += blockDim.x / ptx::kWarpThreads) {
    const int first_column = tiles.first_column_of(slice);

    tile::Accumulator<tile::kPanelColumns> sums;
    tile::load_slice(sums, tiles.slice_of(tile, slice), problem.head_dim - first_column);
    const int first_place =
        slice * tile::kWarpRows % tiles.rows + tile::fragment_row(ptx::lane(), 0);
    const float* offsets = tiles.arrays_of(tile) + kOffset * tiles.rows + first_place;
    sums.scale_rows({problem.scale.narrow, problem.scale.narrow});
    sums.clear_rows({sees_nothing(offsets[0]), sees_nothing(offsets[8])});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = work.first_row + first_place + 8 * half;
      tile::store_row<kType, kVectors, sizeof(scratch[0])>(
          sums, half,
          dq.at<tile::Stored<kType>>(work.batch, work.head, work.sequence.q_start + query,
                                     first_column),
          query < work.rows ? problem.head_dim - first_column : 0, dq.column_stride, scratch[warp]);
    }
  }
}

// A thread takes a few fours of columns, and adds their shares in a fixed order.
template <core::Element kType>
TILEWISE_INLINE void add_shares(const ShareSums& sums, const ShareSums::Gradient& gradient,
                                core::u32 block, const core::Batch& batch) {
  constexpr int kAtATime = 4;
  const core::Strided& target = gradient.target;
  const int first_row = batch.sequence(0).k_start;
  struct {
    const float* share;
    tile::Stored<kType>* target;
    int columns;
    float sums[4];
  } fours[ShareSums::kFoursPerThread];
  core::u32 index = block * ShareSums::kFoursPerThread * blockDim.x + threadIdx.x;
#pragma unroll
  for (auto& four : fours) {
    const int column = static_cast<int>(index % gradient.fours) * 4;
    const int line = static_cast<int>(index / gradient.fours);
    const int row = line % sums.rows;
    const int head = line / sums.rows % sums.kv_heads;
    const int slab = line / sums.rows / sums.kv_heads;
    four = {gradient.shares.at<float>(slab, head * sums.count, row) + column,
            target.at<tile::Stored<kType>>(slab, head, row, column),
            slab < batch.slabs() && row >= first_row ? gradient.columns - column : 0};
    index += blockDim.x;
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int first = 0; first < sums.count; first += kAtATime) {
    // All loads are started before any is used.
    float4 loaded[ShareSums::kFoursPerThread][kAtATime];
#pragma unroll
    for (int own = 0; own < ShareSums::kFoursPerThread; ++own) {
#pragma unroll
      for (int turn = 0; turn < kAtATime; ++turn) {
        const float* share = fours[own].share + (first + turn) * gradient.shares.head_stride;
        loaded[own][turn] = fours[own].columns > 0 && first + turn < sums.count
                                ? __ldcs(reinterpret_cast<const float4*>(share))
                                : float4{};
      }
    }
#pragma unroll
    for (int own = 0; own < ShareSums::kFoursPerThread; ++own) {
#pragma unroll
      for (const float4& share : loaded[own]) {
        fours[own].sums[0] += share.x;
        fours[own].sums[1] += share.y;
        fours[own].sums[2] += share.z;
        fours[own].sums[3] += share.w;
      }
    }
  }
#pragma unroll
  for (const auto& four : fours) {
    tile::store_four<kType>(four.target, four.sums, four.columns, target.column_stride);
  }
}

template <core::Element kType, bool kVectors>
TILEWISE_INLINE void finish(const FinishParameters& parameters) {
  if (blockIdx.x < parameters.dq_blocks) {
    finish_dq<kType, kVectors>(parameters.queries);
    return;
  }
  const ShareSums& sums = parameters.shares;
  const core::u32 block = blockIdx.x - parameters.dq_blocks;
  const bool is_dv = block >= sums.gradients[0].blocks;
  add_shares<kType>(sums, sums.gradients[int{is_dv}],
                    is_dv ? block - sums.gradients[0].blocks : block,
                    parameters.queries.problem.forward.batch);
}

}  // namespace tilewise::kernels
