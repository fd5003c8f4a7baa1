// Finds a team's share of the jobs. Every warp does so for itself, from the lengths as they are
// when the kernel runs, so no kernel or copy is spent on planning.
#pragma once

#include "cuda/kernels/rows.cuh"

namespace tilewise::kernels {

TILEWISE_INLINE core::i64 sum_up_to_lane(core::i64 value) {
#pragma unroll
  for (int distance = 1; distance < ptx::kWarpThreads; distance *= 2) {
    const core::i64 before = __shfl_up_sync(ptx::kAllLanes, value, distance);
    value += ptx::lane() >= distance ? before : 0;
  }
  return value;
}

// -1 if there is none.
TILEWISE_INLINE int first_lane_where(bool condition) {
  return __ffs(static_cast<int>(__ballot_sync(ptx::kAllLanes, condition))) - 1;
}

enum class Jobs : core::u8 { All, First };

// A whole warp calls visit(job, part) for each part of the team's share.
template <int kStepKeys, Jobs kJobs = Jobs::All, class Visitor>
TILEWISE_INLINE void for_each_part_of_team(const core::AttentionProblem& problem,
                                           const Routes& routes, const ShareSchedule& schedule,
                                           int team, const Visitor& visit) {
  using core::i64;
  const int jobs = schedule.jobs(problem.batch);
  Share share;
  core::Range candidates = {0, jobs};
  i64 start = 0;  // of the first candidate's cost
  do {
    // Each lane takes some candidates, and the first lane that reaches into the share wins.
    const int per_lane = core::ceil_div(candidates.size(), ptx::kWarpThreads);
    const int first = candidates.begin + min(ptx::lane() * per_lane, candidates.size());
    const int last = first + min(per_lane, candidates.end - first);
    Job job;
    i64 cost = 0;
#pragma unroll 1
    for (int index = first; index < last; ++index) {
      job = schedule.job(problem, routes, index, kStepKeys);
      cost += job.cost();
    }
    const i64 end = start + sum_up_to_lane(cost);
    if (share.total == 0) {
      const i64 total = ptx::from_lane(end, ptx::kWarpThreads - 1);
      share = schedule.share(team, total);
      if (share.begin >= total) {
        return;
      }
    }
    const int lane = first_lane_where(cost > 0 && end > share.begin);
    if (lane >= 0) {
      candidates = {ptx::from_lane(first, lane), ptx::from_lane(last, lane)};
      start = ptx::from_lane(end - cost, lane);
      if (per_lane > 1) {
        continue;
      }
      job = ptx::from_lane(job, lane);
      schedule.for_each_part(job, start, team, share, problem.batch.sequences,
                             [&](const Part& part) { visit(job, part); });
      if constexpr (kJobs == Jobs::First) {
        return;
      }
      start += job.cost();
    }
    candidates = {candidates.end, candidates.end + min(ptx::kWarpThreads, jobs - candidates.end)};
  } while (candidates.size() > 0 && start < share.end);
}

// Gives the decode kernel's idle teams, and tells the forward kernel its own.
template <int kStepKeys, int kWorkersPerBlock>
TILEWISE_INLINE int divide_multiprocessors(const DecodeParameters& parameters,
                                           const ShareSchedule& decode) {
  const core::AttentionProblem& problem = parameters.problem;
  const Division& division = parameters.division;
  const ShareSchedule prefixes = {.route = Route::Shares,
                                  .takes_prefixes = true,
                                  .tile_queries = division.prefixes.tile_queries};
  float own = 0;
  float shared = 0;
#pragma unroll 2
  for (int index = ptx::lane(); index < problem.batch.sequences; index += ptx::kWarpThreads) {
    own += static_cast<float>(decode.job(problem, parameters.routes, index, kStepKeys).cost());
    shared += static_cast<float>(
        prefixes.job(problem, parameters.routes, index, division.prefix_step_keys).cost());
  }
  own = warp_sum(own);
  shared = warp_sum(shared) * division.prefix_step_cost;
  const int teams = division.prefixes.teams;
  const int busy =
      shared == 0 ? 0 : min(static_cast<int>(teams * shared / (own + shared)) + 1, teams - 1);
  if (blockIdx.x == 0) {
    *division.idle_prefix_teams = teams - busy;
  }
  const int blocks_left = division.multiprocessors - busy * problem.kv_heads;
  return decode.teams -
         core::clamped(blocks_left * kWorkersPerBlock / problem.kv_heads, 1, decode.teams);
}

// Tells the kernel that joins them where a tile's parts will be.
TILEWISE_INLINE void list_parts(const core::AttentionProblem& problem, const PartialRows& partials,
                                const Job& job, const Part& part) {
  if (!job.is_prefix()) {
    partials.of_tile(job.batch, part.row_tile) = part.all;
    return;
  }
  const int first = part.row_tile * part.all.stride;
  const int members = min(job.sequence.queries - first, part.all.stride);
#pragma unroll 1
  for (int member = ptx::lane(); member < members; member += ptx::kWarpThreads) {
    const int place = job.first_place + first + member;
    partials.prefix[problem.shared_prefixes.member(place, problem.batch.sequences)] = {
        part.all.first + member, part.all.second + member, part.all.stride, part.all.count};
  }
}

}  // namespace tilewise::kernels
