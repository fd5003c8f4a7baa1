// The producer's warps turn each tile of FP8 values so that its keys are contiguous. Several take
// a share, because each slows the consumer warps on its scheduler and the slowest sets the pace.
//
// An accumulator gives lane t keys 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16, where a product
// expects 4t to 4t + 3. The keys of V are put in the accumulator's order, so P needs no shuffle.
#pragma once

#include "cuda/kernels/sm90/forward_shared.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, class Shared>
class ValueTransposer {
 public:
  TILEWISE_INLINE ValueTransposer(Shared& shared, int warp)
      : shared_(shared),
        warp_(warp),
        loaded_(shared.v_barriers),
        transposed_(shared.transposed_barriers) {}

  // For the warps that load K and V, which may have no share.
  TILEWISE_INLINE void help_with_next_tile() {
    if constexpr (C.is_float8() && C.transposers() == 4) {
      take_next_tile();
    }
  }

  TILEWISE_INLINE void take_next_tile() {
    loaded_.wait_until_filled();
    transposed_.wait_until_empty();
    transpose(shared_.v[loaded_.stage()], shared_.transposed[transposed_.stage()]);
    ptx::fence_async_proxy();
    __syncwarp();
    transposed_.filled().arrive_as_warp();
    transposed_.advance();
    loaded_.release();
  }

 private:
  using u32 = core::u32;

  // The warps take 16 columns each in turn, 64 keys at a time.
  template <class From, class Into>
  TILEWISE_INLINE void transpose(const From& from, Into& into) const {
    static_assert(From::kRows == 64 || From::kRows == 128);
    constexpr u32 kStride = 16 * C.transposers();
    constexpr u32 kRowBytes = tile::kPanelRowBytes;
    // Transposing pairs of bytes leaves a lane with two keys of an even and an odd column. Half the
    // rows of each stored matrix are odd columns, or they would fall into the same banks.
    const u32 lane = ptx::lane();
    const u32 first_pick = lane < 16 ? 0x6420 : 0x7531;
    const u32 second_pick = first_pick ^ 0x1111;
    const u32 own = 16 * (warp_ % C.transposers());
    const u32 source = from.address(lane, own);
    const u32 target = into.address(own + lane % 8 * 2 + (lane / 4 + lane / 8) % 2, lane / 16 * 16);
#pragma unroll
    for (u32 column = 0; column < From::kColumns; column += kStride) {
      if (column + kStride > From::kColumns && column + own >= From::kColumns) {
        break;
      }
      const u32 keys = (source ^ column % kRowBytes) + column / kRowBytes * From::kPanelBytes;
#pragma unroll
      for (u32 first = 0; first < From::kRows; first += 64) {
        u32 loaded[2][4];
        ptx::load_matrices_transposed(loaded[0], keys + first * kRowBytes);
        ptx::load_matrices_transposed(loaded[1], keys + (first + 32) * kRowBytes);
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
          const u32* four = loaded[half];
          const u32 turned[4] = {__byte_perm(four[0], four[1], first_pick),
                                 __byte_perm(four[0], four[1], second_pick),
                                 __byte_perm(four[2], four[3], first_pick),
                                 __byte_perm(four[2], four[3], second_pick)};
          ptx::store_matrices((target ^ (first + 32 * half)) + column * kRowBytes, turned);
        }
      }
    }
  }

  Shared& shared_;
  const int warp_;
  tile::Cursor<C.stages> loaded_;
  tile::Cursor<C.kTransposedStages> transposed_;
};

}  // namespace tilewise::kernels::sm90
