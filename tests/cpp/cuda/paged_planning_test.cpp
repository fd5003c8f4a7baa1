#include <gtest/gtest.h>

#include "cuda/launch/paged_choice.hpp"

namespace tilewise::cuda {
namespace {

using core::Element;

constexpr Hardware kH100 = {132, 50 << 20};

core::AttentionProblem paged(int sequences, int queries, int head_dim = 128, int value_dim = 128) {
  alignas(16) static char memory[16];
  core::AttentionProblem problem;
  problem.batch = {sequences, queries, 1 << 16, {}, {}, {memory, 1}, {}};
  problem.heads = 32;
  problem.kv_heads = 8;
  problem.head_dim = head_dim;
  problem.value_dim = value_dim;
  problem.scale = core::Constant::of(0.1);
  problem.q = problem.k = problem.v =
      problem.out = {memory, 1 << 15, 256, 2048, 1, Element::BFloat16};
  problem.pages = {{{memory, 1}, 4096, 1}, 16, 1 << 20};
  return problem;
}

TEST(PagedPlanning, ADecodeBatchFillsTheGpuWithOneKernel) {
  for (const int sequences : {1, 7, 1000}) {
    const PagedChoice choice = choose_paged(paged(sequences, 1), kH100, {});
    EXPECT_FALSE(choice.forward.has_value());
    EXPECT_EQ(choice.decode_blocks, 132U);
  }
}

TEST(PagedPlanning, ALongPrefillNeedsNothingJoinedAndLoadsPagesWithTma) {
  const PagedChoice choice = choose_paged(paged(2, 4096), kH100, {});
  EXPECT_FALSE(choice.decode.has_value());
  EXPECT_EQ(choice.partials.slots, 0);
  EXPECT_EQ(choice.forward.value().kernel.config.piece_rows, 16);
}

TEST(PagedPlanning, AShortChunkOfALongSequenceIsCutToFillTheGpu) {
  const PagedChoice choice = choose_paged(paged(1, 64), kH100, {});
  EXPECT_EQ(choice.forward.value().grid.blocks, 128U);
}

void expect_kernels_fit(const core::AttentionProblem& problem) {
  SCOPED_TRACE(testing::Message() << problem.head_dim << " " << problem.value_dim);
  const PagedChoice choice = choose_paged(problem, kH100, {});
  const ForwardKernel& forward = choice.forward.value().kernel;
  const DecodeKernel& decode = choice.decode.value();
  EXPECT_LE(forward.shared_bytes(), kernels::sm90::kSharedMemoryBytes);
  EXPECT_LE(decode.shared_bytes(), kernels::sm90::kSharedMemoryBytes);
  EXPECT_EQ(choice.routes.prefix_unit % forward.config.tile_columns, 0);
  EXPECT_EQ(choice.routes.prefix_unit % decode.config.tile_columns, 0);
  EXPECT_GE(choice.partials.width, std::max(forward.config.value_dim, decode.config.value_dim));
}

TEST(PagedPlanning, EveryPairOfHeadDimensionsFitsInSharedMemory) {
  for (int head_dim = 16; head_dim <= core::kMaxHeadDim; head_dim += 16) {
    for (int value_dim = 16; value_dim <= core::kMaxHeadDim; value_dim += 16) {
      core::AttentionProblem problem = paged(9, 500, head_dim, value_dim);
      problem.batch.q_offsets = problem.batch.key_lengths;
      expect_kernels_fit(problem);
      problem.k.type = problem.v.type = Element::Float8E4M3;
      expect_kernels_fit(problem);
    }
  }
}

TEST(PagedPlanning, BatchInvarianceCutsKeysAtTheSamePlacesForAnyNumberOfQueries) {
  for (int head_dim = 16; head_dim <= core::kMaxHeadDim; head_dim += 16) {
    for (int value_dim = 16; value_dim <= core::kMaxHeadDim; value_dim += 16) {
      const auto tile_keys = [&](int queries) {
        core::AttentionProblem problem = paged(3, queries, head_dim, value_dim);
        problem.batch_invariant = true;
        const PagedChoice choice = choose_paged(problem, kH100, {});
        EXPECT_EQ(choice.partials.slots, 0);
        return choice.forward.value().kernel.config.tile_columns;
      };
      EXPECT_EQ(tile_keys(1), tile_keys(100)) << head_dim << " " << value_dim;
      EXPECT_EQ(tile_keys(1), tile_keys(6000)) << head_dim << " " << value_dim;
    }
  }
}

}  // namespace
}  // namespace tilewise::cuda
