#pragma once

#include <vector>

#include "cpu/kernels.hpp"

namespace tilewise::cpu {

// Rows that read the same keys: a sequence's queries, or those of a group and its shared prefix.
struct Job {
  int sequence = 0;          // whose keys they are
  std::vector<int> members;  // of a group; empty for one sequence's queries
  core::i64 rows = 0;        // of one KV head
  core::Range keys;          // that any of the rows sees
};

// Groups come first. Their members' own jobs leave out the prefix.
std::vector<Job> list_jobs(const core::AttentionProblem& problem);

// In multiply-adds for each element of a key and its value.
double cost_of(core::i64 rows, core::Range keys);

}  // namespace tilewise::cpu
