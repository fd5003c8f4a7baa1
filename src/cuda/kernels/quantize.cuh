// Rounds Q, K and V to FP8, with a scale for each block of rows. Q and K are first turned by one
// orthogonal matrix, which leaves their products alone and spreads an outlier over its row.
#pragma once

#include "cuda/kernels/quantize_parameters.hpp"
#include "cuda/tile/elements.cuh"

namespace tilewise::kernels {

// Sixteen neighbouring numbers of a row.
struct Unit {
  static constexpr int kColumns = 16;

  float values[kColumns];

  template <QuantizeConfig C>
  TILEWISE_INLINE void load(const core::u16* first, core::i64 stride, int columns) {
#pragma unroll
    for (int eight = 0; eight < kColumns; eight += 8) {
      uint4 vector = {};
      if (C.reads_vectors && eight < columns) {
        vector = __ldcs(reinterpret_cast<const uint4*>(first + eight));
      }
      const core::u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const int column = eight + index;
        values[column] = C.reads_vectors ? tile::widen_half_of<C.type>(pairs[index / 2], index % 2)
                         : column < columns ? tile::widen<C.type>(first[column * stride])
                                            : 0;
      }
    }
  }

  // Flips a fixed, random half of the signs, then takes the Hadamard transform of each kSize
  // columns. Without the flips, a row of equal numbers would become one outlier.
  template <int kSize>
  TILEWISE_INLINE void rotate(core::u32 unit_in_row) {
    const core::u32 flips = core::philox({unit_in_row, 0}, 0).first;
    const float factor = rsqrtf(kSize);
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      values[column] *= (flips >> column) % 2 != 0 ? -factor : factor;
    }
#pragma unroll
    for (int distance = 1; distance < kColumns; distance *= 2) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        if ((column & distance) == 0) {
          const float other = values[column + distance];
          values[column + distance] = values[column] - other;
          values[column] += other;
        }
      }
    }
#pragma unroll
    for (int distance = 1; distance < kSize / kColumns; distance *= 2) {
      const float sign = (ptx::lane() & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
      for (float& value : values) {
        value = fmaf(value, sign, ptx::from_lane_xor(value, distance));
      }
    }
  }

  // An infinity becomes NaN: it would otherwise saturate unnoticed, or spoil its block's scale.
  TILEWISE_INLINE float largest_finite() {
    float largest = 0;
#pragma unroll
    for (float& value : values) {
      value = fmaf(value, 0, value);
      largest = fmaxf(largest, fabsf(value));
    }
    return largest;
  }

  [[nodiscard]] TILEWISE_INLINE uint4 rounded(float factor) const {
    const auto four = [&](int first) {
      return ptx::pack_float8(values[first] * factor, values[first + 1] * factor,
                              values[first + 2] * factor, values[first + 3] * factor);
    };
    return {four(0), four(4), four(8), four(12)};
  }
};

template <int kThreads>
TILEWISE_INLINE float largest_in_block(float value) {
  __shared__ float of_warps[kThreads / ptx::kWarpThreads];
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value = fmaxf(value, ptx::from_lane_xor(value, distance));
  }
  if (ptx::lane() == 0) {
    of_warps[threadIdx.x / ptx::kWarpThreads] = value;
  }
  __syncthreads();
#pragma unroll
  for (const float each : of_warps) {
    value = fmaxf(value, each);
  }
  return value;
}

struct RowBlock {
  int batch, head, first_row, rows;
};

// Gives the block's scale.
template <QuantizeConfig C, int kWidth, bool kRotates>
TILEWISE_INLINE float quantize_block(const core::Strided& from, const core::Strided& into,
                                     int columns, const RowBlock& block) {
  constexpr core::u32 kUnitsInRow = kWidth / Unit::kColumns;
  constexpr int kUnits = core::ceil_div<int>(BlockScales::kRows * kUnitsInRow, C.threads());
  Unit units[kUnits];
  const auto for_each_unit = [&](const auto& visit) {
#pragma unroll
    for (int index = 0; index < kUnits; ++index) {
      const core::u32 unit = index * C.threads() + threadIdx.x;
      visit(units[index], static_cast<int>(unit / kUnitsInRow),
            static_cast<int>(unit % kUnitsInRow * Unit::kColumns));
    }
  };
  for_each_unit([&](Unit& unit, int row, int column) {
    unit.load<C>(from.at<const core::u16>(block.batch, block.head, block.first_row + row, column),
                 from.column_stride, row < block.rows ? columns - column : 0);
  });
  float largest = 0x1p-100F;  // so that a block of zeros has a scale with an inverse
  for_each_unit([&](Unit& unit, int, int column) {
    if constexpr (kRotates) {
      unit.rotate<(kWidth & -kWidth)>(column / Unit::kColumns);
    }
    largest = fmaxf(largest, unit.largest_finite());
  });
  const float scale = largest_in_block<C.threads()>(largest) * (1 / ptx::kLargestFloat8);
  const float inverse = 1 / scale;
  for_each_unit([&](Unit& unit, int row, int column) {
    if (row < block.rows) {
      *reinterpret_cast<uint4*>(into.at<core::u8>(block.batch, block.head, block.first_row + row,
                                                  column)) = unit.rounded(inverse);
    }
  });
  return scale;
}

template <QuantizeConfig C>
TILEWISE_INLINE void quantize(const QuantizeParameters& parameters) {
  constexpr int kRows = BlockScales::kRows;
  const core::AttentionProblem& problem = parameters.problem;
  const BlockScales& scales = parameters.scales;
  const core::u32 query_items = parameters.query_blocks.items();
  const core::u32 key_items = parameters.key_blocks.items();
  Work work;
  float* place = nullptr;
  float scale = 0;
  if (blockIdx.x < query_items) {
    if (!parameters.query_blocks.locate<Side::Queries>(problem, blockIdx.x, kRows, work)) {
      return;
    }
    place = scales.queries + scales.first_of<Side::Queries>(problem, work, work.head) +
            work.first_row / kRows;
    scale = quantize_block<C, C.head_dim, true>(
        problem.q, parameters.q, problem.head_dim,
        {work.batch, work.head, work.sequence.q_start + work.first_row,
         min(work.rows - work.first_row, kRows)});
  } else {
    const core::u32 item = blockIdx.x - query_items;
    if (!parameters.key_blocks.locate<Side::Keys>(problem, item % key_items, kRows, work) ||
        work.first_row >= work.sequence.keys) {
      return;
    }
    const RowBlock block = {work.batch, work.head / problem.group_size(),
                            work.sequence.k_start + work.first_row,
                            min(work.sequence.keys - work.first_row, kRows)};
    const core::u64 pair =
        scales.first_of<Side::Keys>(problem, work, work.head) + work.first_row / kRows;
    place = scales.keys_and_values + 2 * pair + item / key_items;
    scale = item < key_items ? quantize_block<C, C.head_dim, true>(problem.k, parameters.k,
                                                                   problem.head_dim, block)
                             : quantize_block<C, C.value_dim, false>(problem.v, parameters.v,
                                                                     problem.value_dim, block);
  }
  if (threadIdx.x == 0) {
    *place = scale;
  }
}

}  // namespace tilewise::kernels
