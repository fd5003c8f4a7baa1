// The tile-level load of a dense bias or mask. Each warp copies its own 16 rows one tile ahead,
// so this needs no barrier and no producer, and the rows of a tile may belong to different heads.
#pragma once

#include "cuda/tile/elements.cuh"
#include "cuda/tile/operand_config.hpp"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

template <OperandConfig C, int kKeys>
class OperandReader {
 public:
  using Value = Stored<C.type>;

  // `first_keys` point at the sequence's first key in this thread's two rows.
  TILEWISE_INLINE void begin(const Value* const (&first_keys)[2], i64 key_stride, int keys) {
    rows_[0] = first_keys[0];
    rows_[1] = first_keys[C.one_row ? 0 : 1];
    key_stride_ = key_stride;
    keys_ = keys;
  }

  TILEWISE_INLINE void fetch(u8* buffer, int first_key) const {
    if constexpr (C.path != OperandPath::Direct) {
      constexpr int kLanes = C.one_row ? 32 : 4;
      constexpr int kBytes = kKeys * kSize + (C.path == OperandPath::Aligned ? 0 : 16);
      const int lane_offset = ptx::lane() % kLanes * 16;
      const int present = core::lesser(keys_ - first_key, kKeys) * kSize;
      __syncwarp();
#pragma unroll
      for (int half = 0; half < (C.one_row ? 1 : 2); ++half) {
        const u8* source = reinterpret_cast<const u8*>(rows_[half] + first_key) - overhang(half);
        const u32 destination = ptx::shared_address(row_in(buffer, half));
        const int end = present > 0 ? present + overhang(half) : 0;
#pragma unroll
        for (int pass = 0; pass < kBytes; pass += kLanes * 16) {
          const int offset = pass + lane_offset;
          if (pass + kLanes * 16 <= kBytes || offset < kBytes) {
            ptx::copy_async<16>(destination + offset, source + offset,
                                core::clamped(end - offset, 0, 16));
          }
        }
      }
    }
  }

  TILEWISE_INLINE void await() const {
    if constexpr (C.path != OperandPath::Direct) {
      ptx::wait_for_async_copies();
      __syncwarp();
    }
  }

  [[nodiscard]] TILEWISE_INLINE float read(const u8* buffer, int first_key, int half,
                                           int element) const {
    const int column = fragment_column(ptx::lane(), element);
    if constexpr (C.path == OperandPath::Direct) {
      const int key = first_key + column;
      return key < keys_ ? to_float<C.type>(__ldg(rows_[half] + key * key_stride_)) : 0.0F;
    } else if constexpr (C.path == OperandPath::Aligned && kSize == 2) {
      const u32 pair = reinterpret_cast<const u32*>(row_in(buffer, half))[element / 2 * 4 +
                                                                          ptx::lane() % 4];
      if constexpr (C.type == Element::BFloat16) {
        return __uint_as_float(element % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
      } else {
        return to_float<C.type>(static_cast<u16>(pair >> (element % 2 * 16)));
      }
    } else {
      return to_float<C.type>(
          reinterpret_cast<const Value*>(row_in(buffer, half) + overhang(half))[column]);
    }
  }

 private:
  static constexpr int kSize = sizeof(Value);

  // Copies start on 16 bytes, so they bring this many bytes from before the tile.
  [[nodiscard]] TILEWISE_INLINE int overhang(int half) const {
    return C.path == OperandPath::Aligned ? 0 : static_cast<int>(reinterpret_cast<u64>(rows_[half]) % 16);
  }

  template <class Byte>
  TILEWISE_INLINE static Byte* row_in(Byte* buffer, int half) {
    constexpr int kPitch = C.row_pitch(kKeys);
    return C.one_row ? buffer : buffer + fragment_row(ptx::lane(), half) * kPitch;
  }

  const Value* rows_[2];
  i64 key_stride_;
  int keys_;
};

}  // namespace tilewise::tile
