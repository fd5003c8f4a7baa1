// The kernel before the backward passes. A few warps take a tile of queries.
#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/kernels/statistics.cuh"
#include "cuda/ptx/flags.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/softmax.cuh"

namespace tilewise::kernels {

using core::Element;
using core::i64;

inline constexpr int kLanesPerQuery = 8;

// One element, or 16 aligned bytes of them.
template <Element kType, int kWidth>
TILEWISE_INLINE void load_columns(float (&values)[kWidth], const tile::Stored<kType>* row,
                                  int column, i64 column_stride) {
  if constexpr (kWidth == 1) {
    values[0] = tile::widen<kType>(row[column * column_stride]);
  } else {
    const uint4 four = __ldg(reinterpret_cast<const uint4*>(row + column));
    const core::u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int index = 0; index < kWidth; ++index) {
      if constexpr (kType == Element::Float32) {
        values[index] = __uint_as_float(words[index]);
      } else {
        values[index] = tile::widen_half_of<kType>(words[index / 2], index % 2);
      }
    }
  }
}

// This lane's share of sum(dO * O) over one row. With no branch, all its loads start together.
template <PrepareConfig C>
TILEWISE_INLINE float partial_dot(const core::BackwardProblem& problem, const RowPlace& at) {
  using Value = const tile::Stored<C.type>;
  constexpr int kWidth = C.reads_vectors ? 16 / core::size_of(C.type) : 1;
  const core::AttentionProblem& forward = problem.forward;
  Value* out = forward.out.at<Value>(at.batch, at.head, at.row);
  Value* d_out = problem.d_out.at<Value>(at.batch, at.head, at.row);
  const tile::GuardRow guards = guard_row(forward, at);
  float sum = 0;
#pragma unroll 8
  for (int first = 0; first < C.value_dim; first += kLanesPerQuery * kWidth) {
    const int wanted = first + ptx::lane() % kLanesPerQuery * kWidth;
    const int column = wanted < forward.value_dim ? wanted : 0;
    float outputs[kWidth];
    float gradients[kWidth];
    load_columns<C.type>(outputs, out, column, forward.out.column_stride);
    load_columns<C.type>(gradients, d_out, column, problem.d_out.column_stride);
    const core::u64 bytes = C.has_guard_bits ? guards.load<kWidth>(column) : 0;
    float with_these = sum;
#pragma unroll
    for (int index = 0; index < kWidth; ++index) {
      if constexpr (C.has_guard_bits) {
        outputs[index] = __uint_as_float(core::with_guard_bits(
            __float_as_uint(outputs[index]), static_cast<core::u32>(bytes >> 8 * index), C.type));
      }
      with_these = fmaf(outputs[index], gradients[index], with_these);
    }
    sum = column == wanted ? with_these : sum;
  }
  return sum;
}

// In full precision it is a factor, since a logarithm would be rounded too coarsely.
TILEWISE_INLINE float offset_of(const tile::RowStatistics& state, bool is_huge) {
  if constexpr (ptx::kFullPrecision) {
    return __fdiv_rn(1, state.sum);
  } else {
    return (is_huge ? 0 : state.max * tile::kLog2E) + log2f(state.sum);
  }
}

// Fills in one query's place in the arrays; `dot` is sum(dO * O).
TILEWISE_INLINE void describe_query(const QueryTileParameters& parameters, const Work& work,
                                    int query, const tile::RowStatistics& state, float dot,
                                    float* arrays) {
  const core::AttentionProblem& problem = parameters.problem.forward;
  float values[kQueryArrays] = {-ptx::negative_infinity(), 0, 0};
  if (query < work.rows) {
    const int row = work.sequence.q_start + query;
    const core::Strided& d_lse = parameters.problem.d_lse;
    if (state.sum != 0) {
      const bool is_huge = tile::is_huge(state.max);
      const bool one_hot = is_huge && state.sum == 1;
      values[kOffset] = one_hot ? kOneHotOffset : offset_of(state, is_huge);
      values[kExact] = is_huge || ptx::kFullPrecision ? state.max : 0;
      values[kDelta] = (one_hot ? 0 : dot) -
                       (d_lse.data == nullptr ? 0 : *d_lse.at<float>(work.batch, work.head, row));
    }
    if (parameters.sink_shares.data != nullptr) {
      const float logit =
          problem.features.get<core::Sinks>().extra_logit<tile::Math>(work.batch, work.head);
      *parameters.sink_shares.at<float>(work.batch, work.head, row) =
          -state.weight(logit) * values[kDelta];
    }
  }
#pragma unroll
  for (int array = 0; array < kQueryArrays; ++array) {
    arrays[array * parameters.tiles.rows] = values[array];
  }
}

TILEWISE_INLINE void clear_sums(const QueryTileParameters& parameters, i64 tile, int part,
                                int parts) {
  const QueryTiles& tiles = parameters.tiles;
#pragma unroll 1
  for (int slice = part; slice < tiles.slices; slice += parts) {
    auto* sums = reinterpret_cast<float4*>(tiles.slice_of(tile, slice)) + ptx::lane();
    const int columns = parameters.problem.forward.head_dim - tiles.first_column_of(slice);
#pragma unroll
    for (int block = 0; block < tile::kPanelColumns / 8; ++block) {
      if (8 * block < columns) {
        sums[block * ptx::kWarpThreads] = {};
      }
    }
  }
}

// An ordered pass writes dQ only in the tiles that it visits.
template <Element kType>
TILEWISE_INLINE void clear_dq(const QueryTileParameters& parameters, const Work& work, int part,
                              int parts) {
  const int end = min(work.first_row + parameters.tiles.rows, work.rows);
#pragma unroll 1
  for (int query = work.first_row + part; query < end; query += parts) {
#pragma unroll 1
    for (int column = ptx::lane(); column < parameters.problem.forward.head_dim;
         column += ptx::kWarpThreads) {
      *parameters.problem.dq.at<tile::Stored<kType>>(work.batch, work.head,
                                                     work.sequence.q_start + query, column) = {};
    }
  }
}

// `part` counts the warps that share the tile.
template <PrepareConfig C>
TILEWISE_INLINE void prepare_tile(const QueryTileParameters& parameters, const Work& work, i64 tile,
                                  int part) {
  const core::AttentionProblem& problem = parameters.problem.forward;
  const QueryTiles& tiles = parameters.tiles;
  constexpr int kQueriesPerPass = ptx::kWarpThreads / kLanesPerQuery;
  constexpr int kPasses = C.rows / C.warps_per_tile() / kQueriesPerPass;
  // A relay's large blocks have few registers for each thread.
  constexpr int kUnroll = C.is_relayed ? core::ceil_div(128, C.value_dim) : kPasses;
  static_assert(kPasses <= kLanesPerQuery && kPasses % kUnroll == 0);
  const int member = ptx::lane() % kLanesPerQuery;
  const auto place_in = [&](int pass) {
    return (part * kPasses + pass) * kQueriesPerPass + ptx::lane() / kLanesPerQuery;
  };
  // Places past the end read the last row again.
  const int last = min(int{tiles.rows}, work.rows - work.first_row) - 1;
  const auto row_in = [&](int pass) {
    return work.sequence.q_start + work.first_row + min(place_in(pass), last);
  };

  // Lane `pass` of each query's eight describes it.
  const float* statistics = problem.state.at<float>(work.batch, work.head, row_in(member));
  const tile::RowStatistics state = {statistics[0], statistics[problem.state.column_stride]};
  float dot = 0;
#pragma unroll 1
  for (int first = 0; first < kPasses; first += kUnroll) {
    float sums[kUnroll];
#pragma unroll
    for (int pass = 0; pass < kUnroll; ++pass) {
      sums[pass] =
          partial_dot<C>(parameters.problem, {work.batch, work.head, row_in(first + pass)});
    }
#pragma unroll
    for (int pass = 0; pass < kUnroll; ++pass) {
      const float half = ptx::quad_sum(sums[pass]);
      const float whole = half + ptx::from_lane_xor(half, 4);
      dot = member == first + pass ? whole : dot;
    }
  }
  if (parameters.ordered_items == 0) {
    clear_sums(parameters, tile, part, C.warps_per_tile());
  } else if (parameters.key_tiles_of(work).size() == 0) {
    clear_dq<C.type>(parameters, work, part, C.warps_per_tile());
  }
  if (const int own = place_in(member); member < kPasses && own < tiles.rows) {
    describe_query(parameters, work, work.first_row + own, state, dot, tiles.arrays_of(tile) + own);
  }
}

// The first pass loads its keys without waiting, so it may not start before they are there.
TILEWISE_INLINE void wait_for_inputs() {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
}

template <PrepareConfig C>
TILEWISE_INLINE void prepare_in_relay(const QueryTileParameters& parameters) {
  using core::u32;
  const int warp = ptx::warp();
  wait_for_inputs();
  constexpr u32 kTeams = C.threads() / ptx::kWarpThreads / C.warps_per_tile();
  static_assert(Relay::kRaised % C.warps_per_tile() == 0);
  const Relay& relay = parameters.relay;
  const u32 team = warp / C.warps_per_tile();
#pragma unroll 1
  for (int is_late = 0; is_late <= int{blockIdx.x < relay.spare_blocks}; ++is_late) {
    const u32 blocks = is_late ? relay.spare_blocks : gridDim.x;
    const u32 end = is_late ? parameters.schedule.items() : relay.early_tiles;
#pragma unroll 1
    for (u32 item = is_late * relay.early_tiles + team * blocks + blockIdx.x; item < end;
         item += kTeams * blocks) {
      const u32 tile = parameters.schedule.tile_number<Side::Queries>(item);
      if (Work work; parameters.locate(item, work)) {
        prepare_tile<C>(parameters, work, tile, warp % C.warps_per_tile());
      }
      ptx::add_to_flag(relay.prepared + tile, Relay::kRaised / C.warps_per_tile());
    }
  }
}

template <PrepareConfig C>
TILEWISE_INLINE void prepare_own_tile(const QueryTileParameters& parameters) {
  using core::u32;
  const int warp = ptx::warp();
  if (parameters.problem.forward.batch.hides_lengths()) {
    ptx::wait_for_previous_kernel();
  }
  // From the last item to the first, so that what the passes need first is still in L2.
  const u32 own = gridDim.x - 1 - blockIdx.x;
  if (Work work; parameters.locate(own, work)) {
    const u32 tile = parameters.schedule.tile_number<Side::Queries>(own);
    wait_for_inputs();
    prepare_tile<C>(parameters, work, tile, warp);
  } else {
    wait_for_inputs();
  }
  if (blockIdx.x == 0 && threadIdx.x < kMostPasses) {
    parameters.counters[threadIdx.x] = 0;
  }
#pragma unroll 1
  for (u32 item = blockIdx.x * C.threads() + threadIdx.x; item < parameters.ordered_items;
       item += gridDim.x * C.threads()) {
    parameters.relay.added[item] = 0;
  }
}

template <PrepareConfig C>
TILEWISE_INLINE void prepare_queries(const QueryTileParameters& parameters) {
  if constexpr (C.is_relayed) {
    prepare_in_relay<C>(parameters);
  } else {
    prepare_own_tile<C>(parameters);
  }
}

}  // namespace tilewise::kernels
