// Writes new keys and values into their slots, and rotates keys and queries on the way.
#pragma once

#include "cuda/kernels/append_config.hpp"
#include "cuda/tile/elements.cuh"

namespace tilewise::kernels {

// The two chunks of one head of one row that a thread moves.
template <AppendConfig C>
class ChunkPair {
 public:
  TILEWISE_INLINE ChunkPair(int index, int columns, int rotated_pairs)
      : columns_(columns), first_pair_(index * C.width), rotates_(first_pair_ < rotated_pairs) {
    const bool apart = rotates_ && !C.interleaved;
    starts_[0] = apart ? first_pair_ : 2 * first_pair_;
    starts_[1] = starts_[0] + (apart ? rotated_pairs : C.width);
  }

  TILEWISE_INLINE void load(const core::Strided& tensor, int slab, int head, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Chunk<C.type> chunk = {};
      if (starts_[half] < columns_) {
        chunk = chunk_at<C.type>(tensor, slab, head, row, half);
      }
#pragma unroll
      for (int element = 0; element < C.width; ++element) {
        values_[half * C.width + element] = tile::widen<C.type>(chunk.elements[element]);
      }
    }
  }

  [[nodiscard]] TILEWISE_INLINE bool rotates() const { return rotates_; }

  TILEWISE_INLINE void rotate(const core::Rotary& rotary, core::i64 position) {
#pragma unroll
    for (int pair = 0; pair < C.width; ++pair) {
      const float cos = angle<C.cos_type>(rotary.cos, position, pair);
      const float sin = angle<C.sin_type>(rotary.sin, position, pair);
      float& x = values_[C.interleaved ? 2 * pair : pair];
      float& y = values_[C.interleaved ? 2 * pair + 1 : pair + C.width];
      const float turned = x * cos - y * sin;
      y = y * cos + x * sin;
      x = turned;
    }
  }

  TILEWISE_INLINE void poison() {
#pragma unroll
    for (float& value : values_) {
      value = __uint_as_float(0x7fffffffU);
    }
  }

  TILEWISE_INLINE void divide(const core::Strided& scales, int head) {
    if (scales.data != nullptr) {
      const float scale = tile::Math::load(scales, scales.index(0, head));
#pragma unroll
      for (float& value : values_) {
        value = __fdiv_rn(value, scale);
      }
    }
  }

  template <core::Element kType>
  TILEWISE_INLINE void store(const core::Strided& tensor, int slab, int head, int row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Chunk<kType> chunk;
#pragma unroll
      for (int element = 0; element < C.width; ++element) {
        chunk.elements[element] = tile::narrow<kType>(values_[half * C.width + element]);
      }
      if (starts_[half] < columns_) {
        chunk_at<kType>(tensor, slab, head, row, half) = chunk;
      }
    }
  }

 private:
  template <core::Element kType>
  struct alignas(C.width* core::size_of(kType)) Chunk {
    tile::Stored<kType> elements[C.width];
  };

  template <core::Element kType>
  [[nodiscard]] TILEWISE_INLINE Chunk<kType>& chunk_at(const core::Strided& tensor, int slab,
                                                       int head, int row, int half) const {
    return *reinterpret_cast<Chunk<kType>*>(
        tensor.at<tile::Stored<kType>>(slab, head, row, starts_[half]));
  }

  template <core::Element kType>
  [[nodiscard]] TILEWISE_INLINE float angle(const core::Strided& table, core::i64 position,
                                            int pair) const {
    return tile::to_float<kType>(
        *table.at<const tile::Stored<kType>>(0, 0, position, first_pair_ + pair));
  }

  int columns_;
  int first_pair_;
  bool rotates_;
  int starts_[2];
  float values_[2 * C.width];
};

template <AppendConfig C>
TILEWISE_INLINE void rotate_query(const core::AppendProblem& problem, int slab, int row, int head,
                                  int index) {
  ChunkPair<C> chunks(index, problem.head_dim, problem.rotary.pairs);
  chunks.load(problem.q, slab, head, row);
  if (chunks.rotates()) {
    const core::i64 position = problem.position(slab, row, true);
    if (problem.rotary.covers(position)) {
      chunks.rotate(problem.rotary, position);
    } else {
      chunks.poison();
    }
  }
  chunks.template store<C.type>(problem.q_out, slab, head, row);
}

template <AppendConfig C>
TILEWISE_INLINE void write_to_slot(const core::AppendProblem& problem, int slab, int row, int head,
                                   int index, bool is_key) {
  ChunkPair<C> chunks(index, is_key ? problem.head_dim : problem.value_dim,
                      is_key ? problem.rotary.pairs : 0);
  chunks.load(is_key ? problem.k : problem.v, slab, head, row);
  const core::Slot slot = problem.slot(slab, row);
  const core::i64 position = problem.rotary.pairs > 0 ? problem.position(slab, row, false) : 0;
  if (!slot.exists() || !problem.rotary.covers(position)) {
    return;
  }
  if (chunks.rotates()) {
    chunks.rotate(problem.rotary, position);
  }
  if constexpr (C.page_type != C.type) {
    chunks.divide(is_key ? problem.k_scale : problem.v_scale, head);
  }
  chunks.template store<C.page_type>(is_key ? problem.k_pages : problem.v_pages, slot.page, head,
                                     slot.offset);
}

template <AppendConfig C>
TILEWISE_INLINE void append_rows(const core::AppendProblem& problem) {
  using core::i64;
  const int rows = C.rows_per_slab(problem);
  const int per_head = C.threads_per_head(problem);
  const i64 per_row = C.threads_per_row(problem);
  const i64 count = per_row * rows * problem.batch.slabs();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (i64 task = i64{blockIdx.x} * blockDim.x + threadIdx.x; task < count;
       task += i64{gridDim.x} * blockDim.x) {
    const int slab = static_cast<int>(task / per_row / rows);
    const int row = static_cast<int>(task / per_row % rows);
    const int head = static_cast<int>(task % per_row / per_head);
    const int index = static_cast<int>(task % per_row % per_head);
    if (head >= 2 * problem.kv_heads) {
      if (row < problem.query_rows) {
        rotate_query<C>(problem, slab, row, head - 2 * problem.kv_heads, index);
      }
    } else if (row < problem.batch.q_rows) {
      const bool is_key = head < problem.kv_heads;
      write_to_slot<C>(problem, slab, row, is_key ? head : head - problem.kv_heads, index, is_key);
    }
  }
}

}  // namespace tilewise::kernels
