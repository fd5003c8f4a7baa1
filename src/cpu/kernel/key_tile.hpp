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

  [[nodiscard]] RowList key_rows(const core::AttentionProblem& problem, Range part) const {
    return {problem.k, k + (part.begin - keys.begin), part.size(), problem.head_dim};
  }

  [[nodiscard]] RowList value_rows(const core::AttentionProblem& problem, Range part) const {
    return {problem.v, v + (part.begin - keys.begin), part.size(), problem.value_dim};
  }
};

// Fills in the addresses of `tile.keys`, as far as they are `wanted`. Without pages, a sequence is
// one long page.
template <class Scalar>
void locate_keys(const core::AttentionProblem& problem, int batch, const core::Sequence& sequence,
                 Range wanted, KeyTile<Scalar>& tile) {
  const Range keys = tile.keys;
  const int end = lesser(keys.end, wanted.end);
  const int page_size = problem.pages.enabled() ? problem.pages.size : problem.batch.k_rows;
  for (int at = 0; at < keys.size(); ++at) {
    tile.k[at] = tile.v[at] = nullptr;
  }
  for (int key = greater(keys.begin, wanted.begin), count = 0; key < end; key += count) {
    const int row = sequence.k_start + key;
    const core::Slot slot =
        problem.pages.enabled() ? problem.pages.slot(batch, row) : core::Slot{batch, row};
    count = lesser(end - key, page_size - slot.offset);
    const auto locate = [&](const core::Strided& tensor, Address* addresses) {
      const Address start = address_of(tensor, tensor.index(slot.page, tile.kv_head, slot.offset));
      const i64 step = tensor.row_stride * core::size_of(tensor.type);
      for (int at = 0; at < count; ++at) {
        addresses[key - keys.begin + at] = start + at * step;
      }
    };
    if (slot.exists()) {
      locate(problem.k, tile.k);
      locate(problem.v, tile.v);
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
