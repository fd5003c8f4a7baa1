// Chooses which of a step's sequences read their common first pages together.
#pragma once

#include <span>
#include <vector>

#include "paging/ledger.hpp"

namespace tilewise::paging {

struct SharedGroups {
  struct Group {
    int begin = 0;  // places in `order`
    int end = 0;
    int keys = 0;
  };

  std::vector<int> order = {};  // every entry's index; empty when there is no group
  std::vector<Group> groups = {};
};

// Among the entries with one new token, the disjoint groups that save the most reads of keys; none
// if that is too few to pay for a kernel. No page of the entries may have been given back.
SharedGroups find_shared_groups(std::span<const Reservation::Entry> entries, int page_size);

}  // namespace tilewise::paging
