#include "paging/page_pool.hpp"

#include <algorithm>
#include <numeric>

namespace tilewise::paging {

PagePool::PagePool(int pages, int page_size, PrefixIndex& index)
    : page_size_(page_size),
      index_(index),
      ring_(pages),
      pages_(static_cast<std::size_t>(pages) + 1),
      free_(pages) {
  pages_[ring_].older = ring_;
  pages_[ring_].newer = ring_;
  std::iota(free_.rbegin(), free_.rend(), 0);
}

CacheStats PagePool::stats() const {
  const int used = ring_ - available();
  return {.pages = ring_,
          .used_pages = used,
          .cached_pages = cached_,
          .free_pages = std::ssize(free_),
          .shared_pages = shared_,
          .saved_pages = holds_ - used,
          .wasted_slots = empty_slots_};
}

int PagePool::take(int slots) {
  int page = pages_[ring_].newer;
  if (free_.empty()) {
    uncache(page);
    index_.forget(page);
  } else {
    page = free_.back();
    free_.pop_back();
  }
  count(pages_[page], slots, 1);
  return page;
}

void PagePool::hold(int page, int slots) {
  if (holders(page) == 0) {
    uncache(page);
  }
  count(pages_[page], slots, 1);
}

void PagePool::resize(int page, int slots, int new_slots) {
  Page& held = pages_[page];
  if (held.holders == 1 && std::max(slots, new_slots) < page_size_) {  // most steps of decoding
    held.partial_ends.front().slots = new_slots;
    empty_slots_ += slots - new_slots;
    return;
  }
  count(held, slots, -1);
  count(held, new_slots, 1);
}

void PagePool::release(int page, int slots) {
  count(pages_[page], slots, -1);
  if (holders(page) > 0) {
    return;
  }
  if (index_.slots(page) == 0) {
    free_.push_back(page);
    return;
  }
  const int newest = pages_[ring_].older;
  pages_[page].older = newest;
  pages_[page].newer = ring_;
  pages_[newest].newer = page;
  pages_[ring_].older = page;
  ++cached_;
}

int PagePool::empty_slots(const Page& page) const {
  int partial_holders = 0;
  int longest = 0;
  for (const End& end : page.partial_ends) {
    partial_holders += end.holders;
    longest = std::max(longest, end.slots);
  }
  return page.holders > 0 && partial_holders == page.holders ? page_size_ - longest : 0;
}

// Adds or removes one holder, and keeps the totals.
void PagePool::count(Page& page, int slots, int change) {
  empty_slots_ -= empty_slots(page);
  shared_ += static_cast<int>(page.holders + change > 1) - static_cast<int>(page.holders > 1);
  page.holders += change;
  holds_ += change;
  if (slots < page_size_) {
    const auto end = std::ranges::find(page.partial_ends, slots, &End::slots);
    if (end == page.partial_ends.end()) {
      page.partial_ends.push_back({slots, 1});
    } else {
      end->holders += change;
      std::erase_if(page.partial_ends, [](const End& each) { return each.holders == 0; });
    }
  }
  empty_slots_ += empty_slots(page);
}

void PagePool::uncache(int page) {
  pages_[pages_[page].older].newer = pages_[page].newer;
  pages_[pages_[page].newer].older = pages_[page].older;
  --cached_;
}

}  // namespace tilewise::paging
