// The tile-level load of a dense bias or mask. Each warp copies its own share one tile ahead, so
// this needs no barrier and no producer, and the rows of a tile may belong to different heads.
#pragma once

#include "cuda/tile/elements.cuh"
#include "cuda/tile/part_config.hpp"
#include "cuda/tile/thread_rows.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// Copies start on 16 bytes, so they bring this many bytes from before the first one wanted.
template <PartConfig C>
TILEWISE_INLINE int overhang(const void* address) {
  return C.operand == OperandPath::Aligned ? 0
                                           : static_cast<int>(reinterpret_cast<u64>(address) % 16);
}

// kLanes lanes together copy kCount elements, from a row that has `present` more. What is not
// copied belongs to scores that the band hides.
template <PartConfig C, int kCount, int kLanes>
TILEWISE_INLINE void stage_keys(u8* destination, const Stored<C.type>* first, int present) {
  using Value = Stored<C.type>;
  constexpr int kSize = sizeof(Value);
  constexpr int kBytes = kCount * kSize + (C.operand == OperandPath::Aligned ? 0 : 16);
  const u8* source = reinterpret_cast<const u8*>(first) - overhang<C>(first);
  const int end = present > 0 ? min(min(present, kBytes) * kSize + overhang<C>(first), kBytes) : 0;
#pragma unroll
  for (int pass = 0; pass < kBytes; pass += kLanes * 16) {
    const int offset = pass + ptx::lane() % kLanes * 16;
    ptx::copy_async_if(offset + 16 <= end, ptx::shared_address(destination) + offset,
                       source + offset);
  }
  // The row's last few bytes, where a whole copy could run past the tensor.
#pragma unroll 1
  for (int offset = end / 16 * 16 + ptx::lane() % kLanes * kSize; offset < end;
       offset += kLanes * kSize) {
    *reinterpret_cast<Value*>(destination + offset) =
        __ldg(reinterpret_cast<const Value*>(source + offset));
  }
}

template <PartConfig C>
TILEWISE_INLINE void await_operand() {
  if constexpr (C.operand != OperandPath::Direct) {
    ptx::wait_for_async_copies();
    __syncwarp();
  }
}

template <PartConfig C, int kColumns, bool kTransposed = C.transposed>
class OperandReader;

template <PartConfig C, int kKeys>
class OperandReader<C, kKeys, false> {
 public:
  TILEWISE_INLINE void begin(const core::Strided& operand, const ThreadRows& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = C.one_query ? 0 : half;
      rows_[half] =
          operand.at<const Value>(rows.batch, rows.head[own],
                                  rows.sequence.q_start + rows.index[own], rows.sequence.k_start);
    }
    keys_ = rows.sequence.keys;
  }

  TILEWISE_INLINE void fetch(const core::Strided& /*operand*/, u8* buffer, int first_key) const {
    if constexpr (C.operand != OperandPath::Direct) {
      __syncwarp();
#pragma unroll
      for (int half = 0; half < (C.one_query ? 1 : 2); ++half) {
        stage_keys<C, kKeys, C.one_query ? 32 : 4>(row_in(buffer, half), rows_[half] + first_key,
                                                   keys_ - first_key);
      }
    }
  }

  [[nodiscard]] TILEWISE_INLINE bool has(int key) const {
    return static_cast<u32>(key) < static_cast<u32>(keys_);
  }

  [[nodiscard]] TILEWISE_INLINE float read(const core::Strided& operand, const u8* buffer,
                                           int first_key, int half, int element) const {
    const int column = fragment_column(ptx::lane(), element);
    if constexpr (C.operand == OperandPath::Direct) {
      const int key = first_key + column;
      return has(key) ? to_float<C.type>(__ldg(rows_[half] + key * operand.column_stride)) : 0.0F;
    } else if constexpr (C.operand == OperandPath::Aligned && sizeof(Value) == 2) {
      const u32* pairs = reinterpret_cast<const u32*>(row_in(buffer, half));
      return widen_half_of<C.type>(pairs[element / 2 * 4 + ptx::lane() % 4], element % 2);
    } else {
      const u8* row = row_in(buffer, half) + overhang<C>(rows_[half]);
      return to_float<C.type>(reinterpret_cast<const Value*>(row)[column]);
    }
  }

 private:
  using Value = Stored<C.type>;

  template <class Byte>
  TILEWISE_INLINE static Byte* row_in(Byte* buffer, int half) {
    constexpr int kPitch = C.pitch(kKeys);
    return C.one_query ? buffer : buffer + fragment_row(ptx::lane(), half) * kPitch;
  }

  const Value* rows_[2];
  int keys_;
};

// A warp's buffer holds its 16 keys for each of the tile's queries.
template <PartConfig C, int kQueries>
class OperandReader<C, kQueries, true> {
 public:
  TILEWISE_INLINE void begin(const core::Strided& operand, const ThreadRows& rows) {
    const int first_key = ptx::uniform(rows.exists[0] ? rows.index[0] : core::kMaxLength);
    keys_ = rows.sequence.keys - first_key;
    queries_ = rows.sequence.queries;
    corner_ = operand.at<const Value>(rows.batch, rows.head[0], rows.sequence.q_start,
                                      rows.sequence.k_start + (keys_ > 0 ? first_key : 0));
  }

  TILEWISE_INLINE void fetch(const core::Strided& operand, u8* buffer, int first_query) const {
    if constexpr (C.operand != OperandPath::Direct) {
      __syncwarp();
      constexpr int kLanes = C.operand == OperandPath::Aligned ? sizeof(Value) : 1;
#pragma unroll
      for (int pass = 0; pass < kQueries; pass += 32 / kLanes) {
        const int column = pass + ptx::lane() / kLanes;
        const int query = first_query + column;
        if (pass + 32 / kLanes <= kQueries || column < kQueries) {
          stage_keys<C, kWarpRows, kLanes>(buffer + column * kPitch,
                                           corner_ + query * operand.row_stride,
                                           query < queries_ ? keys_ : 0);
        }
      }
    }
  }

  [[nodiscard]] TILEWISE_INLINE float read(const core::Strided& operand, const u8* buffer,
                                           int first_query, int half, int element) const {
    const int key = fragment_row(ptx::lane(), half);
    const int column = fragment_column(ptx::lane(), element);
    const int query = C.one_query ? 0 : first_query + column;
    const Value* row = corner_ + query * operand.row_stride;
    if constexpr (C.operand == OperandPath::Direct) {
      const bool exists = key < keys_ && query < queries_;
      return exists ? to_float<C.type>(__ldg(row + key * operand.column_stride)) : 0.0F;
    } else {
      const u32 own = ptx::opaque(fragment_column(ptx::lane(), 0) * kPitch +
                                  fragment_row(ptx::lane(), 0) * u32{sizeof(Value)});
      const u8* staged = buffer + own + fragment_column(0, element) * kPitch + overhang<C>(row);
      return to_float<C.type>(reinterpret_cast<const Value*>(staged)[fragment_row(0, half)]);
    }
  }

 private:
  using Value = Stored<C.type>;
  static constexpr int kPitch = C.pitch(kQueries);

  const Value* corner_;  // the sequence's first query, and the warp's first key
  int keys_;             // from there on
  int queries_;
};

}  // namespace tilewise::tile
