// Hopper's products of 64 rows, which a warpgroup starts and later awaits.
#pragma once

#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// Starts result = a * transpose(b's rows from `first_row` on). It is ready after `await`.
template <int kRows, class A, class B>
TILEWISE_INLINE void start_product_transposed(Accumulator<kRows>& result, const A& a, const B& b,
                                              int first_row = 0) {
  static_assert(A::kColumns == B::kColumns);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < B::kRowBytes / kStepBytes; ++step) {
    ptx::Wgmma<kRows>::template issue<B::kType, false, false>(
        result.values, a.column_step(step), b.column_step(step, first_row), step > 0);
  }
  ptx::wgmma_commit();
}

// The same for all of b's rows, where a's first columns are also `held` in registers. Those are not
// read from shared memory, whose bandwidth a narrow product would use up.
template <int kRows, Element kType, int kHeld, class A, class B>
TILEWISE_INLINE void start_product_transposed(Accumulator<kRows>& result,
                                              const RegisterTile<kType, kHeld>& held, const A& a,
                                              const B& b) {
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < B::kColumns / kStep; ++step) {
    const auto issue = [&](const auto& left) {
      ptx::Wgmma<kRows>::template issue<kType, false, false>(result.values, left.column_step(step),
                                                             b.column_step(step), step > 0);
    };
    step < kHeld / kStep ? issue(held) : issue(a);
  }
  ptx::wgmma_commit();
}

// Starts result += a * b.
template <class A, class B>
TILEWISE_INLINE void start_adding_product(Accumulator<B::kColumns>& result, const A& a,
                                          const B& b) {
  static_assert(A::kColumns == B::kRows);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < B::kRows / kStep; ++step) {
    ptx::Wgmma<B::kColumns>::template issue<B::kType, false, true>(
        result.values, a.column_step(step), b.row_step(step), true);
  }
  ptx::wgmma_commit();
}

// Starts result = the sum over kCount pairs of tiles of transpose(a panel of a) * a panel of b.
template <int kCount, int kColumns, class A, class B>
TILEWISE_INLINE void start_product_of_panels(Accumulator<kColumns>& result, const A* a, int a_panel,
                                             const B* b, int b_panel) {
  constexpr int kSteps = B::kRows / kStep;
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kCount * kSteps; ++step) {
    ptx::Wgmma<kColumns>::template issue<B::kType, true, true>(
        result.values, a->row_step(step % kSteps, a_panel).plus(step / kSteps * sizeof(A)),
        b->row_step(step % kSteps, b_panel).plus(step / kSteps * sizeof(B)), step > 0);
  }
  ptx::wgmma_commit();
}

// Waits for a product, while the kLater products started after it may still run.
template <int kLater, int kColumns>
TILEWISE_INLINE void await(Accumulator<kColumns>& result) {
  ptx::wgmma_wait<kLater>();
  result.pin();
}

}  // namespace tilewise::tile
