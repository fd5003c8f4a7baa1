// This instruction set's entry points.
#include "cpu/kernel/backward/kernels.hpp"
#include "cpu/kernel/merge.hpp"
#include "cpu/kernel/narrow_forward.hpp"
#include "cpu/kernel/wide_forward.hpp"

#ifdef TILEWISE_BF16_DOT
#include "cpu/kernel/bf16_pairs.hpp"
#endif

namespace tilewise::cpu::TILEWISE_ISA {
namespace {

template <class Scalar>
std::size_t scratch_bytes(const core::AttentionProblem& problem, const Tiling& tiling) {
  Arena counter;
  const Scratch<Scalar> scratch(problem, tiling, counter);
  return counter.used();
}

template <class Scalar>
void attend(const ForwardCall& call, const Block& block, void* memory) {
  Arena arena(memory);
  const Scratch<Scalar> scratch(call.problem, call.tiling, arena);
  // Only a whole job goes narrow, so that block sizes do not decide how a row is summed.
  const auto is_narrow = [&](int most_panels) {
    return call.tiling.narrow && block.first_row == 0 &&
           block.rows <= most_panels * kNarrowPanelRows<Scalar>;
  };
#ifdef TILEWISE_BF16_DOT
  // Only the wide layout has the dot product for values too.
  if constexpr (std::is_same_v<Scalar, float>) {
    if (call.problem.k.type == core::Element::BFloat16 && !call.problem.batch_invariant &&
        !is_narrow(1)) {
      return WideForward<Bf16Pairs>(call, block, scratch).run();
    }
  }
#endif
  if (is_narrow(kMostNarrowPanels)) {
    return NarrowForward<Scalar>(call, block, scratch).run();
  }
  WideForward<Unpacked<Scalar>>(call, block, scratch).run();
}

template <class Scalar>
void join_parts(const ForwardCall& call, const Block& block) {
  const Variant<Scalar> variant(call.problem.features);
  const Results<Scalar> results(call, variant);
  for (int kv_head = block.kv_heads.begin; kv_head < block.kv_heads.end; ++kv_head) {
    RowCursor cursor(call.problem, block.readers, kv_head, block.first_row);
    for (int row = 0; row < block.rows; ++row, cursor.advance()) {
      results.join_parts(cursor.place());
    }
  }
}

template <class Scalar>
constexpr Kernels kKernels{
    kPanelRows<Scalar>, scratch_bytes<Scalar>, Results<Scalar>::record_bytes, attend<Scalar>,
    join_parts<Scalar>, merge<Scalar>,         &Backward<Scalar>::kKernels};

}  // namespace

extern constinit const KernelTable kTable{kKernels<float>, kKernels<double>};

}  // namespace tilewise::cpu::TILEWISE_ISA
