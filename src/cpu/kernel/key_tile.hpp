// The loader: the only code that knows where keys and values lie.
#pragma once

#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Consecutive keys and their values: where they lie, and where their converted copies go.
template <class Scalar>
struct KeyTile {
  int kv_head;
  Range keys;
  Address k[kMaxTileKeys];  // null for a key that must not be read
  Address v[kMaxTileKeys];
  Scalar* k_copy;
  Scalar* v_copy;
  bool in_place;  // the layout made no copies

  [[nodiscard]] RowList key_rows(const core::AttentionProblem& problem, Range part) const {
    return {problem.k, k + (part.begin - keys.begin), part.size(), problem.head_dim};
  }

  [[nodiscard]] RowList value_rows(const core::AttentionProblem& problem, Range part) const {
    return {problem.v, v + (part.begin - keys.begin), part.size(), problem.value_dim};
  }
};

// Fills in the addresses of `tile.keys`, as far as they are `wanted`.
template <class Scalar>
void locate_keys(const core::AttentionProblem& problem, int batch, const core::Sequence& sequence,
                 Range wanted, KeyTile<Scalar>& tile) {
  const auto locate = [&](const core::Strided& tensor, Address* addresses) {
    const Range keys = tile.keys;
    const Address start = address_of(tensor, tensor.index(batch, tile.kv_head, sequence.k_start));
    const i64 step = tensor.row_stride * core::size_of(tensor.type);
    for (int key = keys.begin; key < keys.end; ++key) {
      addresses[key - keys.begin] = wanted.contains(key) ? start + key * step : nullptr;
    }
  };
  locate(problem.k, tile.k);
  locate(problem.v, tile.v);
}

}  // namespace tilewise::cpu::TILEWISE_ISA
