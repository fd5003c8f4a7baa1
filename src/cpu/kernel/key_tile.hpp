// The loader: the only code that knows where keys and values lie.
#pragma once

#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// The addresses of consecutive keys and their values; null for those that must not be read.
struct KeyTile {
  Range keys;
  Address k[kMaxTileKeys];
  Address v[kMaxTileKeys];

  [[nodiscard]] TILEWISE_INLINE RowList key_rows(const core::AttentionProblem& problem) const {
    return {problem.k, k, keys.size(), problem.head_dim};
  }

  [[nodiscard]] TILEWISE_INLINE RowList value_rows(const core::AttentionProblem& problem) const {
    return {problem.v, v, keys.size(), problem.value_dim};
  }
};

// Fills in the addresses of `tile.keys`, as far as they are `wanted`.
inline void locate_keys(const core::AttentionProblem& problem, const Block& block,
                        const core::Sequence& sequence, Range wanted, KeyTile& tile) {
  const auto locate = [&](const core::Strided& tensor, Address* addresses) {
    const Range keys = tile.keys;
    const Address start =
        address_of(tensor, tensor.index(block.sequence, block.kv_head, sequence.k_start));
    const i64 step = tensor.row_stride * core::size_of(tensor.type);
    for (int key = keys.begin; key < keys.end; ++key) {
      addresses[key - keys.begin] = wanted.contains(key) ? start + key * step : nullptr;
    }
  };
  locate(problem.k, tile.k);
  locate(problem.v, tile.v);
}

// Asks for the next tile a few rows at a time, between micro-kernels. The processor's own
// prefetcher does not follow rows that lie pages apart, and one burst would stall the core.
class Prefetcher {
 public:
  Prefetcher(const core::AttentionProblem& problem, const KeyTile& tile, int steps)
      : tile_(tile),
        count_(tile.keys.size()),
        per_step_(ceil_div(count_, greater(steps, 1))),
        k_bytes_(adjacent_bytes(problem.k, problem.head_dim)),
        v_bytes_(adjacent_bytes(problem.v, problem.value_dim)) {}

  TILEWISE_INLINE void step() {
    for (const int end = lesser(next_ + per_step_, count_); next_ < end; ++next_) {
      if (tile_.k[next_] != nullptr) {
        fetch(tile_.k[next_], k_bytes_);
        fetch(tile_.v[next_], v_bytes_);
      }
    }
  }

 private:
  static int adjacent_bytes(const core::Strided& tensor, int columns) {
    return tensor.column_stride == 1 ? columns * core::size_of(tensor.type) : 0;
  }

  TILEWISE_INLINE static void fetch(Address row, int bytes) {
    constexpr int kSecondLevel = 2;
    for (int offset = 0; offset < bytes; offset += kCacheLine) {
      __builtin_prefetch(row + offset, 0, kSecondLevel);
    }
  }

  const KeyTile& tile_;
  int count_;
  int per_step_;
  int k_bytes_;
  int v_bytes_;
  int next_ = 0;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
