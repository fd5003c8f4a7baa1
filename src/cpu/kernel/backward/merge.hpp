#pragma once

#include "cpu/kernel/math.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
void merge_row_backward(const core::MergeBackwardProblem& problem, i64 batch, i64 head, i64 row) {
  const int columns = problem.forward.value_dim;
  const auto lse_of = [&](const core::Partial& partial) {
    return read_element<Scalar>(partial.lse, partial.lse.index(batch, head, row));
  };
  const auto read_output = [&](const core::Partial& partial, Scalar* to) {
    const Address address = address_of(partial.out, partial.out.index(batch, head, row));
    read_rows({partial.out, &address, 1, columns}, to, 0);
  };

  alignas(kCacheLine) Scalar gradient[core::kMaxHeadDim];
  Scalar d_lse = 0;
  if (const Scalar lse = lse_of(problem.part); lse == -Math<Scalar>::kInfinity) {
    fill_zero(gradient, padded(columns));
  } else {
    alignas(kCacheLine) Scalar part[core::kMaxHeadDim];
    alignas(kCacheLine) Scalar result[core::kMaxHeadDim];
    read_output(problem.d_result, gradient);
    read_output(problem.part, part);
    read_output(problem.forward.result, result);
    const Scalar weight = Math<Scalar>::exp(lse - lse_of(problem.forward.result));
    Vector<Scalar> dot{};
    for (int at = 0; at < padded(columns); at += kLanes<Scalar>) {
      dot += load(gradient + at) * (load(part + at) - load(result + at));
      store(gradient + at, load(gradient + at) * weight);
    }
    for (int lane = 0; lane < kLanes<Scalar>; ++lane) {
      d_lse += dot[lane];
    }
    d_lse = weight * (d_lse + lse_of(problem.d_result));
  }
  const core::Partial& d_part = problem.d_part;
  write_row(gradient, columns, d_part.out, d_part.out.index(batch, head, row));
  write_element(d_lse, d_part.lse, d_part.lse.index(batch, head, row));
}

template <class Scalar>
void merge_backward(const core::MergeBackwardProblem& problem, i64 first_row, i64 end_row) {
  const core::MergeProblem& sizes = problem.forward;
  for (i64 flat = first_row; flat < end_row; ++flat) {
    merge_row_backward<Scalar>(problem, flat / sizes.heads / sizes.rows, flat % sizes.heads,
                               flat / sizes.heads % sizes.rows);
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
