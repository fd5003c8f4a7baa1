#include "paging/shared_groups.hpp"

#include <algorithm>
#include <cstdint>

namespace tilewise::paging {
namespace {

constexpr int kKeyTile = 128;  // the GPU shares whole tiles only
constexpr int kLeastKeys = 256;
constexpr std::int64_t kLeastSaving = 4096;

struct Candidate {
  int entry = 0;
  std::span<const int> pages;  // those that its earlier tokens fill
  int branch = 0;              // its page in the column being sorted by; -1 if it has none
};

class Search {
 public:
  Search(std::span<const Candidate> all, int page_size, std::vector<SharedGroups::Group>& groups)
      : all_(all), page_size_(page_size), groups_(groups) {}

  // For members that agree before `column`, adds the best groups and returns the reads saved.
  // NOLINTNEXTLINE(misc-no-recursion): each level has fewer members, and a later column
  std::int64_t choose(std::span<Candidate> members, std::size_t column) {
    column = first_difference(members, column);
    for (Candidate& member : members) {
      member.branch = column < member.pages.size() ? member.pages[column] : -1;
    }
    std::ranges::sort(members, {}, &Candidate::branch);

    const std::size_t earlier_groups = groups_.size();
    std::int64_t saved_apart = 0;
    for (auto begin = members.begin(); begin != members.end();) {
      const auto end = std::find_if(begin, members.end(), [&](const Candidate& member) {
        return member.branch != begin->branch;
      });
      if (begin->branch >= 0 && end - begin > 1) {
        saved_apart += choose({begin, end}, column + 1);
      }
      begin = end;
    }

    const int keys = static_cast<int>(column) * page_size_;
    const std::int64_t saved_together = (std::ssize(members) - 1) * (keys - (keys % kKeyTile));
    if (keys < kLeastKeys || saved_together < saved_apart) {
      return saved_apart;
    }
    const int begin = static_cast<int>(members.data() - all_.data());
    groups_.resize(earlier_groups);
    groups_.push_back({begin, begin + static_cast<int>(members.size()), keys});
    return saved_together;
  }

 private:
  static std::size_t first_difference(std::span<const Candidate> members, std::size_t column) {
    std::span<const int> common = members.front().pages.subspan(column);
    for (const Candidate& member : members.subspan(1)) {
      const std::span<const int> pages = member.pages.subspan(column);
      common = common.first(std::min(common.size(), pages.size()));
      // Most members agree throughout, which std::equal finds out with vector instructions.
      if (!std::equal(common.begin(), common.end(), pages.begin())) {
        common = {common.begin(), std::ranges::mismatch(common, pages).in1};
      }
    }
    return column + common.size();
  }

  std::span<const Candidate> all_;
  int page_size_;
  std::vector<SharedGroups::Group>& groups_;
};

}  // namespace

SharedGroups find_shared_groups(std::span<const Reservation::Entry> entries, int page_size) {
  std::vector<Candidate> candidates;
  std::vector<int> others;
  candidates.reserve(entries.size());
  for (int index = 0; index < std::ssize(entries); ++index) {
    const Reservation::Entry& entry = entries[index];
    if (entry.count == 1 && entry.start >= kLeastKeys) {
      candidates.push_back({index, entry.block_table.first(entry.start / page_size)});
    } else {
      others.push_back(index);
    }
  }
  SharedGroups shared;
  if (candidates.size() < 2 ||
      Search(candidates, page_size, shared.groups).choose(candidates, 0) < kLeastSaving) {
    return {};
  }
  shared.order.reserve(entries.size());
  for (const Candidate& candidate : candidates) {
    shared.order.push_back(candidate.entry);
  }
  shared.order.insert(shared.order.end(), others.begin(), others.end());
  return shared;
}

}  // namespace tilewise::paging
