#include "paging/step_layout.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace tilewise::paging {
namespace {

using Words = std::vector<std::int32_t>;

TEST(StepLayout, KernelsReadTheGroupsAndThePadding) {
  const StepLayout layout = {.sequences = 4, .rows = 4, .tokens = 1, .columns = 3};
  const Words first = {5, 1};
  const Words second = {7};
  const Words third = {5, 2};
  const std::vector<Reservation::Entry> entries = {
      {{}, 4, 1, first}, {{}, 2, 1, second}, {{}, 6, 1, third}};
  Words buffer(layout.bytes(layout.sequences) / sizeof(std::int32_t), 99);
  layout.write(entries, {.order = {2, 0, 1}, .groups = {{0, 2, 4}}}, 4, buffer.data());

  const auto words = [&](std::int64_t start, int count) {
    return Words(&buffer[start], &buffer[start] + count);
  };
  EXPECT_EQ(words(StepLayout::positions(), 4), (Words{4, 2, 6, 0}));
  EXPECT_EQ(words(layout.slots(), 4), (Words{4, 30, 10, -1}));
  EXPECT_EQ(words(layout.lengths(), 4), (Words{5, 3, 7, 0}));
  EXPECT_EQ(words(layout.block_table() + 6, 2), third);

  const core::SharedPrefixes shared = {
      {{&buffer[layout.shared_prefixes()], 1, false}, core::SharedPrefixes::kColumns, 1}};
  core::Sequence decode = {};
  decode.queries = 1;
  decode.keys = 100;
  Words keys;
  Words members;
  Words group_sizes;
  for (int row = 0; row < layout.sequences; ++row) {
    keys.push_back(shared.keys(row, decode));
    members.push_back(shared.member(row, layout.sequences));
    group_sizes.push_back(shared.group(row, layout.sequences).size());
  }
  EXPECT_EQ(keys, (Words{4, 0, 4, 0}));
  EXPECT_EQ(members, (Words{2, 0, 1, 3}));
  EXPECT_EQ(group_sizes, (Words{2, 2, 0, 0}));
}

}  // namespace
}  // namespace tilewise::paging
