#include <gtest/gtest.h>

#include <tilewise/error.hpp>

#include "cuda/launch/backward_choice.hpp"
#include "cuda/launch/forward_choice.hpp"

namespace tilewise::cuda {
namespace {

using core::Element;

constexpr Hardware kH100 = {132, 50 << 20};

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

void expect_kernels_fit(const core::BackwardProblem& problem) {
  SCOPED_TRACE(testing::Message() << problem.forward.head_dim << " " << problem.forward.value_dim);
  const ForwardKernel forward = choose_forward(problem.forward, kH100, {}).kernel;
  EXPECT_GE(forward.config.tile_columns, 16);
  EXPECT_LE(forward.shared_bytes(), kernels::sm90::kSharedMemoryBytes);
  const BackwardChoice backward = choose_backward(problem, kH100, {});
  for (const BackwardPass& pass : backward.passes) {
    EXPECT_LE(pass.kernel.shared_bytes(), kernels::sm90::kSharedMemoryBytes);
    if (pass.kernel.config.key_major) {
      EXPECT_EQ(pass.kernel.config.tile_columns, backward.query_tile_rows);
    }
  }
}

TEST(Planning, EveryPairOfHeadDimensionsFitsInSharedMemory) {
  for (int head_dim = 16; head_dim <= core::kMaxHeadDim; head_dim += 16) {
    for (int value_dim = 16; value_dim <= core::kMaxHeadDim; value_dim += 16) {
      core::BackwardProblem problem = problem_of(head_dim, value_dim);
      expect_kernels_fit(problem);
      problem.forward.features.get<core::Bias>().operand = tensor(Element::Float32, 4);
      expect_kernels_fit(problem);
      problem.forward.features.get<core::Mask>().operand = tensor(Element::Bool, 1);
      problem.forward.features.get<core::Softcap>().cap = core::Constant::of(1);
      problem.d_features.of<core::Bias>() = tensor(Element::Float32);
      expect_kernels_fit(problem);
    }
  }
}

TEST(Planning, OneQueryPacksItsHeadsAndSplitsItsKeys) {
  const ForwardChoice choice = choose_forward(problem_of(128, 128, 1, 65536).forward, kH100, {});
  EXPECT_EQ(choice.grid.schedule.pack, 4);
  EXPECT_EQ(choice.grid.blocks, 132U);
}

TEST(Planning, DeterministicRunsAddNothingUpOutOfOrder) {
  core::BackwardProblem problem = problem_of(128, 128);
  EXPECT_TRUE(choose_backward(problem, kH100, {}).adds_dq);
  problem.deterministic = true;
  EXPECT_FALSE(choose_backward(problem, kH100, {}).adds_dq);

  core::Strided shared_bias = tensor();
  shared_bias.batch_stride = shared_bias.head_stride = 0;
  problem.forward.features.get<core::Bias>().operand = problem.d_features.of<core::Bias>() =
      shared_bias;
  EXPECT_EQ(choose_backward(problem, kH100, {}).passes.back().grid.schedule.strips, 1U);
}

TEST(Planning, OnlyWantedGradientsAreComputed) {
  core::BackwardProblem problem = problem_of(128, 128);
  problem.dq = problem.dk = {};
  const BackwardChoice choice = choose_backward(problem, kH100, {});
  ASSERT_EQ(choice.passes.size(), 1U);
  EXPECT_TRUE(choice.passes[0].kernel.config.writes_dv);
  EXPECT_FALSE(choice.passes[0].kernel.config.differentiates);
}

TEST(Planning, MoreTilesThanCanBeNumberedAreRefused) {
  core::AttentionProblem problem = problem_of(64, 64, core::kMaxLength).forward;
  problem.batch.sequences = core::kMaxLength;
  EXPECT_THROW(choose_forward(problem, kH100, {}), InvalidArgument);
}

}  // namespace
}  // namespace tilewise::cuda
