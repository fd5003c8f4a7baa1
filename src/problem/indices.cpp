#include "problem/indices.hpp"

#include "problem/argument.hpp"
#include "problem/block_mask.hpp"

namespace tilewise::problem {
namespace {

using core::i64;

void check_offsets(std::string_view name, const core::IndexArray& offsets, int sequences,
                   std::string_view tensor, int rows) {
  if (offsets[0] != 0) {
    fail(name, " starts at ", offsets[0], "; expected 0");
  }
  for (int index = 1; index <= sequences; ++index) {
    if (offsets[index] < offsets[index - 1]) {
      fail(name, " decreases from ", offsets[index - 1], " to ", offsets[index], " at entry ",
           index, "; expected offsets that never decrease");
    }
  }
  if (offsets[sequences] != rows) {
    fail(name, " ends at ", offsets[sequences], "; expected ", rows, ", the number of rows of ",
         tensor);
  }
}

void check_lengths(const core::AttentionProblem& problem) {
  const core::Batch& batch = problem.batch;
  core::Batch whole = batch;
  whole.key_lengths = {};
  whole.key_starts = {};
  for (int index = 0; index < batch.sequences; ++index) {
    const int keys = whole.sequence(index).keys;
    const i64 length = batch.key_lengths.data == nullptr ? keys : batch.key_lengths[index];
    if (length < 0 || length > keys) {
      fail("key_lengths[", index, "] is ", length, "; expected 0 to ", keys,
           problem.pages.enabled() ? ", the slots in a sequence's pages"
                                   : ", the number of keys in that sequence");
    }
    const i64 start = batch.key_starts.data == nullptr ? 0 : batch.key_starts[index];
    if (start < 0 || start > length) {
      fail("key_starts[", index, "] is ", start, "; expected 0 to ", length,
           ", that sequence's length");
    }
  }
}

// `rows` count a sequence's slots.
void check_pages(const core::Pages& pages, int sequence, core::Range rows) {
  if (!pages.table.given() || rows.size() == 0) {
    return;
  }
  for (int column = rows.begin / pages.size; column <= (rows.end - 1) / pages.size; ++column) {
    const i64 page = pages.table.at(sequence, column);
    if (pages.checked(page) < 0) {
      fail("block_table[", sequence, ", ", column, "] is ", page, "; expected a page from 0 to ",
           pages.count - 1);
    }
  }
}

void check_visible_pages(const core::AttentionProblem& problem) {
  for (int index = 0; index < problem.batch.sequences; ++index) {
    const core::Sequence sequence = problem.batch.sequence(index);
    if (sequence.queries > 0) {
      check_pages(problem.pages, index,
                  {sequence.k_start + problem.band.keys(sequence, 0).begin,
                   sequence.k_start + problem.band.keys(sequence, sequence.queries - 1).end});
    }
  }
}

void check_room(const core::AppendProblem& problem) {
  const core::Batch& batch = problem.batch;
  for (int index = 0; index < batch.sequences; ++index) {
    const int tokens = batch.sequence(index).queries;
    const i64 used = batch.key_lengths[index];
    if (used < 0) {
      fail("key_lengths[", index, "] is ", used, "; expected 0 or more");
    }
    if (used > batch.k_rows - tokens) {
      fail("key_lengths[", index, "] is ", used, ", which leaves no room for ", tokens,
           " new tokens; a sequence's pages have ", batch.k_rows, " slots");
    }
    check_pages(problem.pages, index, {static_cast<int>(used), static_cast<int>(used) + tokens});
  }
}

std::string row_name(const core::Batch& batch, int slab, int row) {
  return "row " + std::to_string(row) +
         (batch.slabs() > 1 ? " of sequence " + std::to_string(slab) : "");
}

void check_position(const core::AppendProblem& problem, int slab, int row, bool is_query) {
  const i64 position = problem.position(slab, row, is_query);
  if (!problem.rotary.covers(position)) {
    fail(problem.positions.given() ? "positions" : "key_lengths", " gives ",
         is_query ? "q's " : "k's ", row_name(problem.batch, slab, row), " the position ", position,
         "; expected 0 to ", problem.rotary.positions - 1, ", a row of rotary_cos");
  }
}

void check_new_row(const core::AppendProblem& problem, int slab, int row) {
  if (problem.slots.given()) {
    const i64 slot = problem.slots.at(slab, row);
    const i64 pool_slots = i64{problem.pages.count} * problem.pages.size;
    if (slot >= pool_slots) {
      fail("slots gives ", row_name(problem.batch, slab, row), " the slot ", slot,
           "; expected less than ", pool_slots, ", the slots in the pool");
    }
    if (slot < 0) {
      return;
    }
  }
  if (problem.rotary.pairs > 0) {
    check_position(problem, slab, row, false);
  }
}

}  // namespace

void check_indices(const core::AttentionProblem& problem) {
  const core::Batch& batch = problem.batch;
  if (batch.packed()) {
    check_offsets("q_offsets", batch.q_offsets, batch.sequences, "q", batch.q_rows);
  }
  if (batch.k_offsets.data != nullptr) {
    check_offsets("k_offsets", batch.k_offsets, batch.sequences, "k", batch.k_rows);
  }
  if (batch.key_lengths.data != nullptr || batch.key_starts.data != nullptr) {
    check_lengths(problem);
  }
  if (problem.pages.enabled()) {
    check_visible_pages(problem);
  }
  if (batch.packed() && problem.blocks.enabled()) {
    check_blocks_cover(problem);
  }
}

void check_indices(const core::AppendProblem& problem) {
  const core::Batch& batch = problem.batch;
  if (batch.packed()) {
    check_offsets("offsets", batch.q_offsets, batch.sequences, "k", batch.q_rows);
  }
  if (batch.key_lengths.data != nullptr) {
    check_room(problem);
  }
  for (int slab = 0; slab < batch.slabs(); ++slab) {
    for (int row = 0; row < batch.q_rows; ++row) {
      check_new_row(problem, slab, row);
    }
    for (int row = 0; row < problem.query_rows; ++row) {
      check_position(problem, slab, row, true);
    }
  }
}

}  // namespace tilewise::problem
