// The tiles of a backward pass in shared memory, and their loads. BackwardShape says what rows and
// columns are.
#pragma once

#include "cuda/kernels/sm80/backward_config.hpp"
#include "cuda/tile/global_rows.cuh"

namespace tilewise::kernels::sm80 {

template <BackwardConfig C>
class BackwardTiles {
 public:
  template <int kRows, int kColumns>
  using Tile = tile::SharedTile<C.type, kRows, kColumns>;
  using Scores = Tile<C.tile_rows(), C.tile_columns>;

  TILEWISE_INLINE BackwardTiles(const BackwardParameters& parameters, const BackwardWork& work,
                                core::u8* memory)
      : parameters_(parameters),
        problem_(parameters.problem.forward),
        work_(work),
        memory_(memory) {}

  TILEWISE_INLINE static void complete(const BackwardParameters& parameters, BackwardWork& work) {
    const BackwardTiles tiles(parameters, work, nullptr);
    work.first_query_tile = parameters.tiles.first_of(tiles.problem_, work, work.head);
    work.columns = tiles.start_of<!C.key_major>(tiles.tensor<!C.key_major>());
    work.column_values = tiles.start_of<!C.key_major>(tiles.values<!C.key_major>());
  }

  // `member` counts among the query heads of a group.
  [[nodiscard]] TILEWISE_INLINE core::i64 query_tile(int member, int tile) const {
    return work_.first_query_tile + (member * parameters_.tiles.per_strip + tile);
  }

  TILEWISE_INLINE auto& rows() const { return at<Tile<C.tile_rows(), C.head_dim>>(0); }
  TILEWISE_INLINE auto& row_values() const {
    return at<Tile<C.tile_rows(), C.value_dim>>(C.row_values_offset());
  }
  TILEWISE_INLINE auto& columns(int stage) const {
    return at<Tile<C.tile_columns, C.head_dim>>(C.columns_offset(), stage);
  }
  TILEWISE_INLINE auto& column_values(int stage) const {
    return at<Tile<C.tile_columns, C.value_dim>>(C.column_values_offset(), stage);
  }
  TILEWISE_INLINE Scores& weights() const { return at<Scores>(C.weights_offset()); }
  TILEWISE_INLINE Scores& gradients() const { return at<Scores>(C.gradients_offset()); }
  TILEWISE_INLINE float* arrays(int stage) const {
    return &at<float>(C.arrays_offset() + stage * C.array_bytes());
  }
  TILEWISE_INLINE core::u8* operands() const { return memory_ + C.operands_offset(); }
  TILEWISE_INLINE core::u8* scratch(int warp) const { return memory_ + warp * C.scratch_bytes(); }

  // A group's rows, and their values, as left operands.
  TILEWISE_INLINE auto left_rows(int group) const {
    return left(rows(), tensor<C.key_major>(), problem_.head_dim, group);
  }
  TILEWISE_INLINE auto left_row_values(int group) const {
    return left(row_values(), values<C.key_major>(), problem_.value_dim, group);
  }

  TILEWISE_INLINE void load_rows() const {
    if constexpr (!C.rows_stay_global) {
      const auto load_one = [&](auto& into, const core::Strided& from, int columns) {
        load(into, from, columns, row_sources(from));
      };
      load_one(rows(), tensor<C.key_major>(), problem_.head_dim);
      if constexpr (C.differentiates) {
        load_one(row_values(), values<C.key_major>(), problem_.value_dim);
      }
    }
  }

  // A tile that does not exist is zeroed, which spares a branch.
  TILEWISE_INLINE void load_columns(int stage, int member, int tile, bool exists) const {
    constexpr bool kOfKeys = !C.key_major;
    const int first = exists ? tile * C.tile_columns : core::kMaxLength;
    const auto load_one = [&](auto& into, const core::Strided& from, const void* start,
                              int columns) {
      const auto* head = static_cast<Value*>(start) + member * from.head_stride;
      load(into, from, columns, sources<kOfKeys>(from, head, first));
    };
    load_one(columns(stage), tensor<kOfKeys>(), work_.columns, problem_.head_dim);
    load_one(column_values(stage), values<kOfKeys>(), work_.column_values, problem_.value_dim);
    const float* source =
        parameters_.tiles.arrays + query_tile(member, tile) * (C.array_bytes() / 4);
#pragma unroll
    for (int pass = 0; pass < C.array_bytes() / 4; pass += 4 * C.threads()) {
      const int index = pass + 4 * static_cast<int>(threadIdx.x);
      ptx::copy_async_if(exists && index < C.array_bytes() / 4,
                         ptx::shared_address(arrays(stage) + index), source + index);
    }
  }

 private:
  using Value = const tile::Stored<C.type>;
  using Sources = tile::ConsecutiveRows<tile::Stored<C.type>>;

  template <class T>
  TILEWISE_INLINE T& at(int offset, int index = 0) const {
    return reinterpret_cast<T*>(memory_ + offset)[index];
  }

  template <bool kOfKeys>
  TILEWISE_INLINE const core::Strided& tensor() const {
    return kOfKeys ? problem_.k : problem_.q;
  }
  template <bool kOfKeys>
  TILEWISE_INLINE const core::Strided& values() const {
    return kOfKeys ? problem_.v : parameters_.problem.d_out;
  }

  template <bool kOfKeys>
  TILEWISE_INLINE Value* start_of(const core::Strided& from) const {
    return kOfKeys ? from.at<Value>(work_.batch, work_.head / problem_.group_size(),
                                    work_.sequence.k_start)
                   : from.at<Value>(work_.batch, work_.head, work_.sequence.q_start);
  }

  template <bool kOfKeys>
  TILEWISE_INLINE Sources sources(const core::Strided& from, Value* start, int first) const {
    return {start + first * from.row_stride, from.row_stride,
            (kOfKeys ? work_.sequence.keys : work_.sequence.queries) - first};
  }

  TILEWISE_INLINE Sources row_sources(const core::Strided& from) const {
    return sources<C.key_major>(from, start_of<C.key_major>(from), work_.first_row);
  }

  template <class Into>
  TILEWISE_INLINE static void load(Into& into, const core::Strided& from, int columns,
                                   const Sources& rows) {
    tile::start_loading<C.threads(), C.granule, C.type>(into, from, columns, rows);
  }

  template <class Kept>
  TILEWISE_INLINE auto left(const Kept& kept, const core::Strided& from, int columns,
                            int group) const {
    if constexpr (C.rows_stay_global) {
      return tile::GlobalRows::of(from, columns, group, row_sources(from));
    } else {
      return tile::TileView(kept, group * C.warp_rows());
    }
  }

  const BackwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  const BackwardWork& work_;
  core::u8* const memory_;
};

}  // namespace tilewise::kernels::sm80
