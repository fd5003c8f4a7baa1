// Cuts the keys of a paged batch into equal shares, one for each team of workers. A team has a
// worker for each KV head, so the heads of a page are read at the same time. Tested on the host.
#pragma once

#include "core/problem.hpp"
#include "core/tile_walk.hpp"

namespace tilewise::kernels {

// What attends to a sequence. Only the GPU knows the lengths, so it decides.
enum class Route : core::u8 {
  Decode,  // the decode kernel, in shares
  Shares,  // the forward kernel, in shares
  Tiles,   // the forward kernel, which takes each tile of rows whole
};

struct Routes {
  int decode_queries = 0;  // the most that each of the first two routes takes
  int shares_queries = 0;
  int prefix_unit = 1;      // a shared prefix is cut down to a multiple of this many keys
  int fewest_cut_keys = 0;  // a shorter prefill is not worth cutting beside the rest of the batch

  [[nodiscard]] TILEWISE_INLINE Route of(const core::Sequence& sequence) const {
    const bool is_cut = sequence.queries <= shares_queries &&
                        (sequence.queries <= 1 || sequence.keys >= fewest_cut_keys);
    return sequence.queries <= decode_queries ? Route::Decode
           : is_cut                           ? Route::Shares
                                              : Route::Tiles;
  }

  [[nodiscard]] TILEWISE_INLINE int shared_keys(const core::AttentionProblem& problem, int index,
                                                const core::Sequence& sequence) const {
    const int keys = problem.shared_prefixes.keys(index, sequence);
    return keys == 0 ? 0 : keys - keys % prefix_unit;
  }
};

// Some queries and the steps of keys that they all walk: a sequence without its shared prefix, or
// the members of a group on their prefix.
struct Job {
  core::Sequence sequence;  // for a prefix, one query for each member
  core::TileWalk walk;
  int batch = 0;         // whose pages are read
  int first_place = -1;  // of a prefix's group
  int row_tiles = 0;     // 0: there is no such job
  bool follows_prefix = false;

  [[nodiscard]] TILEWISE_INLINE bool is_prefix() const { return first_place >= 0; }

  // Sequences may be many and short, so starting and ending one counts as a step.
  [[nodiscard]] TILEWISE_INLINE int tile_cost() const {
    return walk.tiles.size() + (is_prefix() ? 0 : 1);
  }
  [[nodiscard]] TILEWISE_INLINE core::i64 cost() const {
    return core::i64{row_tiles} * tile_cost();
  }
};

// Where the partial results of a tile of rows lie. A slot holds all heads of one query, and the
// queries of a tile take neighbouring slots.
struct alignas(16) PartSlots {
  int first = 0;
  int second = 0;  // the later parts follow it, `stride` slots apart
  int stride = 0;
  int count = 0;  // 0: the result is already in the output

  [[nodiscard]] TILEWISE_INLINE int of(int part) const {
    return part == 0 ? first : second + (part - 1) * stride;
  }
};

// What one team does for one tile of rows.
struct Part {
  static constexpr int kFinal = -1;

  core::TileWalk walk;
  int row_tile = 0;
  int slot = kFinal;
  bool is_first = false;
  PartSlots all;  // known only to the first part
};

// A stretch of the jobs' costs, laid end to end. Team t's begins at t * total / teams, rounded
// down, so that shares end where equal sequences do.
struct Share {
  core::i64 begin = 0;
  core::i64 end = 0;
  core::i64 total = 0;
  core::u32 teams = 0;
  core::u32 remainder = 0;  // of the division that gave `end`

  // How many of the next teams it takes to cover so much more.
  [[nodiscard]] TILEWISE_INLINE int teams_for(int cost) const {
    return static_cast<int>((core::i64{cost} * teams - remainder + total - 1) / total);
  }
};

// The jobs of one kernel. With prefixes, the first `sequences` numbers stand for places.
//
// A team enters at most one tile midway and leaves at most one unfinished, so it needs slots for
// two. Results that must be joined with a prefix's have slots by place and by sequence instead.
struct ShareSchedule {
  Route route = Route::Decode;
  bool takes_prefixes = false;
  bool takes_sequences = true;
  int teams = 0;
  int fewest_steps = 1;  // in a share
  int tile_queries = 1;
  int first_slot = 0;
  int idle_teams = 0;  // they leave their multiprocessors to the other kernel

  [[nodiscard]] TILEWISE_INLINE int slots() const { return 2 * teams * tile_queries; }

  [[nodiscard]] TILEWISE_INLINE int jobs(const core::Batch& batch) const {
    return takes_prefixes && takes_sequences ? 2 * batch.sequences : batch.sequences;
  }

  [[nodiscard]] TILEWISE_INLINE Job job(const core::AttentionProblem& problem, const Routes& routes,
                                        int index, int step_keys) const {
    const int sequences = problem.batch.sequences;
    Job job;
    job.batch = takes_prefixes ? index - sequences : index;
    int members = 0;
    if (takes_prefixes && job.batch < 0) {
      const core::Range group = problem.shared_prefixes.group(index, sequences);
      if (group.begin != index || group.size() == 0) {
        return job;
      }
      members = group.size();
      job.batch = problem.shared_prefixes.member(index, sequences);
      job.first_place = index;
    }
    job.sequence = problem.batch.sequence(job.batch);
    const int shared_keys = routes.shared_keys(problem, job.batch, job.sequence);
    if (takes_prefixes && job.is_prefix()) {
      const core::Range steps = {0, shared_keys / step_keys};
      job.sequence = {0, shared_keys > 0 ? members : 0, 0, shared_keys};
      job.walk = {steps, steps};
    } else if (routes.of(job.sequence) == route && job.sequence.queries > 0) {
      job.walk = core::walk_keys(problem.band, job.sequence, {0, job.sequence.queries}, step_keys);
      job.walk.tiles.begin = core::greater(job.walk.tiles.begin, shared_keys / step_keys);
      job.follows_prefix = shared_keys > 0;
    } else {
      job.sequence.queries = 0;
    }
    job.row_tiles = route == Route::Decode || job.sequence.queries <= tile_queries
                        ? core::lesser(job.sequence.queries, 1)
                        : core::ceil_div(job.sequence.queries, tile_queries);
    return job;
  }

  [[nodiscard]] TILEWISE_INLINE Share share(int team, core::i64 total_cost) const {
    const auto busy = static_cast<core::u32>(teams - idle_teams);
    const core::i64 total = core::greater(total_cost, core::i64{busy} * fewest_steps);
    const core::i64 each = total / busy;
    const auto spread = static_cast<core::u32>(total - each * busy);
    const core::u32 before = team * spread;
    const core::u32 carried = before % busy + spread;
    const core::i64 begin = team * each + before / busy;
    return carried < busy ? Share{begin, begin + each, total, busy, carried}
                          : Share{begin, begin + each + 1, total, busy, carried - busy};
  }

  // Calls visit(part) for what a team's share holds of a job whose cost starts at `start`.
  template <class Visitor>
  TILEWISE_INLINE void for_each_part(const Job& job, core::i64 start, int team, const Share& share,
                                     int sequences, const Visitor& visit) const {
    const int steps = job.walk.tiles.size();
    for (int tile = 0; tile < job.row_tiles && start < share.end;
         ++tile, start += job.tile_cost()) {
      Part part = {.walk = job.walk, .row_tile = tile, .is_first = start >= share.begin, .all = {}};
      if (!part.is_first && start + steps <= share.begin) {
        continue;
      }
      const int end = static_cast<int>(core::lesser<core::i64>(share.end - start, steps));
      part.walk.tiles = {
          job.walk.tiles.begin + (part.is_first ? 0 : static_cast<int>(share.begin - start)),
          job.walk.tiles.begin + end};
      part.slot = entered_slot(team);
      if (part.is_first) {
        const int count = 1 + share.teams_for(steps - end);
        part.slot = job.is_prefix()      ? job.first_place + tile * tile_queries
                    : job.follows_prefix ? sequences + job.batch
                    : count > 1          ? entered_slot(teams + team)
                                         : Part::kFinal;
        part.all = {part.slot, entered_slot(team + 1), tile_queries,
                    part.slot == Part::kFinal ? 0 : count};
      }
      visit(part);
    }
  }

 private:
  [[nodiscard]] TILEWISE_INLINE int entered_slot(int team) const {
    return first_slot + team * tile_queries;
  }
};

// The workspace through which the parts reach the kernel that joins them.
struct PartialRows {
  PartSlots* own = nullptr;     // (sequences, row_tiles)
  PartSlots* prefix = nullptr;  // (sequences)
  // (teams): the sequence that each began and did not finish, or -1. Null if no use is made of it.
  int* cut_sequences = nullptr;
  float* statistics = nullptr;  // (slots, heads, 2): the maximum and the sum
  float* outputs = nullptr;     // (slots, heads, width), not normalised
  int row_tiles = 1;
  int slots = 0;
  int width = 0;

  [[nodiscard]] TILEWISE_INLINE PartSlots& of_tile(int sequence, int row_tile) const {
    return own[core::i64{sequence} * row_tiles + row_tile];
  }
};

}  // namespace tilewise::kernels
