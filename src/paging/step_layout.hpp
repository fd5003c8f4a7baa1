// The tables of one step, as 32-bit integers in one buffer.
#pragma once

#include <cstdint>
#include <span>

#include "core/pages.hpp"
#include "paging/ledger.hpp"
#include "paging/shared_groups.hpp"

namespace tilewise::paging {

struct StepLayout {
  int sequences = 0;  // padding included
  int rows = 0;
  int tokens = 0;   // of each sequence; 0 when offsets say
  int columns = 0;  // of the block table

  // Where each table starts. The block table is last, so that its unused end need not be uploaded.
  [[nodiscard]] static std::int64_t positions() { return 0; }
  [[nodiscard]] std::int64_t slots() const { return after(positions(), rows); }
  [[nodiscard]] std::int64_t lengths() const { return after(slots(), rows); }
  [[nodiscard]] std::int64_t offsets() const { return after(lengths(), sequences); }
  [[nodiscard]] std::int64_t shared_prefixes() const { return after(offsets(), sequences + 1); }
  [[nodiscard]] std::int64_t block_table() const {
    return after(shared_prefixes(), std::int64_t{sequences} * core::SharedPrefixes::kColumns);
  }
  // How much of the buffer a batch of that many sequences uses.
  [[nodiscard]] std::size_t bytes(std::int64_t used_sequences) const {
    return (block_table() + (used_sequences * columns)) * sizeof(std::int32_t);
  }

  // Leaves alone the entries of the block table that lie past a sequence's pages.
  void write(std::span<const Reservation::Entry> entries, const SharedGroups& shared, int page_size,
             std::int32_t* buffer) const;

 private:
  [[nodiscard]] static std::int64_t after(std::int64_t start, std::int64_t size) {
    return start + core::round_up<std::int64_t>(size, 4);
  }
};

}  // namespace tilewise::paging
