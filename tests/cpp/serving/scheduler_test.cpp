#include "serving/scheduler.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include <tilewise/error.hpp>

namespace tilewise::serving {
namespace {

using Tokens = std::vector<Token>;

Tokens run_of(Token first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

Token next_after(const Tokens& tokens) {
  const auto mix = [](unsigned hash, Token token) { return hash * 31 + token + 1; };
  return static_cast<Token>(std::accumulate(tokens.begin(), tokens.end(), 0U, mix) % 3);
}

// Stands in for an engine. Its pool holds tokens in place of keys, so that it sees a wrong page.
class Server {
 public:
  Server(const paging::Settings& settings, const Limits& limits)
      : ledger(settings),
        scheduler(ledger, limits),
        limits_(limits),
        page_size_(settings.page_size),
        pool_(settings.pages, Tokens(settings.page_size, -1)) {}

  JobId submit(const Tokens& prompt, int new_tokens) {
    const int longest = static_cast<int>(prompt.size()) + new_tokens - 1;
    const JobId id = scheduler.submit(prompt, longest);
    jobs[id] = {prompt, longest};
    return id;
  }

  void cancel(JobId id) { EXPECT_EQ(scheduler.remove(id), jobs.erase(id) == 1); }

  Batch step() {
    const Batch batch = scheduler.plan();
    EXPECT_EQ(batch.chunks.empty(), jobs.empty());
    EXPECT_LE(std::ssize(batch.chunks), limits_.running_jobs);
    const paging::Reservation reservation = ledger.append(batch.chunks);
    const std::vector<SequenceId> rows = write(batch, reservation);
    EXPECT_LE(std::ssize(rows), limits_.step_tokens);
    computed += static_cast<int>(rows.size());
    ledger.commit(reservation);
    scheduler.complete();
    for (std::size_t index = 0; index < batch.ready.size(); ++index) {
      answer(batch.ready[index], rows.at(batch.ready_rows[index]));
    }
    return batch;
  }

  int drain() {
    int steps = 0;
    for (; !jobs.empty() && steps < 100'000; ++steps) {
      step();
    }
    EXPECT_TRUE(jobs.empty());
    EXPECT_EQ(ledger.stats().used_pages, 0);
    EXPECT_EQ(ledger.stats().sequences, 0);
    return steps;
  }

  struct Job {
    Tokens tokens;
    int longest;
  };
  paging::Ledger ledger;
  Scheduler scheduler;
  std::map<JobId, Job> jobs;
  int computed = 0;

 private:
  Token& slot(SequenceId sequence, int position) {
    return pool_.at(ledger.block_table(sequence)[position / page_size_])[position % page_size_];
  }

  std::vector<SequenceId> write(const Batch& batch, const paging::Reservation& reservation) {
    for (const paging::PageCopy& copy : reservation.copies) {
      std::copy_n(pool_[copy.from].begin(), copy.slots, pool_[copy.to].begin());
    }
    std::vector<SequenceId> rows;
    for (std::size_t index = 0; index < batch.chunks.size(); ++index) {
      int position = reservation.entries[index].start;
      for (const Token token : batch.chunks[index].tokens) {
        rows.push_back(batch.chunks[index].sequence);
        slot(rows.back(), position++) = token;
      }
    }
    return rows;
  }

  void answer(JobId id, SequenceId sequence) {
    Job& job = jobs.at(id);
    const int length = static_cast<int>(job.tokens.size());
    ASSERT_EQ(ledger.length(sequence), length);
    const int window = static_cast<int>(ledger.settings().window.value_or(length));
    for (int position = std::max(0, length - 1 - window); position < length; ++position) {
      ASSERT_EQ(slot(sequence, position), job.tokens[position]);
    }
    if (length == job.longest) {
      cancel(id);
    } else {
      job.tokens.push_back(next_after(job.tokens));
      scheduler.extend(id, job.tokens.back());
    }
  }

  Limits limits_;
  int page_size_;
  std::vector<Tokens> pool_;
};

TEST(Scheduler, CutsAPromptToTheBudgetAndKeepsOthersDecoding) {
  Server server({.pages = 100, .page_size = 4}, {.step_tokens = 16, .running_jobs = 4});
  const JobId decoding = server.submit(run_of(1000, 3), 50);
  server.step();
  const JobId long_one = server.submit(run_of(10, 150), 1);
  for (int step = 0; step < 9; ++step) {
    EXPECT_EQ(server.step().ready, std::vector{decoding});
  }
  EXPECT_EQ(server.step().ready, (std::vector{decoding, long_one}));
}

TEST(Scheduler, AShortPromptPassesALongOne) {
  Server server({.pages = 1000, .page_size = 4}, {.step_tokens = 32, .running_jobs = 4});
  server.submit(run_of(10, 3000), 1);
  server.step();
  const JobId short_one = server.submit(run_of(5000, 8), 1);
  EXPECT_EQ(server.step().ready, std::vector{short_one});
}

TEST(Scheduler, APromptAsLargeAsThePoolFinishesAmongAStreamOfShortOnes) {
  Server server({.pages = 50, .page_size = 4}, {.step_tokens = 32, .running_jobs = 8});
  JobId huge = -1;
  for (int step = 0; step < 50; ++step) {
    server.submit(run_of(1000 + 10 * step, 6), 5);
    server.submit(run_of(9000 + 10 * step, 6), 2);
    if (step == 10) {
      huge = server.submit(run_of(10, 198), 3);
    }
    server.step();
  }
  EXPECT_FALSE(server.jobs.contains(huge));
}

TEST(Scheduler, AShortPromptFinishesAmongAStreamOfHugeOnes) {
  Server server({.pages = 50, .page_size = 4}, {.step_tokens = 32, .running_jobs = 8});
  JobId short_one = -1;
  for (int step = 0; step < 40; ++step) {
    server.submit(run_of(1000 * (step + 1), 198), 2);
    if (step == 1) {
      short_one = server.submit(run_of(10, 6), 10);
    }
    server.step();
  }
  EXPECT_FALSE(server.jobs.contains(short_one));
}

TEST(Scheduler, APrefixOfPromptsThatArriveTogetherIsComputedOnce) {
  Server server({.pages = 400, .page_size = 4}, {.step_tokens = 32, .running_jobs = 16});
  for (int index = 0; index < 10; ++index) {
    Tokens prompt = run_of(10, 102);
    prompt.insert(prompt.end(), 3, 500 + index);
    server.submit(prompt, 1);
  }
  const JobId stranger = server.submit(run_of(900, 5), 1);
  EXPECT_EQ(server.step().ready, std::vector{stranger});
  server.drain();
  EXPECT_EQ(server.computed, 102 + 10 * 3 + 5);
  EXPECT_EQ(server.scheduler.counts().reused_tokens, 9 * 102);
}

TEST(Scheduler, SamplesShareTheirPromptsPages) {
  Server server({.pages = 24, .page_size = 4}, {.step_tokens = 64, .running_jobs = 8});
  for (int sample = 0; sample < 5; ++sample) {
    server.submit(run_of(10, 41), 4);
  }
  EXPECT_EQ(server.drain(), 5);
  EXPECT_EQ(server.computed, 40 + 5 * 4);
  const Counts counts = server.scheduler.counts();
  EXPECT_GE(counts.peak_shared_pages, 10);
  EXPECT_LE(counts.peak_pages, 10 + 5);
  EXPECT_EQ(counts.peak_contiguous_pages, 5 * 11);
}

TEST(Scheduler, AFollowerTakesOverFromACancelledLeader) {
  Server server({.pages = 100, .page_size = 4}, {.step_tokens = 16, .running_jobs = 4});
  const JobId leader = server.submit(run_of(10, 100), 1);
  server.submit(run_of(10, 100), 1);
  server.step();
  server.cancel(leader);
  server.drain();
  EXPECT_EQ(server.computed, 100);
}

TEST(Scheduler, PreemptsTheYoungestAndRecomputesIt) {
  Server server({.pages = 11, .page_size = 4}, {.step_tokens = 16, .running_jobs = 4});
  const JobId oldest = server.submit(run_of(10, 4), 40);
  server.submit(run_of(20, 4), 40);
  for (int step = 0; step < 40; ++step) {
    ASSERT_EQ(server.step().ready.at(0), oldest);
  }
  server.drain();
  EXPECT_EQ(server.scheduler.counts().preemptions, 1);
  EXPECT_GT(server.computed, 2 * 43);
}

TEST(Scheduler, CancelsInEveryState) {
  Server server({.pages = 11, .page_size = 4}, {.step_tokens = 8, .running_jobs = 2});
  const JobId decoding = server.submit(run_of(10, 4), 40);
  const JobId preempted = server.submit(run_of(20, 4), 40);
  const JobId waiting = server.submit(run_of(30, 4), 40);
  while (server.scheduler.counts().preemptions == 0) {
    server.step();
  }
  for (const JobId id : {waiting, preempted, decoding, decoding}) {
    server.cancel(id);
  }
  const JobId prefilling = server.submit(run_of(40, 30), 1);
  server.step();
  server.cancel(prefilling);
  const JobId in_a_step = server.submit(run_of(80, 30), 1);
  const paging::Reservation reservation = server.ledger.append(server.scheduler.plan().chunks);
  server.cancel(in_a_step);
  server.ledger.commit(reservation);
  EXPECT_EQ(server.drain(), 0);
  EXPECT_EQ(server.ledger.match(run_of(80, 30)), 0);
}

TEST(Scheduler, RefusesWhatCannotFinish) {
  Server server({.pages = 4, .page_size = 4}, {.step_tokens = 8, .running_jobs = 2});
  EXPECT_EQ(server.scheduler.max_length(), 16);
  EXPECT_THROW(server.submit({}, 2), InvalidArgument);
  EXPECT_THROW(server.submit(run_of(0, 10), 8), InvalidArgument);
  const JobId id = server.submit(run_of(0, 10), 7);
  EXPECT_THROW(server.scheduler.extend(id, 0), InvalidArgument);
  server.drain();
}

TEST(Scheduler, AWindowLetsAJobOutgrowThePool) {
  Server server({.pages = 6, .page_size = 4, .window = 7}, {.step_tokens = 64, .running_jobs = 2});
  server.submit(run_of(10, 300), 100);
  server.drain();
  EXPECT_EQ(server.computed, 399);
}

TEST(Scheduler, RandomTrafficOnSmallPoolsAllFinishes) {
  std::int64_t preemptions = 0;
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    paging::Settings settings{.pages = up_to(20), .page_size = up_to(6)};
    if (seed % 2 == 1) {
      settings.window = up_to(20) - 1;
    }
    Server server(settings, {.step_tokens = up_to(24), .running_jobs = up_to(8)});
    for (int round = 0; round < 60; ++round) {
      const int longest = up_to(std::min(server.scheduler.max_length(), 60));
      Tokens prompt(up_to(longest));
      std::ranges::generate(prompt, [&] { return up_to(8) / 8; });
      const JobId id = server.submit(prompt, longest - static_cast<int>(prompt.size()) + 1);
      server.cancel(id - up_to(30));
      for (int steps = up_to(8) - 1; steps > 0; --steps) {
        server.step();
      }
    }
    server.drain();
    preemptions += server.scheduler.counts().preemptions;
  }
  EXPECT_GT(preemptions, 100);
}

}  // namespace
}  // namespace tilewise::serving
