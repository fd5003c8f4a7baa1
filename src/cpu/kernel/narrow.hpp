// The layout for few rows, as in decoding. The head dimension lies along the lanes, which rows
// would leave partly empty. A key is used too little to repay a copy, so it is read where it lies.
#pragma once

#include "cpu/kernel/codecs.hpp"
#include "cpu/kernel/panel.hpp"
#include "cpu/kernel/prefetcher.hpp"

#ifdef TILEWISE_BF16_DOT
#include "cpu/kernel/bf16_pairs.hpp"
#endif

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
inline constexpr int kNarrowPanelRows = kLanes<Scalar> / 2;

// Keys or values are taken in runs of this many.
inline constexpr int kRunKeys = 16;

// A product with one run. Each load from `rows` comes with a prefetch of the same columns of
// `ahead`, so that memory is asked for at just the rate at which it is used.
template <class Scalar>
struct RunProduct {
  const Address* rows;
  const Address* ahead;
  int columns;  // whole vectors
  Scalar* scores;
  // The queries, or the sums of values: the first vector of each row, then the second, and so on.
  Scalar* panel_rows;
};

template <class Scalar>
struct NarrowKernels {
  // scores = factor * rows x queries
  void (*score)(const RunProduct<Scalar>& run, Scalar factor);
  // sums += scores x rows
  void (*accumulate)(const RunProduct<Scalar>& run);
  bool unzips;  // the columns of queries and sums are then in Unzipped's order
  // Null if score() takes them as they are.
  void (*pack_queries)(Scalar* queries, int count) = nullptr;
};

// A reader gives the vectors of a row, kStep of them from neighbouring columns.
template <class Codec>
struct InOrder {
  static constexpr int kStep = 1;
  static constexpr i64 kSize = sizeof(typename Codec::Stored);
  TILEWISE_INLINE static Floats read(Address row, int vector) {
    return Codec::widen(row + vector * kSize * kLanes<float>);
  }
};

template <class Scalar>
struct Unconverted {
  static constexpr int kStep = 1;
  static constexpr i64 kSize = sizeof(Scalar);
  TILEWISE_INLINE static Vector<Scalar> read(Address row, int vector) {
    return load_as<Vector<Scalar>>(row + vector * sizeof(Vector<Scalar>));
  }
};

// BF16's even columns and then its odd ones, which take one instruction each rather than two.
struct Unzipped {
  static constexpr int kStep = 2;
  static constexpr i64 kSize = sizeof(u16);
  TILEWISE_INLINE static Floats read(Address row, int vector) {
    const auto pairs = load_as<Words>(row + vector / 2 * sizeof(Words));
    return bit_cast<Floats>(vector % 2 == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
};

#ifdef TILEWISE_BF16_DOT
// Keys need no widening for the dot product, which halves the scores' multiplications.
struct BFloat16Reader : Unzipped {
  // Each vector of even columns takes in the odd ones that follow it.
  static void pack_queries(float* queries, int count) {
    for (int at = 0; at < count; at += kStep * kLanes<float>) {
      Bf16Pairs::pack_lines(queries + at, kStep, kLanes<float>, kLanes<float>, queries + at);
    }
  }

  TILEWISE_INLINE static Floats add_pairs(Floats sum, Address key, Floats query) {
    return dot_bf16_pairs(sum, load_as<Words>(key), bit_cast<Words>(query));
  }
};
#else
using BFloat16Reader = Unzipped;
#endif

template <class Reader>
concept MultipliesPairs = requires {
  &Reader::add_pairs;
};

template <class Scalar, class Reader, int Width>
class NarrowProducts {
 public:
  static void score(const RunProduct<Scalar>& run, Scalar factor) {
    for (int first = 0; first < kRunKeys; first += kKeys) {
      Vector<Scalar> sums[kTurns][kLanes<Scalar>];
      TILEWISE_UNROLL
      for (auto& of_turn : sums) {
        clear(of_turn);
      }
      const Scalar* queries = run.panel_rows;
      const i64 end = run.columns * kSize;
      i64 offset = 0;
      do {
        TILEWISE_UNROLL
        for (int turn = 0; turn < kTurns; ++turn) {
          if (turn == 0 || offset != end) {
            add_step(run, first, offset, queries, sums[turn]);
            queries += Width * kStepColumns;
            offset += kStepColumns * kSize;
          }
        }
      } while (offset != end);
      if constexpr (kTurns == 2) {
        TILEWISE_UNROLL
        for (int at = 0; at < kLanes<Scalar>; ++at) {
          sums[0][at] += sums[1][at];
        }
      }
      store(run.scores + first * Width, sum_each(sums[0]) * factor);
    }
  }

  static void accumulate(const RunProduct<Scalar>& run) {
    constexpr int kVectors = lesser(4, kRegisters / 2 / Width);
    int column = 0;
    for (; column + kVectors * kLanes<Scalar> <= run.columns; column += kVectors * kLanes<Scalar>) {
      accumulate_columns<kVectors>(run, column);
    }
    for (; column < run.columns; column += kStepColumns) {
      accumulate_columns<Reader::kStep>(run, column);
    }
  }

 private:
  static constexpr i64 kSize = Reader::kSize;
  static constexpr int kStepColumns = Reader::kStep * kLanes<Scalar>;
  static constexpr int kKeys = kLanes<Scalar> / Width;  // whose scores fill a vector
  // Either all queries or all of those keys stay in registers, whichever are fewer.
  static constexpr int kHeldKeys = kKeys > Width ? 1 : kKeys;

  // With short vectors, steps take turns on two sets of sums, each lane of which is a chain.
  static constexpr int kTurns =
      std::is_same_v<Scalar, float> && Reader::kStep == 1 ? kNarrowChains / kLanes<float> : 1;
  static_assert(kTurns <= 2);

  TILEWISE_INLINE static void add_step(const RunProduct<Scalar>& run, int first_key, i64 offset,
                                       const Scalar* queries, Vector<Scalar>* sums) {
    TILEWISE_UNROLL
    for (int key = 0; key < kKeys; key += kHeldKeys) {
      TILEWISE_UNROLL
      for (int held = 0; held < kHeldKeys; ++held) {
        prefetch_to_second_level(run.ahead[first_key + key + held] + offset);
      }
      add_products(run.rows + first_key + key, offset, queries, sums + key * Width);
    }
  }

  // Of one step's columns of each held key and each query.
  TILEWISE_INLINE static void add_products(const Address* keys, i64 offset, const Scalar* queries,
                                           Vector<Scalar>* sums) {
    constexpr int kVectors = MultipliesPairs<Reader> ? 1 : Reader::kStep;
    TILEWISE_UNROLL
    for (int at = 0; at < kVectors * Width; ++at) {
      const Vector<Scalar> query = in_register(load(queries + at * kLanes<Scalar>));
      TILEWISE_UNROLL
      for (int key = 0; key < kHeldKeys; ++key) {
        Vector<Scalar>& sum = sums[key * Width + at % Width];
        if constexpr (MultipliesPairs<Reader>) {
          sum = Reader::add_pairs(sum, keys[key] + offset, query);
        } else {
          sum += Reader::read(keys[key] + offset, at / Width) * query;
        }
      }
    }
  }

  template <int Vectors>
  TILEWISE_INLINE static void accumulate_columns(const RunProduct<Scalar>& run, i64 column) {
    Scalar* const stored = run.panel_rows + column * Width;
    Vector<Scalar> sums[Width * Vectors];
    TILEWISE_UNROLL
    for (int at = 0; at < Width * Vectors; ++at) {
      sums[at] = load(stored + at * kLanes<Scalar>);
    }
    const Scalar* weight = run.scores;
    for (int key = 0; key < kRunKeys; ++key, weight += Width) {
      const Address row = run.rows[key] + column * kSize;
      TILEWISE_UNROLL
      for (i64 at = 0; at < kSize * Vectors * kLanes<Scalar>; at += kCacheLine) {
        prefetch_to_second_level(run.ahead[key] + column * kSize + at);
      }
      TILEWISE_UNROLL
      for (int at = 0; at < Width * Vectors; ++at) {
        sums[at] += Reader::read(row, at / Width) * weight[at % Width];
      }
    }
    TILEWISE_UNROLL
    for (int at = 0; at < Width * Vectors; ++at) {
      store(stored + at * kLanes<Scalar>, sums[at]);
    }
  }
};

template <class Scalar, class Reader, int Width = kNarrowPanelRows<Scalar>>
NarrowKernels<Scalar> narrow_kernels_of_width(int width) {
  if constexpr (Width > 1) {
    if (width < Width) {
      return narrow_kernels_of_width<Scalar, Reader, Width / 2>(width);
    }
  }
  NarrowKernels<Scalar> kernels{NarrowProducts<Scalar, Reader, Width>::score,
                                NarrowProducts<Scalar, Reader, Width>::accumulate,
                                Reader::kStep == 2};
  if constexpr (MultipliesPairs<Reader>) {
    kernels.pack_queries = Reader::pack_queries;
  }
  return kernels;
}

// For rows that are stored as `type`.
template <class Scalar>
NarrowKernels<Scalar> narrow_kernels(core::Element type, bool may_unzip, int width) {
  if constexpr (std::is_same_v<Scalar, float>) {
    switch (type) {
      case core::Element::Float16:
        return narrow_kernels_of_width<float, InOrder<Float16>>(width);
      case core::Element::BFloat16:
        return may_unzip ? narrow_kernels_of_width<float, BFloat16Reader>(width)
                         : narrow_kernels_of_width<float, InOrder<BFloat16>>(width);
      case core::Element::Float8E4M3:
        return narrow_kernels_of_width<float, InOrder<Float8E4M3>>(width);
      default:
        break;
    }
  }
  return narrow_kernels_of_width<Scalar, Unconverted<Scalar>>(width);
}

}  // namespace tilewise::cpu::TILEWISE_ISA
