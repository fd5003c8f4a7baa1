// This instruction set's entry points for the backward pass.
#include "cpu/kernel/backward/kernels.hpp"

#include "cpu/kernel/backward/head.hpp"
#include "cpu/kernel/backward/merge.hpp"
#include "cpu/kernel/unpacked.hpp"

#ifdef TILEWISE_BF16_DOT
#include "cpu/kernel/bf16_pairs.hpp"
#endif

namespace tilewise::cpu::TILEWISE_ISA {
namespace {

template <class Scalar>
std::size_t scratch_bytes(const BackwardCall& call) {
  Arena counter;
  const BackwardScratch<Scalar> scratch(call, counter);
  return counter.used();
}

template <class Scalar>
std::size_t sums_bytes(const BackwardCall& call, const core::Sequence& sequence, int shares) {
  Arena counter;
  const HeadSums<Scalar> sums(call, sequence, shares, counter);
  return counter.used();
}

template <class Scalar>
void differentiate(const BackwardCall& call, const HeadTask& task, void* memory) {
  Arena scratch_arena(memory);
  const BackwardScratch<Scalar> scratch(call, scratch_arena);
  Arena sums_arena(task.sums);
  const HeadSums<Scalar> sums(call, call.problem.forward.batch.sequence(task.sequence), task.shares,
                              sums_arena);
#ifdef TILEWISE_BF16_DOT
  if constexpr (std::is_same_v<Scalar, float>) {
    if (call.problem.forward.q.type == core::Element::BFloat16) {
      return HeadBackward<Bf16Pairs>(call, task, scratch, sums).run();
    }
  }
#endif
  HeadBackward<Unpacked<Scalar>>(call, task, scratch, sums).run();
}

template <class Scalar>
void convert_through(const core::Strided& from, i64 from_index, const core::Strided& to,
                     i64 to_index, int columns) {
  alignas(kCacheLine) Scalar piece[kMaxTileKeys];
  for (int first = 0; first < columns; first += kMaxTileKeys) {
    const int count = lesser(columns - first, kMaxTileKeys);
    const Address address = address_of(from, from_index + first * from.column_stride);
    read_rows({from, &address, 1, count}, piece, 0);
    write_row(piece, count, to, to_index + first * to.column_stride);
  }
}

void convert_row(const core::Strided& from, i64 from_index, const core::Strided& to, i64 to_index,
                 int columns) {
  if (to.type == core::Element::Float64) {
    convert_through<double>(from, from_index, to, to_index, columns);
  } else {
    convert_through<float>(from, from_index, to, to_index, columns);
  }
}

}  // namespace

template <class Scalar>
constinit const BackwardKernels Backward<Scalar>::kKernels{
    scratch_bytes<Scalar>, sums_bytes<Scalar>, differentiate<Scalar>, convert_row,
    merge_backward<Scalar>};

template struct Backward<float>;
template struct Backward<double>;

}  // namespace tilewise::cpu::TILEWISE_ISA
