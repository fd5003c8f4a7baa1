#include <gtest/gtest.h>

#include <tilewise/error.hpp>

#include "cuda/cards.hpp"
#include "cuda/launch/backward_choice.hpp"
#include "cuda/launch/forward_choice.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilewise::cuda {
namespace {

using core::Element;

core::Strided tensor(Element type = Element::BFloat16, int misalignment = 0) {
  alignas(16) static char memory[32];
  return {memory + misalignment, 1 << 24, 1 << 16, 256, 1, type};
}

core::BackwardProblem problem_of(int head_dim, int value_dim, int queries = 4096, int keys = 4096) {
  core::BackwardProblem problem;
  core::AttentionProblem& forward = problem.forward;
  forward.batch = {2, queries, keys, {}, {}, {}, {}};
  forward.heads = 8;
  forward.kv_heads = 2;
  forward.head_dim = head_dim;
  forward.value_dim = value_dim;
  forward.scale = core::Constant::of(0.1);
  forward.q = forward.k = forward.v = forward.out = tensor();
  problem.d_out = problem.dq = problem.dk = problem.dv = tensor();
  return problem;
}

void expect_kernels_fit(const core::BackwardProblem& problem, const Hardware& hardware) {
  const ForwardKernel forward = choose_forward(problem.forward, hardware, {}).kernel;
  EXPECT_GE(forward.shape().tile_columns, 16);
  EXPECT_LE(forward.shared_bytes(), hardware.shared_bytes);
  if (problem.forward.q.type == Element::Float8E4M3) {
    return;
  }
  const BackwardChoice backward = choose_backward(problem, hardware, {});
  for (const BackwardPass& pass : backward.passes) {
    EXPECT_LE(pass.kernel.shared_bytes(), hardware.shared_bytes);
    if (pass.kernel.shape().key_major) {
      EXPECT_EQ(pass.kernel.shape().tile_columns, backward.query_tile_rows);
    }
  }
}

TEST(Planning, EveryShapeFitsInEachCardsSharedMemory) {
  for_each_card_and_shape(512, [](const Hardware& card, Element type, int head_dim, int value_dim) {
    core::BackwardProblem problem = problem_of(head_dim, value_dim);
    set_type(problem.forward, type);
    expect_kernels_fit(problem, card);
    problem.forward.features.get<core::Bias>().operand = tensor(Element::Float32, 4);
    expect_kernels_fit(problem, card);
    problem.forward.features.get<core::Mask>().operand = tensor(Element::Bool, 1);
    problem.forward.features.get<core::Softcap>().cap = core::Constant::of(1);
    problem.d_features.of<core::Bias>() = tensor(Element::Float32);
    expect_kernels_fit(problem, card);
    problem.forward.features.get<core::Alibi>().slopes = tensor(Element::Float32);
    problem.forward.features.get<core::Sinks>().logits = tensor(Element::Float32);
    problem.d_features.of<core::Alibi>() = tensor(Element::Float32);
    expect_kernels_fit(problem, card);
  });
}

TEST(Planning, OnlyADenseMaskOfMiddlingSizeHasItsTilesListed) {
  const auto lists = [](int length) {
    core::AttentionProblem problem = problem_of(64, 64, length, length).forward;
    problem.features.get<core::Mask>().operand = tensor(Element::Bool);
    return choose_forward(problem, kH100, {}).kernel.shape().listed;
  };
  EXPECT_FALSE(lists(1000));
  EXPECT_TRUE(lists(1 << 16));
  EXPECT_FALSE(lists(1 << 17));
}

TEST(Planning, OnlyHopperTakesItsScheduleAndOnlyForWhatItHolds) {
  const auto is_hoppers = [](int architecture, Element type, int dim) {
    core::AttentionProblem problem = problem_of(dim, dim).forward;
    set_type(problem, type);
    const Hardware hardware = Hardware::of_architecture(architecture);
    return choose_forward(problem, hardware, {}).kernel.on_hopper() != nullptr;
  };
  EXPECT_TRUE(is_hoppers(90, Element::Float16, 256));
  EXPECT_FALSE(is_hoppers(90, Element::Float16, 264));
  EXPECT_FALSE(is_hoppers(90, Element::Float32, 64));
  EXPECT_FALSE(is_hoppers(89, Element::Float16, 64));
  EXPECT_FALSE(is_hoppers(100, Element::Float16, 64));
}

TEST(Planning, Float8ProductsAreRefusedWhereThereAreNone) {
  const auto refuses = [](int architecture, int dim, const char* cause) {
    core::AttentionProblem problem = problem_of(dim, dim).forward;
    problem.quantizes = true;
    return test::throws<InvalidArgument>(
        [&] { Hardware::of_architecture(architecture).check_products(problem); },
        {"quantize", cause});
  };
  EXPECT_TRUE(refuses(89, 128, "sm_89"));
  EXPECT_TRUE(refuses(90, 320, "at most 256"));
  EXPECT_FALSE(refuses(90, 256, ""));
}

TEST(Planning, OneQueryPacksItsHeadsAndSplitsItsKeys) {
  const ForwardChoice choice = choose_forward(problem_of(128, 128, 1, 65536).forward, kH100, {});
  EXPECT_EQ(choice.grid.schedule.pack, 4);
  EXPECT_EQ(choice.grid.blocks, 132U);
}

TEST(Planning, DeterministicRunsAddNothingUpOutOfOrder) {
  core::BackwardProblem problem = problem_of(128, 128, 4096, 4096);
  problem.forward.batch.sequences = 8;
  EXPECT_TRUE(choose_backward(problem, kH100, {}).leaves_sums());
  problem.deterministic = true;
  EXPECT_TRUE(choose_backward(problem, kH100, {}).adds_in_order());
  EXPECT_EQ(choose_backward(problem, Hardware::named("sm_80"), {}).dq_slices, 0);

  // Grouped heads with an option that acts on scores cannot be ordered.
  problem.forward.features.get<core::Softcap>().cap = core::Constant::of(30);
  EXPECT_EQ(choose_backward(problem, kH100, {}).dq_slices, 0);

  core::Strided shared_bias = tensor();
  shared_bias.batch_stride = shared_bias.head_stride = 0;
  problem.forward.features.get<core::Bias>().operand = problem.d_features.of<core::Bias>() =
      shared_bias;
  EXPECT_EQ(choose_backward(problem, kH100, {}).passes.back().grid.schedule.strips, 1U);
}

TEST(Planning, WithFewKeysThePassFinishesDqIfTmaCanStoreIt) {
  core::BackwardProblem problem = problem_of(128, 128, 512, 512);
  EXPECT_FALSE(choose_backward(problem, kH100, {}).adds_in_order());  // L2 holds so few sums

  problem.forward.batch.sequences = 64;
  const BackwardChoice aligned = choose_backward(problem, kH100, {});
  EXPECT_TRUE(aligned.adds_in_order());
  EXPECT_FALSE(aligned.leaves_sums());

  problem.dq.data = static_cast<char*>(problem.dq.data) + 2;
  const BackwardChoice unaligned = choose_backward(problem, kH100, {});
  EXPECT_TRUE(unaligned.adds_in_order());
  EXPECT_TRUE(unaligned.leaves_sums());
}

TEST(Planning, OnlyWantedGradientsAreComputed) {
  core::BackwardProblem problem = problem_of(128, 128);
  problem.dq = problem.dk = {};
  const BackwardChoice choice = choose_backward(problem, kH100, {});
  ASSERT_EQ(choice.passes.size(), 1U);
  EXPECT_TRUE(choice.passes[0].kernel.shape().writes_dv);
  EXPECT_FALSE(choice.passes[0].kernel.shape().differentiates);
}

TEST(Planning, FewTilesOfKeysAreCutUntilTheyFillTheGpu) {
  core::BackwardProblem problem = problem_of(128, 128, 2048, 2048);
  const BackwardChoice grouped = choose_backward(problem, kH100, {});
  EXPECT_GT(grouped.cuts.shares(), 1);
  EXPECT_TRUE(grouped.passes[0].kernel.shape().writes_shares);
  EXPECT_GE(grouped.passes[0].grid.blocks, 128U);

  problem.forward.batch.sequences = 64;
  EXPECT_EQ(choose_backward(problem, kH100, {}).cuts.shares(), 1);

  core::BackwardProblem alone = problem_of(128, 128, 8192, 1024);
  alone.forward.heads = alone.forward.kv_heads;
  EXPECT_EQ(choose_backward(alone, kH100, {}).cuts.splits, 4);
  // The sums that a part keeps for each key have no shares.
  alone.forward.features.get<core::Alibi>().slopes = alone.d_features.of<core::Alibi>() =
      tensor(Element::Float32);
  EXPECT_EQ(choose_backward(alone, kH100, {}).cuts.splits, 1);
}

TEST(Planning, ACausalGroupIsCutWhenL2CannotHoldItsHeads) {
  const auto shares = [](int sequences, int length) {
    core::BackwardProblem problem = problem_of(128, 128, length, length);
    problem.forward.batch.sequences = sequences;
    problem.forward.heads = 4;
    problem.forward.kv_heads = 1;
    problem.forward.band.right = 0;
    return choose_backward(problem, kH100, {}).cuts.shares();
  };
  EXPECT_EQ(shares(64, 2048), 1);
  EXPECT_GT(shares(4, 32768), 1);
}

TEST(Planning, LongRowsOfHeadsUpTo192TakeTwinsHoweverTheyAreAligned) {
  core::BackwardProblem problem = problem_of(192, 128, 16384, 16384);
  for (const int misalignment : {0, 2}) {
    problem.forward.k = tensor(Element::BFloat16, misalignment);
    const BackwardChoice choice = choose_backward(problem, kH100, {});
    ASSERT_EQ(choice.passes.size(), 1U);
    EXPECT_EQ(blocks_per_item(choice.passes[0].kernel), 2);
    EXPECT_FALSE(choice.is_relayed());
  }
  Hardware odd = kH100;
  odd.multiprocessors = 113;
  EXPECT_EQ(choose_backward(problem, odd, {}).passes[0].grid.blocks, 112U);

  problem.deterministic = true;
  EXPECT_EQ(choose_backward(problem, kH100, {}).dq_slices, 0);
}

TEST(Planning, ARelayedCallWithSplitsHasSectionsOfWholeHeads) {
  const test::ScopedVariable forced("TILEWISE_FORCE", "fused=1,query_splits=3,spare=9");
  const BackwardChoice choice =
      choose_backward(problem_of(128, 128), kH100, problem::Overrides::from_environment());
  EXPECT_EQ(choice.relay.splits, 3);
  EXPECT_EQ(choice.query_tiles.section_strips, 4);
}

TEST(Planning, FewTilesOfQueriesTakeOneConsumerEach) {
  const auto rows = [](int sequences) {
    core::AttentionProblem problem = problem_of(256, 256, 400, 400).forward;
    problem.batch.sequences = sequences;
    return choose_forward(problem, kH100, {}).kernel.tile_rows();
  };
  EXPECT_EQ(rows(2), 64);
  EXPECT_EQ(rows(16), 128);
}

TEST(Planning, WideHeadsSumDkAndDvInOnePass) {
  const BackwardChoice choice = choose_backward(problem_of(256, 256), kH100, {});
  ASSERT_EQ(choice.passes.size(), 2U);
  EXPECT_TRUE(choice.passes[0].kernel.on_hopper()->is_paired);
  EXPECT_EQ(choice.passes[0].kernel.tile_rows(), 64);
}

TEST(Planning, ForwardTilesFollowTheLengthUnlessBitsMustNot) {
  const auto tile = [](int length, bool batch_invariant) {
    core::AttentionProblem problem = problem_of(96, 96, length, length).forward;
    problem.batch.sequences = 64;
    problem.kv_heads = problem.heads;
    problem.batch_invariant = batch_invariant;
    const ForwardKernel kernel = choose_forward(problem, kH100, {}).kernel;
    return std::pair(kernel.tile_rows(), kernel.shape().tile_columns);
  };
  EXPECT_EQ(tile(250, false), std::pair(128, 128));
  EXPECT_EQ(tile(9600, false), std::pair(192, 96));
  EXPECT_EQ(tile(9600, true), std::pair(128, 128));
}

TEST(Planning, ARelaysSpareBlocksLeaveThePassOnlyToFinishDq) {
  core::BackwardProblem problem = problem_of(128, 128, 1024, 1024);
  EXPECT_FALSE(choose_backward(problem, kH100, {}).is_relayed());

  problem.forward.batch.sequences = 32;
  problem.forward.kv_heads = problem.forward.heads;
  const BackwardChoice summing = choose_backward(problem, kH100, {});
  EXPECT_TRUE(summing.is_relayed());
  EXPECT_TRUE(summing.passes[0].grid.claims_work);
  EXPECT_EQ(summing.passes[0].grid.blocks, 132U);
  EXPECT_EQ(summing.relay.first_leaving_block + summing.relay.spare_blocks, 132U);
  EXPECT_EQ(kernels::Relay::last_rank_of_spare(100, 2048), 1948U);
  EXPECT_EQ(kernels::Relay::last_rank_of_spare(2100, 2048), 0U);

  problem.dq = {};
  const BackwardChoice without_dq = choose_backward(problem, kH100, {});
  EXPECT_TRUE(without_dq.is_relayed());
  EXPECT_GE(without_dq.relay.first_leaving_block, 132U);

  problem.dq = tensor();
  problem.forward.batch.key_lengths = {tensor().data, 1};
  const BackwardChoice unknown = choose_backward(problem, kH100, {});
  EXPECT_TRUE(unknown.is_relayed());
  EXPECT_EQ(unknown.passes[0].grid.blocks, 132U);

  // Preparing would hold up a pass that may be this short.
  problem.forward.batch = {512, 64, 64, {}, {}, problem.forward.batch.key_lengths, {}};
  EXPECT_FALSE(choose_backward(problem, kH100, {}).is_relayed());
}

TEST(Planning, ManyQueriesSplitOnlyKeysThatRepayTheirPartialOutputs) {
  const auto splits = [](int keys) {
    return choose_forward(problem_of(256, 256, 256, keys).forward, kH100, {}).grid.schedule.splits;
  };
  EXPECT_EQ(splits(700), 1);
  EXPECT_EQ(splits(100000), 4);
}

TEST(Planning, ALaterPassClaimsItsItems) {
  const BackwardChoice choice = choose_backward(problem_of(256, 256, 2048, 2048), kH100, {});
  ASSERT_EQ(choice.passes.size(), 2U);
  EXPECT_FALSE(choice.passes[0].grid.claims_work);
  EXPECT_TRUE(choice.passes[1].grid.claims_work);
}

TEST(Planning, MoreTilesThanCanBeNumberedAreRefused) {
  core::AttentionProblem problem = problem_of(64, 64, core::kMaxLength).forward;
  problem.batch.sequences = core::kMaxLength;
  EXPECT_THROW(choose_forward(problem, kH100, {}), InvalidArgument);
}

}  // namespace
}  // namespace tilewise::cuda
