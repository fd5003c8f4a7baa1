// The loader of a block whose threads all load and all compute. Eight lanes share a row.
#pragma once

#include "cuda/tile/gather.cuh"

namespace tilewise::tile {

// A row that does not exist is zeroed, and its address is not used.
struct RowSource {
  const void* address;
  bool exists;
};

// A thread loads this row, and those a multiple of (threads / 8) further on.
TILEWISE_INLINE int own_row() { return static_cast<int>(threadIdx.x / 8); }

// A thread's place in rows that follow each other in a tensor.
template <class Value>
class ConsecutiveRows {
 public:
  ConsecutiveRows() = default;

  TILEWISE_INLINE ConsecutiveRows(const Value* first, i64 stride, int count)
      : own_(first + own_row() * stride), stride_(stride), left_(count - own_row()) {}

  TILEWISE_INLINE RowSource operator()(int further) const {
    return {own_ + further * stride_, further < left_};
  }

  TILEWISE_INLINE void advance(int rows) {
    own_ += rows * stride_;
    left_ -= rows;
  }

 private:
  const Value* own_;
  i64 stride_;
  int left_;
};

template <int kThreads, int kRows, int kUnroll, class Visitor>
TILEWISE_INLINE void for_each_own_row(const Visitor& visit) {
  constexpr int kAtATime = kThreads / 8;
#pragma unroll kUnroll
  for (int further = 0; further < kRows; further += kAtATime) {
    if (kRows % kAtATime == 0 || own_row() + further < kRows) {
      visit(further);
    }
  }
}

// Starts filling a tile with rows that hold kSource. Row own_row() + r is at source_of(r).
template <int kThreads, int kGranule, Element kSource, class Tile, class SourceOf>
TILEWISE_INLINE void start_loading(Tile& tile, const core::Strided& tensor, int columns,
                                   const SourceOf& source_of) {
  constexpr u32 kSize = core::size_of(kSource);
  constexpr u32 kRowBytes = Tile::kColumns * kSize;
  constexpr int kUnroll = kGranule == 16 ? 8 : 1;
  static_assert(kThreads % 64 == 0 || kThreads == 32);
  const auto place = [&](int further, u32 byte) {
    return kThreads % 64 == 0
               ? landing_place<kSource>(tile, own_row(), byte) + further * kPanelRowBytes
               : landing_place<kSource>(tile, own_row() + further, byte);
  };
  for_each_own_row<kThreads, Tile::kRows, kUnroll>([&](int further) {
    const RowSource source = source_of(further);
#pragma unroll kUnroll
    for (u32 pass = 0; pass < kRowBytes; pass += 8 * kGranule) {
      const u32 byte = pass + threadIdx.x % 8 * kGranule;
      if (kRowBytes % (8 * kGranule) == 0 || byte < kRowBytes) {
        start_copying_granule<kGranule, kSource>(place(further, byte), tensor, source.address, byte,
                                                 source.exists && byte < columns * kSize);
      }
    }
  });
}

// Waits for all that this thread has started loading, of which only this tile may need widening.
template <int kThreads, Element kSource, class Tile>
TILEWISE_INLINE void finish_loading(Tile& tile) {
  ptx::wait_for_async_copies();
  if constexpr (kSource != Tile::kType) {
    __syncwarp();
    for_each_own_row<kThreads, Tile::kRows, 1>([&](int further) {
      for (u32 unit = threadIdx.x % 8; unit < Tile::kColumns / 16; unit += 8) {
        widen_sixteen(tile, own_row() + further, unit);
      }
    });
  }
}

}  // namespace tilewise::tile
