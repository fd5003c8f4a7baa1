#pragma once

#include "cpu/kernel/panel.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// The first level can wait for too few lines at once to keep memory busy.
TILEWISE_INLINE void prefetch_to_second_level(Address line) { __builtin_prefetch(line, 0, 2); }

// Asks for rows that will soon be needed, a few at a time, between micro-kernels. The processor's
// own prefetcher does not follow rows that lie pages apart, and one burst would stall the core.
class Prefetcher {
 public:
  void add(const RowList& rows) {
    if (rows.tensor.column_stride != 1) {
      return;
    }
    const int bytes = rows.columns * core::size_of(rows.tensor.type);
    for (int row = 0; row < rows.count; ++row) {
      if (const Address start = rows.addresses[row]; start != nullptr) {
        queue_[count_++] = {start - bit_cast<std::size_t>(start) % kCacheLine, start + bytes};
      }
    }
  }

  // Rows of scratch memory that follow each other.
  template <class Scalar>
  void add(const Scalar* matrix, Range rows, int columns) {
    for (i64 row = rows.begin; matrix != nullptr && row < rows.end; ++row) {
      const Scalar* start = matrix + row * columns;
      queue_[count_++] = {bit_cast<Address>(start), bit_cast<Address>(start + columns)};
    }
  }

  void spread_over(int steps) { per_step_ = ceil_div(count_, greater(steps, 1)); }

  TILEWISE_INLINE void step() {
    const int end = lesser(next_ + per_step_, count_);
    for (int index = next_; index < end; ++index) {
      const Span span = queue_[index];
      for (Address line = span.begin; line < span.end; line += kCacheLine) {
        prefetch_to_second_level(line);
      }
    }
    next_ = end;
  }

 private:
  struct Span {
    Address begin;
    Address end;
  };

  Span queue_[2 * (kMaxTileKeys + kPanelRows<float>)];  // K and V, Q and O
  int count_ = 0;
  int per_step_ = 0;
  int next_ = 0;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
