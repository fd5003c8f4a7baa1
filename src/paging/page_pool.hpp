// Counts each page's holders, and hands out the pages that have none.
#pragma once

#include <vector>

#include <tilewise/sequences.hpp>

#include "paging/prefix_index.hpp"

namespace tilewise::paging {

// A holder uses a page's first `slots` slots, at least one.
class PagePool {
 public:
  PagePool(int pages, int page_size, PrefixIndex& index);

  [[nodiscard]] int available() const { return static_cast<int>(free_.size()) + cached_; }
  [[nodiscard]] int holders(int page) const { return pages_[page].holders; }
  [[nodiscard]] CacheStats stats() const;

  // A free page, or else the one cached longest ago. One must be available.
  [[nodiscard]] int take(int slots);
  // A page that is used or cached.
  void hold(int page, int slots);
  void resize(int page, int slots, int new_slots);
  // With its last holder gone, a page is cached if the index can find it, and free if not.
  void release(int page, int slots);

 private:
  struct End {
    int slots = 0;
    int holders = 0;
  };

  struct Page {
    int holders = 0;
    int older = 0;  // neighbours in the ring of cached pages
    int newer = 0;
    std::vector<End> partial_ends;  // of the holders that do not use every slot
  };

  [[nodiscard]] int empty_slots(const Page& page) const;
  void count(Page& page, int slots, int change);
  void uncache(int page);

  int page_size_;
  PrefixIndex& index_;
  int ring_;  // the element of `pages_` that is no page, between the newest and the oldest
  std::vector<Page> pages_;
  std::vector<int> free_;
  int cached_ = 0;
  int shared_ = 0;
  std::int64_t holds_ = 0;
  std::int64_t empty_slots_ = 0;
};

}  // namespace tilewise::paging
