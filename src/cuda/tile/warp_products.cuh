// Products by one warp, of kTiles times 16 rows. Two such tiles halve the reads of shared memory,
// which would otherwise limit the speed.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/tile/fragments.cuh"

namespace tilewise::tile {

// A fragment as the tensor cores take it. In full precision, FP32 is the sum of two TF32 numbers.
template <Element kType>
struct Factor {
  static constexpr bool kIsSplit = kType == Element::Float32 && ptx::kFullPrecision;

  u32 high[4];
  u32 low[4];

  Factor() = default;

  TILEWISE_INLINE explicit Factor(const Fragment<4>& fragment) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const u32 bits = fragment.words[word];
      if constexpr (kIsSplit) {
        // Cheaper than the instruction. A NaN that it loses is kept by the low part.
        high[word] = (bits + 0x1000) & 0xffffe000;
        low[word] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high[word]));
      } else {
        high[word] = kType == Element::Float32 ? ptx::round_to_tf32(bits) : bits;
      }
    }
  }
};

// Adds kRun steps to 16 x 8 sums, whose right operand starts at `word`. With kSwapped, each sum is
// bit for bit that of the transposed product.
template <bool kSwapped, Element kType, int kRun>
TILEWISE_INLINE void add_split_products(float* sums, const Factor<kType> (&a)[kRun],
                                        const Factor<kType> (&b)[kRun], int word) {
  // Tensor cores round towards zero, which would build up over a long sum.
  float run[4] = {};
  const auto add = [&](const u32* left, const u32* right) {
    ptx::mma<kType>(run, left, right[word], right[word + 1]);
  };
#pragma unroll
  for (int step = 0; step < kRun; ++step) {
    add(kSwapped ? a[step].high : a[step].low, kSwapped ? b[step].low : b[step].high);
    add(kSwapped ? a[step].low : a[step].high, kSwapped ? b[step].high : b[step].low);
  }
#pragma unroll
  for (int step = 0; step < kRun; ++step) {
    add(a[step].high, b[step].high);
  }
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    sums[index] += run[index];
  }
}

template <bool kSwapped, Element kType, int kRun>
TILEWISE_INLINE void multiply_add(float* sums, const Factor<kType> (&a)[kRun],
                                  const Factor<kType> (&b)[kRun]) {
#pragma unroll
  for (int word = 0; word < 4; word += 2) {
    if constexpr (Factor<kType>::kIsSplit) {
      add_split_products<kSwapped>(sums + 2 * word, a, b, word);
    } else {
      ptx::mma<kType>(sums + 2 * word, a[0].high, b[0].high[word], b[0].high[word + 1]);
    }
  }
}

// Scores must be rounded alike by every kernel, whichever way round it has them.
enum class Role : u8 { Scores, SwappedScores, Other };

// left(tile, step) and right(column, step) give fragments. Long sums over shared memory stay loops.
template <Element kType, int kSteps, int kUnroll, Role kRole = Role::Other, int kTiles,
          int kColumns, class Left, class Right>
TILEWISE_INLINE void add_steps(Accumulator<kColumns> (&sums)[kTiles], const Left& left,
                               const Right& right) {
  constexpr int kRun = Factor<kType>::kIsSplit && kRole == Role::Other && kTiles == 1 ? 2 : 1;
  const auto add_run = [&](int first) {
    Factor<kType> lefts[kTiles][kRun];
#pragma unroll
    for (int index = 0; index < kTiles * kRun; ++index) {
      lefts[index / kRun][index % kRun] = Factor<kType>(left(index / kRun, first + index % kRun));
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      Factor<kType> rights[kRun];
#pragma unroll
      for (int step = 0; step < kRun; ++step) {
        rights[step] = Factor<kType>(right(column, first + step));
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply_add<kRole == Role::SwappedScores>(&sums[tile].values[column / 2], lefts[tile],
                                                   rights);
      }
    }
  };
  constexpr int kRounds = kSteps > kUnroll ? kSteps / kUnroll : 0;
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int step = 0; step < kUnroll; step += kRun) {
      add_run(round * kUnroll + step);
    }
  }
#pragma unroll
  for (int step = kRounds * kUnroll; step < kSteps; step += kRun) {
    add_run(step);
  }
}

// Without a loop, FP32's factors are all split at once, and spill.
template <Element kType, int kSteps>
inline constexpr int kUnrolledSteps = kType != Element::Float32 ? 16
                                      : kSteps > 4              ? 4
                                                                : 2;

// sums = a * transpose(b), over all of b's columns.
template <bool kSwapped = false, int kTiles, int kColumns, class A, class B>
TILEWISE_INLINE void multiply_by_rows(Accumulator<kColumns> (&sums)[kTiles], const A& a,
                                      const TileView<B>& b) {
#pragma unroll
  for (auto& each : sums) {
    each.clear();
  }
  constexpr int kSteps = B::kRowBytes / kStepBytes;
  add_steps<B::kType, kSteps, kUnrolledSteps<B::kType, kSteps>,
            kSwapped ? Role::SwappedScores : Role::Scores>(
      sums, [&](int tile, int step) { return a.left(tile * kWarpRows, step); },
      [&](int row, int step) { return b.right_of_rows(row, step); });
}

// sums += a * b, over all of b's rows.
template <int kTiles, int kColumns, class A, class B>
TILEWISE_INLINE void add_product(Accumulator<kColumns> (&sums)[kTiles], const TileView<A>& a,
                                 const TileView<B>& b) {
  constexpr int kSteps = B::kRows / kDepth<B::kType>;
  add_steps<B::kType, kSteps, kUnrolledSteps<B::kType, kSteps>>(
      sums, [&](int tile, int step) { return a.left(tile * kWarpRows, step); },
      [&](int column, int step) { return b.right_of_columns(column, step); });
}

template <bool kZeroesNegatives = false, int kTiles, int kColumns, class B>
TILEWISE_INLINE void add_product(Accumulator<kColumns> (&sums)[kTiles],
                                 const Accumulator<B::kRows> (&a)[kTiles], const TileView<B>& b) {
  constexpr int kSteps = B::kRows / kDepth<B::kType>;
  add_steps<B::kType, kSteps, kSteps>(
      sums,
      [&](int tile, int step) { return fragment_of<B::kType, kZeroesNegatives>(a[tile], step); },
      [&](int column, int step) { return b.right_of_columns(column, step); });
}

// sums += transpose(a) * b, over all of their rows.
template <int kTiles, int kColumns, class A, class B>
TILEWISE_INLINE void add_transposed_product(Accumulator<kColumns> (&sums)[kTiles],
                                            const TileView<A>& a, const TileView<B>& b) {
  constexpr int kSteps = B::kRows / kDepth<B::kType>;
  add_steps<B::kType, kSteps, kUnrolledSteps<B::kType, kSteps>>(
      sums, [&](int tile, int step) { return a.transposed_left(tile * kWarpRows, step); },
      [&](int column, int step) { return b.right_of_columns(column, step); });
}

template <bool kZeroesNegatives = false, int kTiles, int kColumns, class Tile>
TILEWISE_INLINE void store(const Accumulator<kColumns> (&source)[kTiles],
                           const TileView<Tile>& destination) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int step = 0; step < kColumns / kDepth<Tile::kType>; ++step) {
      destination.store_left(tile * kWarpRows, step,
                             fragment_of<Tile::kType, kZeroesNegatives>(source[tile], step));
    }
  }
}

}  // namespace tilewise::tile
