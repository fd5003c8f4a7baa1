#include "paging/step_layout.hpp"

#include <algorithm>

namespace tilewise::paging {
namespace {

void write_shared_prefixes(const SharedGroups& shared, std::int32_t* table) {
  using enum core::SharedPrefixes::Column;
  const auto at = [&](std::int64_t row, int column) -> std::int32_t& {
    return table[(row * kColumns) + column];
  };
  for (int place = 0; place < std::ssize(shared.order); ++place) {
    at(place, kMember) = shared.order[place];
  }
  for (const SharedGroups::Group& group : shared.groups) {
    for (int place = group.begin; place < group.end; ++place) {
      at(shared.order[place], kKeys) = group.keys;
      at(place, kGroupBegin) = group.begin;
      at(place, kGroupEnd) = group.end;
    }
  }
}

}  // namespace

void StepLayout::write(std::span<const Reservation::Entry> entries, const SharedGroups& shared,
                       int page_size, std::int32_t* buffer) const {
  std::fill_n(buffer, block_table(), 0);
  std::int32_t* const all_slots = buffer + slots();
  int row = 0;
  for (std::int64_t index = 0; index < std::ssize(entries); ++index) {
    const auto& [sequence, start, count, pages] = entries[index];
    for (int position = start; position < start + count; ++position, ++row) {
      buffer[positions() + row] = position;
      all_slots[row] = (pages[position / page_size] * page_size) + (position % page_size);
    }
    buffer[lengths() + index] = start + count;
    buffer[offsets() + index + 1] = row;
    std::ranges::copy(pages, buffer + block_table() + (index * columns));
  }
  std::fill(all_slots + row, all_slots + rows, -1);

  std::int32_t* const prefixes = buffer + shared_prefixes();
  for (std::int64_t place = std::ssize(shared.order); place < sequences; ++place) {
    prefixes[(place * core::SharedPrefixes::kColumns) + core::SharedPrefixes::kMember] =
        static_cast<std::int32_t>(place);
  }
  write_shared_prefixes(shared, prefixes);
}

}  // namespace tilewise::paging
