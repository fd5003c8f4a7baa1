// What the random test cannot judge: which pages are evicted, and what errors say.
#include "paging/ledger.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include <tilewise/error.hpp>

#include "support/errors.hpp"

namespace tilewise::paging {
namespace {

using test::throws;
using Tokens = std::vector<Token>;

Tokens counting(Token first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

void write(Ledger& ledger, SequenceId id, const Tokens& tokens) {
  ledger.commit(ledger.append({{{id, tokens}}}));
}

SequenceId computed(Ledger& ledger, const Tokens& tokens) {
  const SequenceId id = ledger.add();
  write(ledger, id, tokens);
  return id;
}

TEST(Ledger, EvictsTheLeastRecentlyUsedPrefixFromItsEnd) {
  Ledger ledger({.pages = 4, .page_size = 2});
  const Tokens first = counting(0, 4);
  const Tokens second = counting(10, 4);
  ledger.free(computed(ledger, first));
  ledger.free(computed(ledger, second));
  ledger.free(ledger.add(first));

  computed(ledger, {20});
  EXPECT_EQ(ledger.match(second), 2);
  computed(ledger, {21});
  EXPECT_EQ(ledger.match(second), 0);
  EXPECT_EQ(ledger.match(first), 4);
}

TEST(Ledger, APrefixComputedTwiceOutlivesEitherCopy) {
  Ledger ledger({.pages = 5, .page_size = 2});
  const SequenceId shorter = computed(ledger, counting(0, 4));
  computed(ledger, counting(0, 6));
  ledger.free(shorter);
  computed(ledger, counting(10, 4));
  EXPECT_EQ(ledger.match(counting(0, 6)), 6);
}

TEST(Ledger, TruncatingAndAppendingKeepsTheCachedTailIfThereIsRoom) {
  for (const int pages : {1, 2}) {
    Ledger ledger({.pages = pages, .page_size = 4});
    const SequenceId id = computed(ledger, {1, 2, 3});
    ledger.truncate(id, 1);
    write(ledger, id, {7});
    EXPECT_EQ(ledger.match(Tokens{1, 2, 3}), pages == 2 ? 3 : 1);
    EXPECT_EQ(ledger.match(Tokens{1, 7, 3}), 2);
  }
}

TEST(Ledger, AWindowRunsForEverInAFewPagesAndItsEndCanStillBeFound) {
  Ledger ledger({.pages = 3, .page_size = 4, .window = 8});
  const SequenceId id = ledger.add();
  for (Token token = 0; token < 102; ++token) {
    write(ledger, id, {token});
  }
  EXPECT_EQ(ledger.match(counting(0, 200)), 102);
  EXPECT_EQ(ledger.match(counting(0, 100)), 100);
  EXPECT_EQ(ledger.match(counting(0, 99)), 0);
  EXPECT_TRUE(throws<InvalidArgument>([&] { ledger.truncate(id, 99); }, {"given back", "100"}));
}

TEST(Ledger, ErrorsNameTheirCause) {
  Ledger ledger({.pages = 2, .page_size = 4});
  Ledger other({.pages = 2, .page_size = 4});
  const SequenceId id = ledger.add();
  const NewTokens three{.sequence = id, .anonymous = 3};
  EXPECT_TRUE(throws<UnknownSequence>([&] { ledger.fork(other.add()); }, {"not in this cache"}));
  EXPECT_TRUE(throws<InvalidArgument>([&] { ledger.append({{three, three}}); }, {"twice"}));
  EXPECT_TRUE(throws<InvalidArgument>([&] { ledger.append({{{id, {}, -1}}}); }, {"-1"}));
  EXPECT_TRUE(throws<PoolFull>([&] { ledger.append({{{id, {}, 9}}}); }, {"needs 3", "2 of 2"}));
  ledger.append({{three}});
  EXPECT_TRUE(throws<InvalidArgument>([&] { ledger.append({{three}}); }, {"unfinished"}));
  EXPECT_TRUE(throws<InvalidArgument>([&] { ledger.truncate(id, 1); }, {"from 0 to 0"}));
}

}  // namespace
}  // namespace tilewise::paging
