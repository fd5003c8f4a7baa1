// What the host passes to the kernels of a backward call, and the workspace that they share.
#pragma once

#include "cuda/kernels/parameters.hpp"

namespace tilewise::kernels {

// What backward needs to know of each query, three arrays to a tile.
enum QueryArray : core::u8 {
  // A weight is exp2((score - exact) * log2(e) - offset). `exact` is 0 unless the row's maximum is
  // huge; `offset` is +inf for a query that does not exist or has neither a key nor a sink.
  // In full precision `exact` is always the maximum, and `offset`, unless it marks such a query or
  // a one-hot one, is a factor instead: the inverse of the sum.
  kOffset,
  kExact,
  kDelta,  // sum(dO * O) - dLSE; without the sum for a one-hot query
  kQueryArrays,
};

TILEWISE_INLINE constexpr bool sees_nothing(float offset) { return offset > 3e38F; }

// One key has all of a huge row's weight, so its dP and sum(dO * O) are equal. Both are left out:
// they would differ by a rounding error, which the scale and K could make as huge as the scores.
// An offset of -0 marks such a query; no sum gives that.
inline constexpr float kOneHotOffset = -0.0F;

TILEWISE_INLINE constexpr bool is_one_hot(float offset) {
  return __builtin_bit_cast(core::u32, offset) == 1U << 31;
}

// Each sequence's queries are padded to whole tiles, so that no copy needs bounds.
struct QueryTiles {
  // A tile of dQ's sums is made of slices of 16 x 64, down one panel of columns after another.
  // Columns past the head dimension, rounded up to eights, are neither zeroed nor read.
  static constexpr int kSliceFloats = 16 * 64;

  float* arrays = nullptr;
  float* dq_sums = nullptr;
  core::Divisor rows = 0;
  int slices = 0;  // none unless the key-major pass adds up dQ
  core::u32 per_strip = 0;

  [[nodiscard]] TILEWISE_INLINE core::u32 first_of(const core::AttentionProblem& problem,
                                                   const Work& work, int head) const {
    if (problem.batch.packed()) {
      return head * per_strip + first_tile_of(work.place, work.sequence.q_start, rows);
    }
    return (work.batch * problem.heads + head) * per_strip;
  }

  [[nodiscard]] TILEWISE_INLINE float* arrays_of(core::i64 tile) const {
    return arrays + tile * kQueryArrays * rows;
  }

  [[nodiscard]] TILEWISE_INLINE int first_column_of(int slice) const {
    return slice * 16 / rows * 64;
  }

  [[nodiscard]] TILEWISE_INLINE float* slice_of(core::i64 tile, int slice) const {
    return dq_sums + (tile * slices + slice) * kSliceFloats;
  }
};

inline constexpr int kMostPasses = 3;
inline constexpr int kQueryTileWarps = 8;
inline constexpr int kQueryTileThreads = 32 * kQueryTileWarps;

struct PrepareConfig {
  core::Element type = core::Element::BFloat16;
  int rows = 0;  // both rounded up to 64
  int value_dim = 0;
  bool reads_vectors = false;
  bool has_guard_bits = false;
  bool is_relayed = false;

  // In a relay, a block fills its multiprocessor, and a warp has more rows for finding its tile.
  [[nodiscard]] TILEWISE_INLINE constexpr int threads() const {
    return is_relayed ? 1024 : kQueryTileThreads;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int resident_blocks() const {
    return !is_relayed && rows * value_dim * core::size_of(type) <= 16384 ? 4 : 1;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int warps_per_tile() const {
    return is_relayed ? rows / 32 : kQueryTileWarps;
  }
};

// Preparing queries and finishing dQ only move memory. In a relay, a few spare multiprocessors do
// both while the others run the first pass, and flags hand each tile from one kernel to the next.
// A kernel waits only for earlier ones, whose blocks have all started, so none can wait for ever.
struct Relay {
  static constexpr core::u32 kRaised = 4;  // which the warps that prepare a tile share
  static constexpr int kFinishingThreads = 128;

  // One for each Schedule::tile_number, even if it stands for no rows: offsets may be nonsense.
  core::u32* prepared = nullptr;  // null without a relay
  core::u32* added = nullptr;     // of tiles of keys; an ordered pass has them without a relay too
  core::u32 spare_blocks = 0;
  core::u32 first_leaving_block = ~0U;  // of the pass: those from here on leave to finish dQ
  core::u32 early_tiles = 0;            // the whole GPU prepares these before the pass starts
  core::u32 key_tiles_per_strip = 0;
  int item_heads = 1;
  int key_tile_rows = 0;
  int splits = 1;  // which each raise the flag of their tile of keys

  [[nodiscard]] TILEWISE_INLINE bool is_on() const { return prepared != nullptr; }

  // A spare block joins the pass when `done` items are. Finishing takes about as long as preparing
  // did, so it leaves as many before the end. That needs no knowledge of the lengths.
  [[nodiscard]] TILEWISE_INLINE static core::u32 last_rank_of_spare(core::u32 done,
                                                                    core::u32 items) {
    return done < items / 2 ? items - done : 0;
  }

  // The flag of the first tile of keys that a query head's work sees.
  [[nodiscard]] TILEWISE_INLINE core::i64 first_added(const core::AttentionProblem& problem,
                                                      const Work& work) const {
    const core::i64 strip = work.head / item_heads;
    if (problem.batch.packed()) {
      return strip * key_tiles_per_strip +
             first_tile_of(work.place, work.sequence.k_start, key_tile_rows);
    }
    return (core::i64{work.batch} * (problem.heads / item_heads) + strip) * key_tiles_per_strip;
  }
};

// For the kernels before and after the passes.
struct QueryTileParameters {
  core::BackwardProblem problem;
  Schedule schedule;
  QueryTiles tiles;
  core::u32* counters = nullptr;  // one for each pass
  Relay relay;
  core::u32 ordered_items = 0;  // of the first pass, if it is ordered
  core::Strided sink_shares;    // (batch, head, query) in FP32; null unless wanted

  TILEWISE_INLINE bool locate(core::u32 item, Work& work) const {
    return schedule.locate<Side::Queries>(problem.forward, item, tiles.rows, work);
  }

  [[nodiscard]] TILEWISE_INLINE core::Range key_tiles_of(const Work& work) const {
    return schedule.walk<Side::Queries>(problem.forward.band, work, tiles.rows, relay.key_tile_rows)
        .tiles;
  }
};

struct BackwardParameters {
  TensorMap row_map, row_value_map, column_map, column_value_map;
  TensorMap row_gradient_map, dv_map, dq_map;  // to store with
  core::BackwardProblem problem;  // whose `d_features` are where each part's GradientWriter writes
  Schedule schedule;
  core::u32* claimed_items = nullptr;
  QueryTiles tiles;
  TileLists lists;
  Relay relay;                // on for the first pass only
  bool follows_pass = false;  // which starts it only once the queries are prepared
};

// The most that a launch takes with every driver.
static_assert(sizeof(BackwardParameters) <= 4096);

// Sums FP32 shares, one for each (batch, head, row), over the dimensions that `target` lacks.
struct SumParameters {
  core::Batch batch;
  int heads = 0;
  Side side = Side::Queries;
  core::Strided shares, target;
};

// Adds up dK and dV where several items each did a part of the work of a tile of keys.
struct ShareSums {
  static constexpr int kFoursPerThread = 2;

  struct Gradient {
    core::Strided shares;  // FP32, with `count` heads for each KV head, and rows padded to fours
    core::Strided target;
    int columns = 0;
    core::Divisor fours = 1;  // in a row
    core::u32 blocks = 0;     // none unless it is wanted
  };

  int count = 0;
  core::Divisor rows = 1;
  core::Divisor kv_heads = 1;
  Gradient gradients[2];
};

struct FinishParameters {
  QueryTileParameters queries;
  core::u32 dq_blocks = 0;  // one for each tile of queries, if dQ's sums are to be rounded
  ShareSums shares;
};

// Rounds FP32 values into `target`, or zeroes it if there are none.
struct RoundParameters {
  int batches = 0;
  int heads = 0;
  int rows = 0;
  int columns = 0;
  core::Strided values, target;
};

}  // namespace tilewise::kernels
