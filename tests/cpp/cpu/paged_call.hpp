// A dense call with its keys and values dealt into pages.
#pragma once

#include <tilewise/paged_attention.hpp>

#include "call.hpp"

namespace tilewise::cpu_test {

struct Paging {
  int page_size = 16;
  unsigned order = 0;  // seeds the pages' order in the pool
  int padding = 0;     // slots before the first key of every other sequence
  bool float8 = false;
  bool batch_invariant = false;
  // For each sequence: the earlier one whose first keys it has too, and how many.
  std::vector<std::pair<int, int>> prefixes = {};
};

// Every slot that no query sees is NaN, and a page of nothing else has the table entry -1.
struct PagedCall {
  explicit PagedCall(Call call, const Paging& paging = {});

  // Draws a tree mask, and gives `dense` the same mask.
  void hide_at_random(int width);

  [[nodiscard]] Output run(const Execution& execution = {.threads = 1}) const;

  // For the reference. It has the keys and values that the pages stand for.
  Call dense;
  Paging paging;
  std::optional<Tensor> k_pages, v_pages, block_table, key_lengths, key_starts;
  std::optional<Tensor> k_scale, v_scale, tree_mask, shared_prefixes;
};

}  // namespace tilewise::cpu_test
