#pragma once

#include "cpu/kernel/results.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
void merge(const core::MergeProblem& problem, const core::Partial* parts, int part_count,
           i64 first_row, i64 end_row) {
  for (i64 flat = first_row; flat < end_row; ++flat) {
    const i64 head = flat % problem.heads;
    const i64 row = flat / problem.heads % problem.rows;
    const i64 batch = flat / problem.heads / problem.rows;

    Scalar lse[core::kMaxMergedParts];
    Statistics<Scalar> total;
    for (int part = 0; part < part_count; ++part) {
      lse[part] = read_element<Scalar>(parts[part].lse, parts[part].lse.index(batch, head, row));
      total.add({lse[part], 1});
    }

    RowSum<Scalar> output(problem.value_dim);
    for (int part = 0; part < part_count; ++part) {
      if (lse[part] != -Math<Scalar>::kInfinity) {
        const core::Strided& out = parts[part].out;
        const Address address = address_of(out, out.index(batch, head, row));
        alignas(kCacheLine) Scalar values[core::kMaxHeadDim];
        read_rows({out, &address, 1, problem.value_dim}, values, 0);
        output.add(values, total.weight(lse[part]));
      }
    }
    const core::Partial& result = problem.result;
    output.write(result.out, result.out.index(batch, head, row));
    write_element(total.lse(), result.lse, result.lse.index(batch, head, row));
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
