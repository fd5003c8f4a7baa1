#include "problem/lengths.hpp"

#include "problem/argument.hpp"

namespace tilewise::problem {
namespace {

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

}  // namespace

void check_lengths(const core::Batch& batch) {
  if (batch.packed()) {
    check_offsets("q_offsets", batch.q_offsets, batch.sequences, "q", batch.q_rows);
    check_offsets("k_offsets", batch.k_offsets, batch.sequences, "k", batch.k_rows);
  }
  if (batch.key_lengths.data == nullptr) {
    return;
  }
  core::Batch whole = batch;
  whole.key_lengths = {};
  for (int index = 0; index < batch.sequences; ++index) {
    const int keys = whole.sequence(index).keys;
    if (batch.key_lengths[index] < 0 || batch.key_lengths[index] > keys) {
      fail("key_lengths[", index, "] is ", batch.key_lengths[index], "; expected 0 to ", keys,
           ", the number of keys in that sequence");
    }
  }
}

}  // namespace tilewise::problem
