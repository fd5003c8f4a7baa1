// The backward kernel's shared memory. BackwardShape says what rows and columns are.
#pragma once

#include "cuda/kernels/sm90/backward_steps.cuh"
#include "cuda/kernels/sm90/work_queue.cuh"
#include "cuda/tile/warpgroup_products.cuh"

namespace tilewise::kernels::sm90 {

// See backward_twins.cuh.
struct TwinBooks {
  ptx::Barrier gathered;  // both twins' dS is here
  ptx::Barrier taken[2];  // by the twin of that rank
  tile::PipelineBarriers<1> claims;
  core::u32 claim;

  TILEWISE_INLINE void init() {
    gathered.init(4);
    taken[0].init(4);
    taken[1].init(4);
    claims.init(1);
  }
};

// Some passes lack some buffers, so they are found by offset rather than declared.
template <BackwardConfig C, int kOperandBytes>
class BackwardShared {
 public:
  using RowTile = tile::SharedTile<C.type, tile::kWarpgroupRows, C.head_dim>;
  using RowValueTile = tile::SharedTile<C.type, tile::kWarpgroupRows, C.value_dim>;
  using ColumnTile = tile::SharedTile<C.type, C.tile_columns, C.head_dim>;
  using ColumnValueTile = tile::SharedTile<C.type, C.tile_columns, C.value_dim>;
  using GradientTile = tile::SharedTile<C.type, tile::kWarpgroupRows, C.tile_columns>;

  struct Bookkeeping {
    WorkQueue work;
    tile::PipelineBarriers<C.row_stages> rows;
    tile::PipelineBarriers<C.row_value_stages> row_values;
    tile::PipelineBarriers<C.column_stages> columns;  // and their arrays, if they are queries
    tile::PipelineBarriers<C.column_value_stages> column_values;
    tile::PipelineBarriers<1> gradients;               // dS, which both warpgroups write and read
    tile::PipelineBarriers<1> scratch[C.kWarpgroups];  // "filled" when the writer offers it
    tile::PipelineBarriers<2> reports;
    Progress progress[2];
    Neighbours neighbours;  // the writer's, which has few registers
    DqStep dq_step;
    core::u32 last_rank;  // after which this block claims no more
    TwinBooks twins;

    TILEWISE_INLINE void init() {
      work.barriers.init(C.kWarps + 2 + (C.has_twins() ? 4 : int{C.adds_dq && !C.is_ordered}));
      rows.init(C.has_writer() ? 1 : 4 * C.row_tiles(), C.row_tiles());
      row_values.init(4 * C.row_value_tiles(), C.row_value_tiles());
      columns.init(C.kWarps);
      column_values.init(C.kWarps);
      if constexpr (C.has_twins()) {
        twins.init();
      } else if constexpr (C.has_writer()) {
        gradients.init(C.kWarps, C.kWarps);
        scratch[0].init(4);
        scratch[1].init(4);
        reports.init(1);
      }
    }
  };

  TILEWISE_INLINE explicit BackwardShared(core::u8* memory) : memory_(memory) {}

  // Each is the first of its stage's tiles.
  TILEWISE_INLINE RowTile* rows(int stage) const { return at<RowTile>(0) + stage * C.row_tiles(); }
  TILEWISE_INLINE RowValueTile* row_values(int stage) const {
    return at<RowValueTile>(kRowValues) + stage * C.row_value_tiles();
  }
  TILEWISE_INLINE GradientTile* gradients() const {
    return at<GradientTile>(kExchange + C.weight_bytes());
  }
  TILEWISE_INLINE float* weights(int warp) const {
    return at<float>(kExchange) + warp * tile::kWarpRows * C.tile_columns;
  }

  TILEWISE_INLINE ColumnTile& columns(int stage) const { return at<ColumnTile>(kColumns)[stage]; }
  TILEWISE_INLINE ColumnValueTile& column_values(int stage) const {
    return at<ColumnValueTile>(kColumnValues)[stage];
  }
  TILEWISE_INLINE float* query_arrays(int stage) const {
    return at<float>(kArrays) + stage * kQueryArrays * C.tile_columns;
  }

  // Twins need the scratch for dQ, so their other results leave through the buffer of weights.
  TILEWISE_INLINE core::u8* scratch(int warp) const {
    return memory_ + (C.has_twins() ? kExchange : kScratch) + warp * C.scratch_bytes();
  }
  TILEWISE_INLINE float* dq_slice(int warp) const {
    return at<float>(kScratch) + warp * QueryTiles::kSliceFloats;
  }
  TILEWISE_INLINE auto& staged_dq(int warp) const {
    return *reinterpret_cast<tile::SharedTile<C.type, tile::kWarpRows, tile::kPanelColumns>*>(
        scratch(warp));
  }
  TILEWISE_INLINE RowValueTile& staged_dv(int group) const {
    return *reinterpret_cast<RowValueTile*>(scratch(4 * group));
  }
  TILEWISE_INLINE core::u8* operands(int warp) const {
    return memory_ + kOperands + warp * kOperandBytes;
  }
  TILEWISE_INLINE Bookkeeping& books() const { return *at<Bookkeeping>(kBooks); }

 private:
  static constexpr int kRowValues = C.row_stages * C.row_tiles() * sizeof(RowTile);
  static constexpr int kColumns =
      kRowValues +
      (C.differentiates ? C.row_value_stages * C.row_value_tiles() * sizeof(RowValueTile) : 0);
  static constexpr int kColumnValues = kColumns + C.column_stages * sizeof(ColumnTile);
  static constexpr int kExchange = kColumnValues + C.column_value_stages * sizeof(ColumnValueTile);
  static constexpr int kScratch = kExchange + C.exchange_bytes();
  static constexpr int kOperands = kScratch + C.kWarps * C.scratch_bytes();
  static constexpr int kArrays = kOperands + C.kWarps * kOperandBytes;
  static constexpr int kBooks = kArrays + C.small_bytes() - kBookkeepingBytes;
  static_assert(kBooks + sizeof(Bookkeeping) <= C.shared_bytes(kOperandBytes));

  template <class T>
  TILEWISE_INLINE T* at(int offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  core::u8* memory_;
};

}  // namespace tilewise::kernels::sm90
