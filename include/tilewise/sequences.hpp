#pragma once

#include <cstdint>
#include <span>

namespace tilewise {

using Token = std::int32_t;

/// Names a sequence of one cache. No value is given out twice in a process.
enum class SequenceId : std::uint64_t {};

/// What one step adds to one sequence: `tokens`, and then `anonymous` more.
struct NewTokens {
  SequenceId sequence = {};
  std::span<const Token> tokens = {};
  /// Tokens with no ids, such as drafts. Neither they nor what follows them can be found later.
  int anonymous = 0;
};

/// `pages` = `used_pages` + `cached_pages` + `free_pages`.
struct CacheStats {
  std::int64_t sequences = 0;
  std::int64_t pages = 0;
  std::int64_t used_pages = 0;    ///< Held by a sequence.
  std::int64_t cached_pages = 0;  ///< Held by none, but findable until they are evicted.
  std::int64_t free_pages = 0;
  std::int64_t shared_pages = 0;  ///< Held by several sequences.
  std::int64_t saved_pages = 0;   ///< How many more would be used if none were shared.
  std::int64_t wasted_slots = 0;  ///< In used pages, past the end of every holder.

  friend bool operator==(const CacheStats&, const CacheStats&) = default;
};

}  // namespace tilewise
