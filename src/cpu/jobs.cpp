#include "cpu/jobs.hpp"

#include <algorithm>

namespace tilewise::cpu {
namespace {

using core::i64;

// Loading a key costs about as much as multiplying it by this many queries.
constexpr int kRowsPerLoad = 16;

// Adds the job of the group at these places, and notes how many keys it takes from each member.
void add_group(const core::AttentionProblem& problem, core::Range places, std::vector<int>& taken,
               std::vector<Job>& jobs) {
  Job job{.members = {}, .keys = {0, core::kMaxLength}};
  for (int place = places.begin; place < places.end; ++place) {
    const int member = problem.shared_prefixes.member(place, problem.batch.sequences);
    const int keys = problem.shared_prefixes.keys(member, problem.batch.sequence(member));
    if (keys > 0 && taken[member] == 0) {
      job.members.push_back(member);
      job.keys.end = taken[member] = std::min(job.keys.end, keys);
    }
  }
  if (job.members.empty()) {
    return;
  }
  for (const int member : job.members) {
    taken[member] = job.keys.end;
  }
  job.sequence = job.members.front();
  job.rows = std::ssize(job.members) * problem.group_size();
  jobs.push_back(std::move(job));
}

}  // namespace

std::vector<Job> list_jobs(const core::AttentionProblem& problem) {
  const int sequences = problem.batch.sequences;
  std::vector<Job> jobs;
  jobs.reserve(sequences);
  std::vector<int> taken(sequences);
  for (int place = 0; problem.shared_prefixes.given() && place < sequences; ++place) {
    const core::Range places = problem.shared_prefixes.group(place, sequences);
    if (places.begin == place) {
      add_group(problem, places, taken, jobs);
    }
  }
  for (int index = 0; index < sequences; ++index) {
    const core::Sequence sequence = problem.batch.sequence(index);
    if (sequence.queries > 0) {
      jobs.push_back({.sequence = index,
                      .members = {},
                      .rows = i64{sequence.queries} * problem.group_size(),
                      .keys = {std::max(problem.band.keys(sequence, 0).begin, taken[index]),
                               problem.band.keys(sequence, sequence.queries - 1).end}});
    }
  }
  return jobs;
}

double cost_of(i64 rows, core::Range keys) {
  return static_cast<double>(rows + kRowsPerLoad) * std::max(keys.size(), 1);
}

}  // namespace tilewise::cpu
