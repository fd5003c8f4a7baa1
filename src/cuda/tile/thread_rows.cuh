#pragma once

#include "core/batch.hpp"

namespace tilewise::tile {

// The two rows of a tile of scores that a thread holds: queries, or keys if it is transposed.
// A row that does not exist repeats the last one that does.
struct ThreadRows {
  int batch;
  core::Sequence sequence;
  int head[2];
  int index[2];  // from the sequence's start
  bool exists[2];
};

}  // namespace tilewise::tile
