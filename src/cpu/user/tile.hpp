// The boundary between the library and a user's compiled hooks.
#pragma once

#include "core/base.hpp"

namespace tilewise::cpu {

// Scores, or their gradients, key after key and `width` to a key: a whole number of vectors.
struct UserTile {
  const core::u64* words;  // the parameter block
  void* values;
  const void* scores;  // for `pass_back`: what `transform` was given
  const int* heads;    // these two by row
  const int* queries;
  int batch;
  int rows;  // the rest of the width repeats the last
  int width;
  int first_key;
  int keys;
  int last_key;  // of the sequence; the tile may go on past it
};

struct UserHooks {
  void (*transform)(const UserTile& tile);
  void (*hide)(const UserTile& tile);
  void (*pass_back)(const UserTile& tile);
  void (*pass_back_and_add)(const UserTile& tile);
};

}  // namespace tilewise::cpu
