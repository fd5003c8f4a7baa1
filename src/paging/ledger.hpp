// Which sequence holds which page, and which tokens can be found. Knows nothing of kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <tilewise/sequences.hpp>

#include "core/page_copy.hpp"
#include "paging/page_pool.hpp"
#include "paging/prefix_index.hpp"

namespace tilewise::paging {

struct Settings {
  int pages = 0;
  int page_size = 16;
  std::optional<std::int64_t> window = {};  // how many keys before its own a query sees
  bool constant_hash = false;               // for tests: every key of the index collides
};

using core::PageCopy;

// The outcome of an append. The copies must be made before anything else is written to the pool; no
// page is both a source and a destination.
struct Reservation {
  struct Entry {
    SequenceId sequence = {};
    int start = 0;  // the position of the first new token
    int count = 0;
    std::span<const int> block_table = {};  // valid until the sequence next changes
  };

  std::uint64_t number = 0;
  std::vector<Entry> entries = {};  // in the batch's order
  std::vector<PageCopy> copies = {};
};

// Not thread-safe. A call that throws changes nothing; a bad id throws UnknownSequence.
//
// Between `append` and `commit` a sequence has unwritten tokens: it can only be freed, or truncated
// to a length that drops them all.
class Ledger {
 public:
  explicit Ledger(const Settings& settings);

  [[nodiscard]] const Settings& settings() const { return settings_; }

  // The length that `add` would start with now. To cap a match, pass fewer tokens.
  [[nodiscard]] int match(std::span<const Token> tokens, std::string_view name_space = {}) const;
  // Never fails for want of pages, but cached pages that it takes are no longer `available`.
  SequenceId add(std::span<const Token> tokens = {}, std::string_view name_space = {});
  SequenceId fork(SequenceId id);
  // With a window, throws InvalidArgument if the next token would need a page that was given back.
  // Dropping tokens of the latest append always works.
  void truncate(SequenceId id, int length);
  void free(SequenceId id);

  // Free and cached pages.
  [[nodiscard]] int available() const { return pool_.available(); }
  // By how much `append` would lower `available`; negative if windows give back more than it takes.
  // Never more than the sum over its sequences taken singly, when there is no window.
  [[nodiscard]] std::int64_t pages_needed(std::span<const NewTokens> batch) const;
  [[nodiscard]] bool fits(std::span<const NewTokens> batch) const {
    return pages_needed(batch) <= available();
  }

  // Gives back the pages behind each sequence's window, and reserves slots. Throws PoolFull.
  Reservation append(std::span<const NewTokens> batch);
  // The reserved slots have been written, so their tokens can be found. Skips sequences that were
  // freed or truncated since.
  void commit(const Reservation& reservation);
  // Whether none of its sequences has been appended to, truncated or freed since.
  [[nodiscard]] bool is_current(const Reservation& reservation) const;
  // Rises with each add, fork, truncate, free and append.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }

  [[nodiscard]] int length(SequenceId id) const;
  // -1 for a page that was given back. Valid until the sequence next changes.
  [[nodiscard]] std::span<const int> block_table(SequenceId id) const;
  [[nodiscard]] CacheStats stats() const;
  [[nodiscard]] std::size_t index_nodes() const { return index_.nodes(); }

 private:
  struct Sequence {
    std::vector<int> pages = {};
    int first_held = 0;  // the pages before it were given back
    int length = 0;
    PrefixIndex::Cursor cursor = nullptr;  // after its last token that can be found

    std::uint64_t reservation = 0;  // its latest, unless it was truncated since
    int unwritten = 0;
    std::vector<Token> unindexed = {};  // those of the unwritten tokens that a commit will index
    mutable std::uint64_t last_batch = 0;
  };

  [[nodiscard]] const Sequence& find(SequenceId id) const;
  [[nodiscard]] Sequence& find(SequenceId id);
  [[nodiscard]] const Sequence& find_written(SequenceId id) const;
  SequenceId hold(Sequence sequence);
  void shrink(Sequence& sequence, int length);
  void slide_window(Sequence& sequence);
  void grow(Sequence& sequence, int count);

  [[nodiscard]] std::vector<PrefixIndex::Hit> usable_hits(std::span<const Token> tokens,
                                                          std::string_view name_space) const;
  [[nodiscard]] int columns(int length) const;
  [[nodiscard]] int first_visible_column(int position) const;
  [[nodiscard]] int slots_in(int column, int length) const;

  Settings settings_;
  PrefixIndex index_;
  PagePool pool_;
  std::unordered_map<SequenceId, Sequence> sequences_;
  std::uint64_t changes_ = 0;
  mutable std::uint64_t batches_ = 0;
};

}  // namespace tilewise::paging
