// What the kernels of a call would do, as the planners choose them. None of it needs a GPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/problem.hpp"
#include "core/tile_walk.hpp"
#include "cuda/launch/hardware.hpp"

namespace tilewise::cuda {

// The tiles of scores of one kernel, over all sequences and heads.
struct TileAccount {
  int rows = 0;  // 0 for a kernel that has none
  int columns = 0;
  bool rows_are_keys = false;
  int packed_heads = 1;   // that share a tile's rows
  int rows_left_out = 0;  // of the first tile, so that the last is nearly full
  core::i64 full = 0;
  core::i64 masked = 0;  // at the edge of the band or of the sequence
  core::i64 skipped = 0;
  // Of one head: its tiles down and across, and one walk for each `map_step` tiles of rows.
  int down = 0;
  int across = 0;
  int map_step = 1;
  std::vector<core::TileWalk> map = {};
};

struct KernelAccount {
  std::string name;
  std::string job;
  double requested_bytes = 0;  // that multiprocessors load and store, each time that they do
  double distinct_bytes = 0;   // each byte once for its reads, and once for its writes
  double flops = 0;            // of the products over whole tiles
  unsigned blocks = 0;
  unsigned threads = 0;
  int shared_bytes = 0;
  int key_parts = 1;  // the most that one row's keys are cut into
  TileAccount tiles = {};
};

// The sequences are unpacked, and all have k_rows keys.
std::vector<KernelAccount> account_for(const core::AttentionProblem& given,
                                       const Hardware& hardware);
std::vector<KernelAccount> account_for(const core::BackwardProblem& problem,
                                       const Hardware& hardware);

// Each of the sequences has `keys` keys.
std::vector<KernelAccount> account_for_pages(core::AttentionProblem problem, int keys,
                                             const Hardware& hardware);

// That of the first GPU if `architecture` is empty. Throws Unavailable if there is none.
Hardware hardware_for(std::string_view architecture);

}  // namespace tilewise::cuda
