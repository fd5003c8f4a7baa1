// What only C++ can ask of paged attention and append. Each refusal spoils a valid call.
#include <gtest/gtest.h>

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include <tilewise/tilewise.hpp>

#include "problem/paged_attention.hpp"
#include "support/errors.hpp"

namespace tilewise {
namespace {

using Phrases = std::initializer_list<std::string_view>;
using Shape = std::initializer_list<std::int64_t>;

TensorView view(const std::vector<float>& values, Shape shape) {
  return TensorView::contiguous(values.data(), DType::Float32, shape);
}

TensorView view(const std::vector<std::int32_t>& values, Shape shape) {
  return TensorView::contiguous(values.data(), DType::Int32, shape);
}

// Four pages of two slots, one head of dimension 2, and two sequences. Slot s holds 2s and 2s + 1.
class Pages : public testing::Test {
 protected:
  Pages() { std::iota(pool.begin(), pool.end(), 0.0F); }

  template <class Expected = InvalidArgument, class Call>
  [[nodiscard]] testing::AssertionResult leaves_all_alone(const Call& call, Phrases phrases) const {
    const auto before = std::pair(pool, out);
    testing::AssertionResult threw = test::throws<Expected>(call, phrases);
    return !threw || before == std::pair(pool, out)
               ? threw
               : testing::AssertionFailure() << "something was written";
  }

  std::vector<float> zeros = std::vector<float>(16);
  std::vector<float> pool = std::vector<float>(16);
  std::vector<float> out = std::vector<float>(4, -7);
  std::vector<std::int32_t> table = {3, 0, 1, -1};
  std::vector<std::int32_t> lengths = {3, 1};
};

class PagedArguments : public Pages {
 protected:
  void run() const { PagedAttentionPlan(tensors, options).run(tensors); }

  template <class Expected = InvalidArgument>
  [[nodiscard]] testing::AssertionResult refused(Phrases phrases) const {
    return leaves_all_alone<Expected>([&] { run(); }, phrases);
  }

  [[nodiscard]] bool keeps_the_hint() const {
    return problem::lower(tensors, options).shared_prefixes.given();
  }

  std::vector<std::int32_t> starts = {1, 0};
  std::vector<std::int32_t> hint = {0, 0, 0, 0, 0, 1, 0, 0};
  PagedAttentionTensors tensors = {.q = view(zeros, {2, 1, 1, 2}),
                                   .k_pages = view(zeros, {4, 2, 1, 2}),
                                   .v_pages = view(pool, {4, 2, 1, 2}),
                                   .out = view(out, {2, 1, 1, 2}),
                                   .block_table = view(table, {2, 2}),
                                   .key_lengths = view(lengths, {2})};
  PagedAttentionOptions options;
};

TEST_F(PagedArguments, OnePlanReadsTheIndicesOfEachRun) {
  tensors.key_starts = view(starts, {2});
  const PagedAttentionPlan plan(tensors);
  EXPECT_EQ(plan.workspace_bytes(), 0);
  plan.run(tensors);
  EXPECT_EQ(out, (std::vector<float>{7, 8, 4, 5}));

  const std::vector<std::int32_t> other_table = {-1, 2, 0, -1};
  tensors.block_table = view(other_table, {2, 2});
  starts[0] = lengths[1] = 2;
  plan.run(tensors);
  EXPECT_EQ(out, (std::vector<float>{8, 9, 1, 2}));
}

TEST_F(PagedArguments, ARunMustMatchItsPlan) {
  const PagedAttentionPlan plan(tensors);
  PagedAttentionTensors other = tensors;
  const auto run_other = [&] { plan.run(other); };
  other.block_table = view(table, {2, 1});
  EXPECT_TRUE(leaves_all_alone(run_other, {"block_table", "(2, 1)", "(2, 2)", "in the plan"}));
  other = tensors;
  other.k_pages.shape[0] = 3;
  EXPECT_TRUE(leaves_all_alone(run_other, {"k_pages", "in the plan"}));
  other = tensors;
  other.key_starts = view(starts, {2});
  EXPECT_TRUE(leaves_all_alone(run_other, {"key_starts", "not given"}));
}

TEST_F(PagedArguments, KeyStarts) {
  tensors.key_starts = view(starts, {1});
  EXPECT_TRUE(refused({"key_starts has shape (1)", "(2)"}));
  tensors.key_starts = view(starts, {2});
  starts[1] = 2;
  EXPECT_TRUE(refused({"key_starts[1] is 2", "0 to 1"}));
  starts[1] = -1;
  EXPECT_TRUE(refused({"key_starts[1] is -1"}));
}

TEST_F(PagedArguments, WithoutLengthsEveryEntryCounts) {
  tensors.key_lengths.reset();
  EXPECT_TRUE(refused({"block_table[1, 1] is -1", "0 to 3"}));
}

TEST_F(PagedArguments, SharedPrefixes) {
  tensors.shared_prefixes = view(hint, {2, 3});
  EXPECT_TRUE(refused({"shared_prefixes has shape (2, 3)", "(2, 4)"}));
  tensors.shared_prefixes = view(zeros, {2, 4});
  EXPECT_TRUE(refused<InvalidType>({"shared_prefixes has dtype float32", "int32"}));
}

TEST_F(PagedArguments, TheHintIsKeptOnlyWhereItHolds) {
  tensors.shared_prefixes = view(hint, {2, 4});
  tensors.alibi_slopes = view(zeros, {1});
  options = {.causal = true, .window_right = 3, .softcap = 5};
  EXPECT_TRUE(keeps_the_hint());
  options = {.window_left = 3};
  EXPECT_FALSE(keeps_the_hint());
  options = {.batch_invariant = true};
  EXPECT_FALSE(keeps_the_hint());
  options = {};
  tensors.alibi_slopes = view(zeros, {2, 1});
  EXPECT_FALSE(keeps_the_hint());
  tensors.alibi_slopes.reset();
  tensors.key_starts = view(starts, {2});
  EXPECT_FALSE(keeps_the_hint());
}

TEST_F(PagedArguments, TheRoomOfASequenceIsCapped) {
  tensors.k_pages.shape[1] = tensors.v_pages.shape[1] = 1 << 29;
  tensors.block_table.value().shape[1] = 1 << 20;
  EXPECT_EQ(problem::lower(tensors, options).batch.k_rows, core::kMaxLength);
}

class AppendArguments : public Pages {
 protected:
  [[nodiscard]] testing::AssertionResult refused(Phrases phrases) const {
    return leaves_all_alone([&] { append(tensors); }, phrases);
  }

  // Position p turns by p quarters.
  std::vector<float> cos = {1, 0, -1, 0};
  std::vector<float> sin = {0, 1, 0, -1};
  std::vector<float> keys = {100, 200, 300, 400};
  std::vector<float> value_pool = std::vector<float>(16);
  AppendTensors tensors = {.k = view(keys, {2, 1, 1, 2}),
                           .v = view(keys, {2, 1, 1, 2}),
                           .k_pages = view(pool, {4, 2, 1, 2}),
                           .v_pages = view(value_pool, {4, 2, 1, 2}),
                           .key_lengths = view(lengths, {2}),
                           .block_table = view(table, {2, 2}),
                           .rotary_cos = view(cos, {4, 1}),
                           .rotary_sin = view(sin, {4, 1})};
};

TEST_F(AppendArguments, QueriesMayBeRotatedInPlace) {
  out = {1, 2, 3, 4};
  tensors.q = tensors.q_out = view(out, {2, 1, 1, 2});
  append(tensors);
  EXPECT_EQ(out, (std::vector<float>{2, -1, -4, 3}));
  EXPECT_EQ(pool,
            (std::vector<float>{0, 1, 200, -100, 4, 5, -400, 300, 8, 9, 10, 11, 12, 13, 14, 15}));
}

TEST_F(AppendArguments, QueriesNeedAnOutputOfTheirShape) {
  tensors.q = view(zeros, {2, 1, 1, 2});
  EXPECT_TRUE(refused({"q was given alone", "q_out"}));
  tensors.q_out = view(out, {1, 2, 1, 2});
  EXPECT_TRUE(refused({"q_out has shape (1, 2, 1, 2)", "the shape of q"}));
}

TEST_F(AppendArguments, OneBadSequenceStopsThemAll) {
  lengths[1] = 2;
  EXPECT_TRUE(refused({"block_table[1, 1] is -1"}));
}

TEST_F(AppendArguments, ANullPoolIsRefused) {
  tensors.v_pages.data = nullptr;
  EXPECT_TRUE(refused({"v_pages", "null address"}));
}

}  // namespace
}  // namespace tilewise
