#pragma once

#include <tilewise/paged_cache.hpp>

#include "paging/ledger.hpp"

namespace tilewise {

struct CacheInternals {
  // For a scheduler, which then must be the cache's only user: this bypasses its lock. Appends must
  // still go through the cache, which makes the copies and the tables.
  static paging::Ledger& ledger(const PagedKVCache& cache);
};

}  // namespace tilewise
