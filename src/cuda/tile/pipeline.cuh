// A ring of buffers in shared memory that one warp fills and several warps read.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace tilewise::tile {

template <int kStages>
struct PipelineBarriers {
  ptx::Barrier filled[kStages];
  ptx::Barrier emptied[kStages];

  TILEWISE_INLINE void init(int reading_warps, int writes = 1) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(writes);
      emptied[stage].init(reading_warps);
    }
  }
};

// One warp's place in the ring.
template <int kStages>
class Cursor {
 public:
  TILEWISE_INLINE explicit Cursor(PipelineBarriers<kStages>& barriers) : barriers_(&barriers) {}

  [[nodiscard]] TILEWISE_INLINE int stage() const {
    if constexpr (kPowerOfTwo) {
      return static_cast<int>(count_ % kStages);
    } else {
      return static_cast<int>(count_ / 2);
    }
  }

  TILEWISE_INLINE void advance() {
    if constexpr (kPowerOfTwo) {
      ++count_;
    } else {
      count_ = stage() == kStages - 1 ? lap_parity() ^ 1 : count_ + 2;
    }
  }

  // The writer's side. The first lap finds every stage empty.
  TILEWISE_INLINE void wait_until_empty() { barriers_->emptied[stage()].wait(lap_parity() ^ 1); }
  TILEWISE_INLINE ptx::Barrier& filled() { return barriers_->filled[stage()]; }

  // The readers' side; whole warps call these.
  TILEWISE_INLINE void wait_until_filled() { filled().wait(lap_parity()); }

  // Called on a stage known to be filled, so it returns at once. But it has a branch, and that
  // stops ptxas from hoisting a later wait for a product above the work meant to overlap it.
  TILEWISE_INLINE void hold_back_waits() { wait_until_filled(); }

  TILEWISE_INLINE void release() {
    barriers_->emptied[stage()].arrive_as_warp();
    advance();
  }

  TILEWISE_INLINE void release_if(bool condition) {
    static_assert(kPowerOfTwo);
    barriers_->emptied[stage()].arrive_as_warp(condition);
    count_ += condition ? 1 : 0;
  }

 private:
  static constexpr bool kPowerOfTwo = (kStages & (kStages - 1)) == 0;

  [[nodiscard]] TILEWISE_INLINE core::u32 lap_parity() const {
    return (kPowerOfTwo ? count_ / kStages : count_) % 2;
  }

  PipelineBarriers<kStages>* barriers_;
  core::u32 count_ = 0;  // stages passed; or, to avoid a division, twice the stage plus the parity
};

}  // namespace tilewise::tile
