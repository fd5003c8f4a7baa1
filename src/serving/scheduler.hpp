// Which tokens of which jobs each step computes. Knows nothing of models or kernels.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "paging/ledger.hpp"

namespace tilewise::serving {

// One continuation of one prompt. Ids rise with the order of arrival.
using JobId = std::int64_t;

struct Limits {
  int step_tokens = 0;
  int running_jobs = 0;
};

// The spans are valid until the scheduler next changes.
struct Batch {
  std::vector<NewTokens> chunks = {};
  std::vector<JobId> ready = {};     // the jobs whose last token is among them
  std::vector<int> ready_rows = {};  // where, with the chunks laid end to end
};

struct Counts {
  std::int64_t running = 0;
  std::int64_t waiting = 0;
  std::int64_t reused_tokens = 0;
  std::int64_t preemptions = 0;
  std::int64_t peak_pages = 0;
  std::int64_t peak_shared_pages = 0;
  std::int64_t peak_contiguous_pages = 0;  // if each running job had reserved its longest length
};

// A step is: `plan`; append the chunks to the cache and commit them; `complete`; then `extend` or
// `remove` each ready job.
//
// The running jobs are always the oldest ones, and the oldest of all advances in every step, so
// none starves. Not thread-safe, and must be the ledger's only user.
class Scheduler {
 public:
  Scheduler(paging::Ledger& ledger, const Limits& limits);

  // The most tokens that a job may have, for it to fit in the pool alone.
  [[nodiscard]] int max_length() const { return max_length_; }

  // `longest` is the length that it may grow to. Throws InvalidArgument if that does not fit.
  JobId submit(std::vector<Token> tokens, int longest);
  void extend(JobId id, Token token);
  // In any state, in the middle of a step too. Returns false if there is no such job.
  bool remove(JobId id);

  // Fits in the pool. Empty only if there is no job.
  Batch plan();
  void complete();

  [[nodiscard]] Counts counts() const;

 private:
  struct Job {
    std::vector<Token> tokens = {};
    int longest = 0;
    SequenceId sequence = {};  // while it runs
    int share = 0;             // of the step being planned
  };
  using Jobs = std::map<JobId, Job>;

  [[nodiscard]] int pages_for(std::int64_t tokens) const;
  [[nodiscard]] int computed(const Job& job) const;
  [[nodiscard]] int remaining(const Job& job) const;
  [[nodiscard]] int pages_claimed(const Job& job) const;
  [[nodiscard]] bool follows(const Job& job, const Job& leader) const;

  void catch_up(Job& job);
  Job* admit(std::int64_t& claimed);
  void preempt_youngest();
  void share_out(bool may_admit);
  [[nodiscard]] Batch batch() const;

  paging::Ledger& ledger_;
  Limits limits_;
  int page_size_;
  int max_length_;
  int max_chunk_;
  JobId next_id_ = 0;
  Jobs running_;
  Jobs waiting_;
  Counts counts_;
};

}  // namespace tilewise::serving
