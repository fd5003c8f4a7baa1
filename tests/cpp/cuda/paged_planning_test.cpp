#include <gtest/gtest.h>

#include "cuda/cards.hpp"
#include "cuda/launch/paged_choice.hpp"

namespace tilewise::cuda {
namespace {

using core::Element;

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
  EXPECT_EQ(choice.forward.value().kernel.on_hopper()->piece_rows, 16);
}

TEST(PagedPlanning, AShortChunkOfALongSequenceIsCutToFillTheGpu) {
  const PagedChoice choice = choose_paged(paged(1, 64), kH100, {});
  EXPECT_EQ(choice.forward.value().grid.blocks, 128U);
}

TEST(PagedPlanning, LatentValuesAreNotLoadedAgainAndChangeNoWorkspace) {
  core::AttentionProblem problem = paged(64, 1, 576, 512);
  problem.heads = 16;
  problem.kv_heads = 1;
  const PagedChoice latent = choose_paged(problem, kH100, {});
  problem.v.row_stride += 8;
  const PagedChoice apart = choose_paged(problem, kH100, {});
  EXPECT_TRUE(latent.decode.value().config.is_latent);
  EXPECT_FALSE(apart.decode.value().config.is_latent);
  EXPECT_EQ(latent.partials.slots, apart.partials.slots);
  EXPECT_EQ(latent.partials.width, apart.partials.width);
}

void expect_kernels_fit(const core::AttentionProblem& problem, const Hardware& hardware) {
  const PagedChoice choice = choose_paged(problem, hardware, {});
  const ForwardKernel& forward = choice.forward.value().kernel;
  EXPECT_LE(forward.shared_bytes(), hardware.shared_bytes);
  EXPECT_EQ(choice.routes.prefix_unit % forward.shape().tile_columns, 0);
  EXPECT_GE(choice.partials.width, forward.shape().value_dim);
  if (problem.q.type != Element::Float32) {
    const DecodeKernel& decode = choice.decode.value();
    EXPECT_LE(decode.shared_bytes(), hardware.shared_bytes);
    EXPECT_EQ(choice.routes.prefix_unit % decode.config.tile_columns, 0);
    EXPECT_GE(choice.partials.width, decode.config.crew() * decode.config.value_dim);
  }
}

TEST(PagedPlanning, EveryShapeFitsInEachCardsSharedMemory) {
  for_each_card_and_shape(576, [](const Hardware& card, Element type, int head_dim, int value_dim) {
    core::AttentionProblem problem = paged(9, 500, head_dim, value_dim);
    set_type(problem, type);
    problem.batch.q_offsets = problem.batch.key_lengths;
    expect_kernels_fit(problem, card);
    problem.v.row_stride += 16;
    expect_kernels_fit(problem, card);
    if (type == Element::BFloat16) {
      problem.k.type = problem.v.type = Element::Float8E4M3;
      expect_kernels_fit(problem, card);
    }
  });
}

TEST(PagedPlanning, BatchInvarianceCutsKeysAtTheSamePlacesForAnyNumberOfQueries) {
  for_each_card_and_shape(576, [](const Hardware& card, Element type, int head_dim, int value_dim) {
    const auto tile_keys = [&](int queries) {
      core::AttentionProblem problem = paged(3, queries, head_dim, value_dim);
      set_type(problem, type);
      problem.batch_invariant = true;
      const PagedChoice choice = choose_paged(problem, card, {});
      EXPECT_EQ(choice.partials.slots, 0);
      return choice.forward.value().kernel.shape().tile_columns;
    };
    EXPECT_EQ(tile_keys(1), tile_keys(100));
    EXPECT_EQ(tile_keys(1), tile_keys(6000));
  });
}

}  // namespace
}  // namespace tilewise::cuda
