// Random operations on a ledger, beside plain lists. A number stands for a token's keys and values.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <tilewise/error.hpp>

#include "paging/ledger.hpp"

namespace tilewise::paging {
namespace {

using Tokens = std::vector<Token>;
using Value = std::uint64_t;

// Like real keys, it depends on the namespace and on every token so far.
Value value_after(Value previous, Token token) {
  const Value mixed = (previous + token + 1) * 0x9e3779b97f4a7c15;
  return mixed ^ (mixed >> 29);
}

struct PlainSequence {
  int name_space = 0;
  Tokens tokens = {};  // anonymous ones are negative, and all different
  int written = 0;
  int first_held = 0;
  std::uint64_t reservation = 0;

  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }

  [[nodiscard]] std::vector<Value> values() const {
    std::vector<Value> all;
    Value value = 1000 * static_cast<Value>(name_space);
    for (const Token token : tokens) {
      value = value_after(value, token);
      all.push_back(value);
    }
    return all;
  }
};

struct Tally {
  int hits = 0;
  int hits_inside_pages = 0;
  int copies = 0;
  int refusals = 0;
};

class Model {
 public:
  // In a pool that never evicts, a match must be the longest prefix ever written.
  Model(const Settings& settings, bool evicts)
      : settings_(settings),
        evicts_(evicts),
        ledger_(settings),
        memory_(static_cast<std::size_t>(settings.pages) * settings.page_size) {}

  Tally run(int operations) {
    for (int each = 0; each < operations && !testing::Test::HasFailure(); ++each) {
      act();
      compare();
    }
    while (!sequences_.empty()) {
      free();
    }
    compare();
    expect_every_page_to_come_back();
    return tally_;
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  auto& any_sequence() { return *std::next(sequences_.begin(), below(std::ssize(sequences_))); }

  [[nodiscard]] int first_visible_column(int position) const {
    return std::max<int>(position - settings_.window.value_or(position), 0) / settings_.page_size;
  }

  void act() {
    const int choice = below(100);
    if (sequences_.empty() || choice < 10) {
      add();
    } else if (choice < 28 || sequences_.size() > 8) {
      free();
    } else if (choice < 36) {
      fork();
    } else if (choice < 48) {
      truncate();
    } else if (choice < 56 && !pending_.empty()) {
      std::swap(pending_[below(std::ssize(pending_))], pending_.back());
      finish(pending_.back());
      pending_.pop_back();
    } else {
      append();
    }
  }

  void add() {
    PlainSequence sequence{.name_space = below(2)};
    if (!history_.empty()) {
      const int age = below(std::min<int>(std::ssize(history_), 20));
      sequence.tokens = history_.rbegin()[age].tokens;
      sequence.tokens.resize(std::max(0, sequence.length() - below(4)));
    }
    for (int extra = below(4); extra > 0; --extra) {
      sequence.tokens.push_back(below(2));
    }
    const std::string name_space = std::to_string(sequence.name_space);
    const int expected = ledger_.match(sequence.tokens, name_space);
    const SequenceId id = ledger_.add(sequence.tokens, name_space);
    ASSERT_EQ(ledger_.length(id), expected);
    if (!evicts_) {
      ASSERT_EQ(expected, longest_written_prefix(sequence));
    }
    sequence.tokens.resize(expected);
    sequence.written = expected;
    sequence.first_held = first_visible_column(expected);
    sequences_[id] = sequence;
    tally_.hits += static_cast<int>(expected > 0);
    tally_.hits_inside_pages += static_cast<int>(expected % settings_.page_size > 0);
  }

  [[nodiscard]] int longest_written_prefix(const PlainSequence& wanted) const {
    int longest = 0;
    for (const PlainSequence& old : history_) {
      if (old.name_space == wanted.name_space) {
        const auto end = std::ranges::mismatch(old.tokens, wanted.tokens).in1;
        longest = std::max<int>(longest, end - old.tokens.begin());
      }
    }
    return longest;
  }

  void free() {
    const SequenceId id = any_sequence().first;
    ledger_.free(id);
    sequences_.erase(id);
    EXPECT_THROW(ledger_.free(id), UnknownSequence);
  }

  void fork() {
    const auto& [id, sequence] = any_sequence();
    if (sequence.written < sequence.length()) {
      EXPECT_THROW(ledger_.fork(id), InvalidArgument);
      return;
    }
    PlainSequence& child = sequences_[ledger_.fork(id)] = sequence;
    child.reservation = 0;
  }

  void truncate() {
    auto& [id, sequence] = any_sequence();
    const int length =
        below(4) == 0 ? below(sequence.written + 1) : std::max(0, sequence.written - below(4));
    const int columns = (length + settings_.page_size - 1) / settings_.page_size;
    if (first_visible_column(length) < std::min(sequence.first_held, columns)) {
      EXPECT_THROW(ledger_.truncate(id, length), InvalidArgument);
      return;
    }
    ledger_.truncate(id, length);
    sequence.tokens.resize(length);
    sequence.written = length;
    sequence.first_held = std::min(sequence.first_held, columns);
    sequence.reservation = 0;
  }

  void append() {
    std::vector<Tokens> tokens(sequences_.size());
    std::vector<NewTokens> batch;
    for (const auto& [id, sequence] : sequences_) {
      if (sequence.written == sequence.length() && below(2) == 0) {
        Tokens& own = tokens[batch.size()];
        own.resize(below(3) == 0 ? below(10) : 1);
        std::ranges::generate(own, [&] { return static_cast<Token>(below(4) == 0); });
        batch.push_back({id, own, below(16) == 0 ? below(4) : 0});
      }
    }
    const CacheStats before = ledger_.stats();
    const std::int64_t needed = ledger_.pages_needed(batch);
    if (!ledger_.fits(batch)) {
      const std::size_t nodes = ledger_.index_nodes();
      EXPECT_THROW(ledger_.append(batch), PoolFull);
      EXPECT_EQ(ledger_.stats(), before);
      EXPECT_EQ(ledger_.index_nodes(), nodes);
      ++tally_.refusals;
      return;
    }
    const Reservation reservation = ledger_.append(batch);
    EXPECT_EQ(ledger_.stats().used_pages, before.used_pages + needed);
    make_copies(reservation.copies);
    for (const NewTokens& entry : batch) {
      extend(entry, reservation.number);
    }
    const std::map<int, std::vector<int>> ends = ends_by_page();
    for (const Reservation::Entry& entry : reservation.entries) {
      for (int position = entry.start; position < entry.start + entry.count; ++position) {
        EXPECT_EQ(ends.at(entry.block_table[position / settings_.page_size]).size(), 1U);
      }
    }
    if (below(8) == 0) {
      pending_.push_back(reservation);
    } else {
      finish(reservation);
    }
  }

  void extend(const NewTokens& entry, std::uint64_t reservation) {
    PlainSequence& sequence = sequences_.at(entry.sequence);
    sequence.first_held = std::max(sequence.first_held, first_visible_column(sequence.length()));
    sequence.reservation = reservation;
    sequence.tokens.insert(sequence.tokens.end(), entry.tokens.begin(), entry.tokens.end());
    for (int each = 0; each < entry.anonymous; ++each) {
      sequence.tokens.push_back(--last_anonymous_);
    }
  }

  // A GPU makes them all at once.
  void make_copies(const std::vector<PageCopy>& copies) {
    for (const PageCopy& copy : copies) {
      EXPECT_EQ(std::ranges::count(copies, copy.to, &PageCopy::from), 0);
      std::copy_n(&memory_[copy.from * settings_.page_size], copy.slots,
                  &memory_[copy.to * settings_.page_size]);
      ++tally_.copies;
    }
  }

  void finish(const Reservation& reservation) {
    const bool is_current = ledger_.is_current(reservation);
    std::size_t waiting = 0;
    for (auto& [id, sequence] : sequences_) {
      if (sequence.reservation != reservation.number) {
        continue;
      }
      ++waiting;
      const std::vector<Value> values = sequence.values();
      for (; sequence.written < sequence.length(); ++sequence.written) {
        slot(id, sequence.written) = values[sequence.written];
      }
      Tokens& named = history_.emplace_back(sequence).tokens;
      named.erase(std::ranges::find_if(named, [](Token each) { return each < 0; }), named.end());
    }
    EXPECT_EQ(is_current, waiting == reservation.entries.size());
    ledger_.commit(reservation);
  }

  Value& slot(SequenceId id, int position) {
    const int page = ledger_.block_table(id)[position / settings_.page_size];
    return memory_.at((page * settings_.page_size) + (position % settings_.page_size));
  }

  // For each page, how many slots each holder uses.
  [[nodiscard]] std::map<int, std::vector<int>> ends_by_page() const {
    std::map<int, std::vector<int>> ends;
    for (const auto& [id, sequence] : sequences_) {
      int rest = sequence.length();
      for (const int page : ledger_.block_table(id)) {
        if (page >= 0) {
          ends[page].push_back(std::min(rest, settings_.page_size));
        }
        rest -= settings_.page_size;
      }
    }
    return ends;
  }

  void compare() {
    for (const auto& [id, sequence] : sequences_) {
      ASSERT_EQ(ledger_.length(id), sequence.length());
      ASSERT_EQ(std::ranges::count(ledger_.block_table(id), -1), sequence.first_held);
      const std::vector<Value> values = sequence.values();
      for (int at = sequence.first_held * settings_.page_size; at < sequence.written; ++at) {
        ASSERT_EQ(slot(id, at), values[at]);
      }
    }
    const CacheStats stats = ledger_.stats();
    CacheStats expected{.sequences = std::ssize(sequences_),
                        .pages = settings_.pages,
                        .cached_pages = stats.cached_pages};
    for (const auto& [page, ends] : ends_by_page()) {
      ++expected.used_pages;
      expected.shared_pages += static_cast<int>(ends.size() > 1);
      expected.saved_pages += std::ssize(ends) - 1;
      expected.wasted_slots += settings_.page_size - std::ranges::max(ends);
    }
    expected.free_pages = expected.pages - expected.used_pages - expected.cached_pages;
    ASSERT_EQ(stats, expected);
  }

  // One sequence takes the whole pool, which evicts whatever is cached.
  void expect_every_page_to_come_back() {
    const SequenceId id = ledger_.add();
    ledger_.append({{{.sequence = id, .anonymous = settings_.pages * settings_.page_size}}});
    const std::span<const int> pages = ledger_.block_table(id);
    EXPECT_EQ(std::ssize(std::set(pages.begin(), pages.end())), settings_.pages);
    ledger_.free(id);
    EXPECT_EQ(ledger_.stats(),
              (CacheStats{.pages = settings_.pages, .free_pages = settings_.pages}));
    EXPECT_EQ(ledger_.index_nodes(), 0U);
  }

  Settings settings_;
  bool evicts_;
  Ledger ledger_;
  std::vector<Value> memory_;
  std::map<SequenceId, PlainSequence> sequences_;
  std::vector<PlainSequence> history_;  // all that was ever written and can be named
  std::vector<Reservation> pending_;
  Token last_anonymous_ = 0;
  Tally tally_;
  std::mt19937 random_{2024};  // NOLINT(bugprone-random-generator-seed): failures must repeat
};

void expect_a_small_pool_to_agree(const Settings& settings, int operations) {
  const Tally tally = Model(settings, true).run(operations);
  EXPECT_GT(tally.hits, operations / 200);
  EXPECT_GT(tally.refusals, operations / 1000);
  if (settings.page_size > 1) {
    EXPECT_GT(tally.hits_inside_pages, operations / 200);
    EXPECT_GT(tally.copies, operations / 200);
  }
}

TEST(LedgerModel, SmallPool) { expect_a_small_pool_to_agree({24, 4}, 100'000); }

TEST(LedgerModel, SmallPoolWithAWindow) { expect_a_small_pool_to_agree({16, 4, 6}, 100'000); }

TEST(LedgerModel, OtherPageSizesAndWindows) {
  expect_a_small_pool_to_agree({80, 1}, 5000);
  expect_a_small_pool_to_agree({6, 16}, 5000);
  expect_a_small_pool_to_agree({8, 3, 0}, 5000);
}

TEST(LedgerModel, ConstantHash) {
  expect_a_small_pool_to_agree({.pages = 24, .page_size = 4, .constant_hash = true}, 5000);
}

TEST(LedgerModel, WithoutEvictionEveryMatchIsTheLongest) {
  EXPECT_GT(Model({20'000, 4}, false).run(4000).hits_inside_pages, 100);
  EXPECT_GT(Model({20'000, 5, 7}, false).run(4000).hits_inside_pages, 100);
}

}  // namespace
}  // namespace tilewise::paging
