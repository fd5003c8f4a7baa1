#include "serving/scheduler.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <string>
#include <utility>

#include <tilewise/error.hpp>

namespace tilewise::serving {
namespace {

// So many prompts get a part of a step before any gets more: short ones pass a long one.
constexpr int kPromptsSideBySide = 4;
constexpr std::int64_t kUnlimited = std::numeric_limits<int>::max();

// The last token is always computed, for its logits.
std::span<const Token> reusable(const std::vector<Token>& tokens) {
  return std::span(tokens).first(tokens.size() - 1);
}

}  // namespace

Scheduler::Scheduler(paging::Ledger& ledger, const Limits& limits)
    : ledger_(ledger), limits_(limits), page_size_(ledger.settings().page_size) {
  if (limits.step_tokens < 1 || limits.running_jobs < 1) {
    throw InvalidArgument("a step must have room for at least one token and one job");
  }
  limits_.running_jobs = std::min(limits.running_jobs, limits.step_tokens);

  const std::int64_t slots = std::int64_t{ledger.settings().pages} * page_size_;
  // A window and a chunk can start anywhere in a page.
  const std::int64_t beside_window = slots - page_size_ - ledger.settings().window.value_or(slots);
  const bool slides = beside_window > 0;
  max_length_ = static_cast<int>(slides ? kUnlimited : slots);
  max_chunk_ = static_cast<int>(
      std::min<std::int64_t>(limits.step_tokens, slides ? beside_window : kUnlimited));
}

JobId Scheduler::submit(std::vector<Token> tokens, int longest) {
  if (tokens.empty() || std::ssize(tokens) > longest || longest > max_length_) {
    throw InvalidArgument("a job has " + std::to_string(tokens.size()) +
                          " tokens and may grow to " + std::to_string(longest) +
                          "; the pool holds from 1 to " + std::to_string(max_length_));
  }
  waiting_.emplace(next_id_, Job{.tokens = std::move(tokens), .longest = longest});
  return next_id_++;
}

void Scheduler::extend(JobId id, Token token) {
  const auto found = running_.find(id);
  if (found == running_.end() || remaining(found->second) != 0 ||
      std::ssize(found->second.tokens) == found->second.longest) {
    throw InvalidArgument("job " + std::to_string(id) + " is not ready for another token");
  }
  found->second.tokens.push_back(token);
}

bool Scheduler::remove(JobId id) {
  if (const auto job = running_.extract(id)) {
    ledger_.free(job.mapped().sequence);
    return true;
  }
  return waiting_.erase(id) == 1;
}

Batch Scheduler::plan() {
  share_out(/*may_admit=*/true);
  Batch planned = batch();
  while (running_.size() > 1 && !ledger_.fits(planned.chunks)) {
    preempt_youngest();
    share_out(/*may_admit=*/false);
    planned = batch();
  }
  return planned;
}

void Scheduler::complete() {
  std::int64_t contiguous = 0;
  for (const auto& [id, job] : running_) {
    contiguous += pages_for(job.longest);
  }
  const CacheStats pool = ledger_.stats();
  counts_.peak_pages = std::max(counts_.peak_pages, pool.used_pages);
  counts_.peak_shared_pages = std::max(counts_.peak_shared_pages, pool.shared_pages);
  counts_.peak_contiguous_pages = std::max(counts_.peak_contiguous_pages, contiguous);
}

Counts Scheduler::counts() const {
  Counts counts = counts_;
  counts.running = std::ssize(running_);
  counts.waiting = std::ssize(waiting_);
  return counts;
}

int Scheduler::pages_for(std::int64_t tokens) const {
  return static_cast<int>((tokens + page_size_ - 1) / page_size_);
}

int Scheduler::computed(const Job& job) const { return ledger_.length(job.sequence); }

int Scheduler::remaining(const Job& job) const {
  return static_cast<int>(job.tokens.size()) - computed(job);
}

// Counts a partly filled page as a new one: it may be copied, and it leaves a decode room to grow.
int Scheduler::pages_claimed(const Job& job) const {
  const int pages = pages_for(std::ssize(job.tokens)) - computed(job) / page_size_;
  const auto& window = ledger_.settings().window;
  return window && *window < job.longest ? std::min(pages, pages_for(*window + max_chunk_) + 1)
                                         : pages;
}

// Whether the leader is about to fill a page that the job could share.
bool Scheduler::follows(const Job& job, const Job& leader) const {
  const std::int64_t end =
      std::int64_t{pages_for(std::max(computed(job), computed(leader)) + 1)} * page_size_;
  if (end >= std::ssize(job.tokens) || end > std::ssize(leader.tokens)) {
    return false;
  }
  // Backwards, since prompts differ sooner at that end.
  return std::equal(job.tokens.rend() - end, job.tokens.rend(), leader.tokens.rend() - end);
}

// Takes what others have computed since the job was admitted.
void Scheduler::catch_up(Job& job) {
  const int gain = ledger_.match(reusable(job.tokens)) - computed(job);
  if (gain > 0) {
    ledger_.free(std::exchange(job.sequence, ledger_.add(reusable(job.tokens))));
    counts_.reused_tokens += gain;
  }
}

// Only the oldest waiting job is considered: others that passed it could starve it.
Scheduler::Job* Scheduler::admit(std::int64_t& claimed) {
  if (waiting_.empty() || std::ssize(running_) == limits_.running_jobs) {
    return nullptr;
  }
  Job& job = waiting_.begin()->second;
  job.sequence = ledger_.add(reusable(job.tokens));
  if (!running_.empty() && claimed + pages_claimed(job) > ledger_.available()) {
    ledger_.free(job.sequence);
    return nullptr;
  }
  claimed += pages_claimed(job);
  counts_.reused_tokens += computed(job);
  return &running_.insert(waiting_.extract(waiting_.begin())).position->second;
}

void Scheduler::preempt_youngest() {
  auto job = running_.extract(std::prev(running_.end()));
  ledger_.free(job.mapped().sequence);
  waiting_.insert(std::move(job));
  ++counts_.preemptions;
}

void Scheduler::share_out(bool may_admit) {
  int budget = limits_.step_tokens;
  const auto raise_share = [&](Job& job, int most) {
    const int more = std::min(budget, std::min({remaining(job), max_chunk_, most}) - job.share);
    job.share += more;
    budget -= more;
  };
  std::vector<Job*> prefilling;
  const auto prefill = [&](Job& job) {
    if (std::ranges::none_of(prefilling, [&](const Job* older) { return follows(job, *older); })) {
      raise_share(job, std::max(1, limits_.step_tokens / kPromptsSideBySide));
      prefilling.push_back(&job);
    }
  };

  std::int64_t claimed = 0;
  for (auto& [id, job] : running_) {
    if (remaining(job) > 1) {
      catch_up(job);
    }
    job.share = remaining(job) == 1 ? 1 : 0;
    budget -= job.share;
    claimed += pages_claimed(job);
  }
  for (auto& [id, job] : running_) {
    if (job.share == 0) {
      prefill(job);
    }
  }
  while (Job* job = may_admit && budget > 0 ? admit(claimed) : nullptr) {
    job->share = 0;
    prefill(*job);
  }
  for (Job* job : prefilling) {
    raise_share(*job, max_chunk_);
  }
}

Batch Scheduler::batch() const {
  Batch batch;
  int rows = 0;
  for (const auto& [id, job] : running_) {
    if (job.share == 0) {
      continue;
    }
    batch.chunks.push_back({job.sequence, std::span(job.tokens).subspan(computed(job), job.share)});
    rows += job.share;
    if (job.share == remaining(job)) {
      batch.ready.push_back(id);
      batch.ready_rows.push_back(rows - 1);
    }
  }
  return batch;
}

}  // namespace tilewise::serving
