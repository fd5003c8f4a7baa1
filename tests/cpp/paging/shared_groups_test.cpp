#include "paging/shared_groups.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <vector>

namespace tilewise::paging {
namespace {

constexpr int kPageSize = 128;

class Groups : public testing::Test {
 protected:
  using Found = std::map<std::set<int>, int>;  // members, and their keys

  struct Run {
    int first_page;
    int pages;
  };

  // Sequences that hold the runs, and then a page of their own for the new tokens.
  void add(int sequences, std::initializer_list<Run> runs, int new_tokens = 1) {
    for (int each = 0; each < sequences; ++each) {
      std::vector<int>& table = tables_.emplace_back();
      for (const Run& run : runs) {
        for (int page = 0; page < run.pages; ++page) {
          table.push_back(run.first_page + page);
        }
      }
      const int start = static_cast<int>(table.size()) * kPageSize;
      table.push_back(9000 + static_cast<int>(tables_.size()));
      entries_.push_back({{}, start, new_tokens, table});
    }
  }

  [[nodiscard]] Found found() const {
    const SharedGroups shared = find_shared_groups(entries_, kPageSize);
    Found groups;
    for (const auto& [begin, end, keys] : shared.groups) {
      groups[{shared.order.begin() + begin, shared.order.begin() + end}] = keys;
    }
    EXPECT_EQ(std::set(shared.order.begin(), shared.order.end()).size(),
              groups.empty() ? 0 : entries_.size());
    return groups;
  }

 private:
  std::deque<std::vector<int>> tables_;
  std::vector<Reservation::Entry> entries_;
};

TEST_F(Groups, ALongCommonPrefixBeatsShortBranches) {
  add(2, {{0, 40}, {100, 2}});
  add(2, {{0, 40}, {200, 2}});
  EXPECT_EQ(found(), (Found{{{0, 1, 2, 3}, 40 * kPageSize}}));
}

TEST_F(Groups, LongBranchesBeatAShortCommonPrefix) {
  add(1, {{0, 2}, {100, 40}});
  add(2, {{0, 2}, {200, 30}});
  add(1, {{0, 2}, {100, 40}});
  add(1, {{0, 2}});
  EXPECT_EQ(found(), (Found{{{0, 3}, 42 * kPageSize}, {{1, 2}, 32 * kPageSize}}));
}

TEST_F(Groups, PrefillChunksStayOut) {
  add(1, {{0, 40}}, 5);
  add(2, {{0, 40}});
  EXPECT_EQ(found(), (Found{{{1, 2}, 40 * kPageSize}}));
}

TEST_F(Groups, EqualPagesAfterDifferentOnesAreNoPrefix) {
  add(1, {{100, 1}, {0, 40}});
  add(1, {{200, 1}, {0, 40}});
  EXPECT_EQ(found(), Found{});
}

TEST_F(Groups, ShortPrefixesAndSmallSavingsAreNotWorthAKernel) {
  add(100, {{0, 1}});
  add(3, {{100, 4}});
  EXPECT_EQ(found(), Found{});
}

}  // namespace
}  // namespace tilewise::paging
