// One row's guard bits in the state. See core/guard_bits.hpp.
#pragma once

#include "core/guard_bits.hpp"
#include "cpu/kernel/half.hpp"
#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Calls visit(address in the state, the same word in `bytes`) for the row that starts at `index`.
template <class Visitor>
TILEWISE_INLINE void for_each_guard_word(const core::AttentionProblem& problem, i64 index,
                                         u8* bytes, const Visitor& visit) {
  const i64 words = core::state_words(problem.out.type, problem.value_dim);
  const i64 step = problem.state.column_stride * i64{sizeof(u32)};
  std::byte* const row = address_of(problem.state, index);
  for (i64 word = core::kStatisticsWords; word < words; ++word, bytes += sizeof(u32)) {
    visit(row + word * step, bytes);
  }
}

// The row's guard bytes, where they lie if they are neighbours there, and else in `spare`. A vector
// that is loaded from several stores must wait until they have all reached the cache.
TILEWISE_INLINE u8* guard_bytes(const core::AttentionProblem& problem, i64 index, u8* spare) {
  return problem.state.column_stride == 1
             ? reinterpret_cast<u8*>(address_of(problem.state, index + core::kStatisticsWords))
             : spare;
}

// `outputs` is padded, and not yet rounded.
TILEWISE_INLINE void write_guard_bits(const float* outputs, const core::AttentionProblem& problem,
                                      i64 index) {
  u8 bytes[core::kMaxHeadDim + core::kGuardGroupColumns];
  const int shift = core::guard_shift(problem.out.type);
  for (int column = 0; column < problem.value_dim; column += kColumnStep) {
    const Words guards = load_as<Words>(outputs + column) >> shift & core::kGuardMask;
    store(bytes + column, __builtin_convertvector(__builtin_convertvector(guards, Halves), Bytes));
  }
  fill_zero(bytes + problem.value_dim, core::kGuardGroupColumns);
  for_each_guard_word(problem, index, bytes,
                      [](std::byte* word, const u8* own) { store(word, load_as<u32>(own)); });
}

// What rounding took from sum(dO * O) of one row, still to be summed over the lanes. Both rows are
// padded with zeros.
TILEWISE_INLINE Floats lost_from_dot(const float* outputs, const float* d_out,
                                     const core::AttentionProblem& problem, i64 index) {
  u8 gathered[core::kMaxHeadDim];
  const u8* const bytes = guard_bytes(problem, index, gathered);
  if (bytes == gathered) {
    for_each_guard_word(problem, index, gathered,
                        [](const std::byte* word, u8* own) { store(own, load_as<u32>(word)); });
  }
  Floats sums{};
  for (int column = 0; column < problem.value_dim; column += kColumnStep) {
    const auto rounded = load_as<Words>(outputs + column);
    const Words guards = extend(__builtin_convertvector(load_as<Bytes>(bytes + column), Halves));
    const Words whole = core::with_guard_bits(rounded, guards, problem.out.type);
    const Floats lost =
        (bit_cast<Floats>(whole) - bit_cast<Floats>(rounded)) * load(d_out + column);
    sums += whole != rounded ? lost : Floats{};
  }
  return sums;
}

}  // namespace tilewise::cpu::TILEWISE_ISA
