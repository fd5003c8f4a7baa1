// How a forward call's work is dealt out, which no result shows.
#include "cpu/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "dice.hpp"
#include "paths.hpp"

namespace tilewise::cpu_test {
namespace {

constexpr int kPanelRows = 48;
constexpr int kKvHeads = 8;

core::AttentionProblem decoding(const std::vector<int>& lengths) {
  core::AttentionProblem problem;
  problem.batch.sequences = static_cast<int>(lengths.size());
  problem.batch.q_rows = 1;
  problem.batch.k_rows = std::ranges::max(lengths);
  problem.batch.key_lengths = {.data = lengths.data(), .stride = 1};
  problem.heads = 4 * kKvHeads;
  problem.kv_heads = kKvHeads;
  problem.head_dim = problem.value_dim = 128;
  problem.k.head_stride = 128;
  problem.k.row_stride = 128 * kKvHeads;
  return problem;
}

// How many rows of K each thread reads, if all read equally fast.
std::vector<int> reads_by_thread(const core::AttentionProblem& problem, int threads) {
  const ScopedVariable unforced("TILEWISE_FORCE", "");
  const std::vector<cpu::Job> jobs = cpu::list_jobs(problem);
  const cpu::Schedule schedule(problem, jobs, kPanelRows, threads);
  std::vector<int> reads(threads);
  for (core::i64 index = 0; index < schedule.block_count(); ++index) {
    const cpu::Block block = schedule.block(index);
    *std::ranges::min_element(reads) += block.readers.keys.size() * block.kv_heads.size();
  }
  return reads;
}

TEST(CpuSchedule, ThreadsShareASkewedBatchEqually) {
  std::vector<int> lengths(64, 500);
  lengths.back() = 100'000;
  const int total = (63 * 500 + 100'000) * kKvHeads;
  for (const int threads : {2, 7, 16}) {
    EXPECT_LE(std::ranges::max(reads_by_thread(decoding(lengths), threads)), 1.05 * total / threads)
        << threads;
  }
}

TEST(CpuSchedule, ThreadsShareAFewSequencesNearlyEqually) {
  constexpr unsigned kBatches = 500;
  double mean_load = 0;
  for (unsigned seed = 0; seed < kBatches; ++seed) {
    Dice dice(seed);
    const int threads = dice.between(2, 8);
    std::vector<int> lengths(dice.between(threads, 3 * threads));
    std::ranges::generate(lengths, [&] { return dice.between(200, 3000); });
    const double mean = 1.0 * std::reduce(lengths.begin(), lengths.end()) * kKvHeads / threads;
    const double load = std::ranges::max(reads_by_thread(decoding(lengths), threads)) / mean;
    EXPECT_LE(load, 1.25) << seed;
    mean_load += load / kBatches;
  }
  EXPECT_LE(mean_load, 1.05);
}

TEST(CpuSchedule, HeadsThatAreNeighboursInMemoryStayTogether) {
  const ScopedVariable unforced("TILEWISE_FORCE", "");
  const std::vector<int> lengths{1000};
  core::AttentionProblem problem = decoding(lengths);
  const std::vector<cpu::Job> jobs = cpu::list_jobs(problem);
  const auto heads_in_a_block = [&](int threads) {
    return cpu::Schedule(problem, jobs, kPanelRows, threads).block(0).kv_heads.size();
  };
  EXPECT_EQ(heads_in_a_block(2), 4);
  EXPECT_EQ(heads_in_a_block(4), 2);
  EXPECT_EQ(heads_in_a_block(8), 1);
  EXPECT_EQ(heads_in_a_block(256), 1);
  problem.blocks.listed.head_stride = 1;  // each would visit the others' tiles
  EXPECT_EQ(heads_in_a_block(1), 1);
  problem.blocks.listed.head_stride = 0;
  std::swap(problem.k.head_stride, problem.k.row_stride);
  EXPECT_EQ(heads_in_a_block(2), 1);
}

TEST(CpuSchedule, PanelsOfEqualCostShareTheirKeys) {
  const ScopedVariable unforced("TILEWISE_FORCE", "");
  const std::vector<int> lengths{16 * kPanelRows};
  core::AttentionProblem problem = decoding(lengths);
  problem.batch.q_rows = lengths[0];
  problem.heads = problem.kv_heads = 1;
  const auto panels_in_a_block = [&] {
    const std::vector<cpu::Job> jobs = cpu::list_jobs(problem);
    return cpu::Schedule(problem, jobs, kPanelRows, 4).block(0).rows / kPanelRows;
  };
  EXPECT_EQ(panels_in_a_block(), 4);
  problem.band.right = 0;
  EXPECT_EQ(panels_in_a_block(), 1);
}

TEST(CpuSchedule, AHeadsBlocksTileItsRowsEvenly) {
  const ScopedVariable forced("TILEWISE_FORCE", "cpu_block_panels=6");
  const std::vector<int> lengths{1024};
  core::AttentionProblem problem = decoding(lengths);
  problem.batch.q_rows = lengths[0];
  problem.heads = problem.kv_heads = 1;
  const std::vector<cpu::Job> jobs = cpu::list_jobs(problem);
  const cpu::Schedule schedule(problem, jobs, kPanelRows, 2);
  core::i64 end = lengths[0];
  for (core::i64 index = 0; index < schedule.block_count(); ++index) {
    const cpu::Block block = schedule.block(index);
    EXPECT_EQ(block.first_row + block.rows, end);
    EXPECT_GE(block.rows, 5 * kPanelRows);
    end = block.first_row;
  }
  EXPECT_EQ(end, 0);
}

TEST(CpuSchedule, ASharedPrefixIsReadOnce) {
  const std::vector<int> lengths{1010, 50, 1020, 1030};
  core::AttentionProblem problem = decoding(lengths);
  EXPECT_EQ(reads_by_thread(problem, 1)[0], 3110 * kKvHeads);

  const std::vector<int> table{1000, 0, 0, 3, 0, 2, 0, 3, 1000, 3, 0, 3, 1000, 1, 0, 0};
  problem.shared_prefixes.table = {.entries = {.data = table.data(), .stride = 1},
                                   .row_stride = core::SharedPrefixes::kColumns,
                                   .column_stride = 1};
  EXPECT_EQ(reads_by_thread(problem, 1)[0], 1110 * kKvHeads);
}

}  // namespace
}  // namespace tilewise::cpu_test
