// Each test spoils one thing in a valid call.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include <tilewise/tilewise.hpp>

#include "problem/attention.hpp"
#include "support/errors.hpp"
#include "support/gpu_call.hpp"

namespace tilewise {
namespace {

using Phrases = std::initializer_list<std::string_view>;
using Shape = std::initializer_list<std::int64_t>;

constexpr float kUnwritten = -7;

// Batch 2, 3 queries, 5 keys, 4 heads on 2, head dimension 8, value dimension 6.
class AttentionArguments : public testing::Test {
 protected:
  TensorView input(Shape shape, DType dtype = DType::Float32) {
    return TensorView::contiguous(zeros.data(), dtype, shape);
  }
  TensorView output(Shape shape) {
    return TensorView::contiguous(results.data(), DType::Float32, shape);
  }
  void run() const { plan(tensors, options).run(tensors); }

  template <class Expected = InvalidArgument>
  [[nodiscard]] testing::AssertionResult refused(Phrases phrases) const {
    testing::AssertionResult threw = test::throws<Expected>([&] { run(); }, phrases);
    if (threw && std::ranges::count(results, kUnwritten) != std::ssize(results)) {
      return testing::AssertionFailure() << "the output was written";
    }
    return threw;
  }

  std::vector<float> zeros = std::vector<float>(8192);
  std::vector<float> results = std::vector<float>(8192, kUnwritten);
  AttentionTensors tensors = {.q = input({2, 3, 4, 8}),
                              .k = input({2, 5, 2, 8}),
                              .v = input({2, 5, 2, 6}),
                              .out = output({2, 3, 4, 6})};
  AttentionOptions options;
};

// The same rows, as two packed sequences.
class PackedArguments : public AttentionArguments {
 protected:
  PackedArguments() {
    tensors = {.q = input({6, 4, 8}),
               .k = input({10, 2, 8}),
               .v = input({10, 2, 6}),
               .out = output({6, 4, 6}),
               .q_offsets = TensorView::contiguous(q_offsets.data(), DType::Int32, {3}),
               .k_offsets = TensorView::contiguous(k_offsets.data(), DType::Int64, {3})};
  }

  std::array<std::int32_t, 3> q_offsets = {0, 2, 6};
  std::array<std::int64_t, 3> k_offsets = {0, 7, 10};
};

TEST_F(AttentionArguments, TheUnspoiledCallWritesExactlyItsOutput) {
  run();
  EXPECT_EQ(std::ranges::count(results, 0.0F), 2 * 3 * 4 * 6);
}

TEST_F(PackedArguments, TheUnspoiledCallWritesExactlyItsOutput) {
  run();
  EXPECT_EQ(std::ranges::count(results, 0.0F), 6 * 4 * 6);
}

TEST_F(AttentionArguments, Rank) {
  tensors.k = input({5, 2, 8});
  EXPECT_TRUE(refused({"k has shape (5, 2, 8)", "4 dimensions"}));
  tensors.k.rank = 9;
  EXPECT_TRUE(refused({"k has 9 dimensions"}));
}

TEST_F(AttentionArguments, NegativeSize) {
  tensors.q.shape[1] = -3;
  EXPECT_TRUE(refused({"q has shape (2, -3, 4, 8)"}));
}

TEST_F(AttentionArguments, NullAddress) {
  tensors.v.data = nullptr;
  EXPECT_TRUE(refused({"v has", "null address"}));
}

TEST_F(AttentionArguments, KeysOfAnotherHeadDimension) {
  tensors.k = input({2, 5, 2, 16});
  EXPECT_TRUE(refused({"k has shape (2, 5, 2, 16)", "(2, 5, 2, 8)"}));
}

TEST_F(AttentionArguments, FewerValuesThanKeys) {
  tensors.v = input({2, 4, 2, 6});
  EXPECT_TRUE(refused({"v has shape (2, 4, 2, 6)", "(2, 5, 2, 6)"}));
}

TEST_F(AttentionArguments, HeadsThatDoNotGroup) {
  tensors.k = input({2, 5, 3, 8});
  tensors.v = input({2, 5, 3, 6});
  EXPECT_TRUE(refused({"4 heads", "k has 3", "multiple"}));
}

TEST_F(AttentionArguments, HeadDimensionTooLarge) {
  tensors.q = input({2, 3, 4, 513});
  tensors.k = input({2, 5, 2, 513});
  EXPECT_TRUE(refused({"head dimension 513", "512"}));
}

TEST_F(AttentionArguments, Types) {
  tensors.k.dtype = DType::Float16;
  EXPECT_TRUE(refused<InvalidType>({"k has dtype float16", "float32"}));
  tensors.q.dtype = DType::Int32;
  EXPECT_TRUE(refused<InvalidType>({"q has dtype int32", "bfloat16"}));
}

TEST_F(AttentionArguments, MixedDevices) {
  tensors.v.device = {DeviceKind::Cuda, 1};
  EXPECT_TRUE(refused({"v is on device cuda:1", "cpu"}));
}

TEST_F(AttentionArguments, Float64OnAGpu) {
  tensors = test::call_on_gpu(0);
  tensors.q.dtype = tensors.k.dtype = tensors.v.dtype = tensors.out.dtype = DType::Float64;
  EXPECT_TRUE(refused<InvalidType>({"q has dtype float64", "bfloat16, float32", "cuda:0"}));
}

TEST_F(AttentionArguments, Float8GivesBFloat16AndHasNoBackwardPass) {
  tensors.q.dtype = tensors.k.dtype = tensors.v.dtype = DType::Float8E4M3;
  EXPECT_TRUE(refused<InvalidType>({"out has dtype float32", "bfloat16"}));
  tensors.out.dtype = DType::BFloat16;
  tensors.state = output({2, 4, 3, 2});
  EXPECT_TRUE(refused({"state was given", "float8_e4m3fn", "no backward pass"}));
  EXPECT_TRUE(
      test::throws<InvalidArgument>([&] { return plan_backward(tensors, {.d_out = tensors.out}); },
                                    {"gradients", "no backward pass"}));
}

TEST_F(AttentionArguments, QuantizeTakesSixteenBitsAndHasNoBackwardPass) {
  options.quantize = true;
  EXPECT_TRUE(refused<InvalidType>({"quantize", "q has dtype float32"}));
  tensors.q.dtype = tensors.k.dtype = tensors.v.dtype = tensors.out.dtype = DType::Float16;
  tensors.state = output({2, 4, 3, 2});
  EXPECT_TRUE(refused({"state was given", "quantize", "no backward pass"}));
}

TEST_F(AttentionArguments, Tf32IsAllowedOnlyForFloat32) {
  EXPECT_FALSE(problem::lower(tensors, options).allows_tf32);
  options.allow_tf32 = true;
  EXPECT_TRUE(problem::lower(tensors, options).allows_tf32);
  tensors.q.dtype = tensors.k.dtype = tensors.v.dtype = tensors.out.dtype = DType::Float16;
  EXPECT_FALSE(problem::lower(tensors, options).allows_tf32);
}

TEST_F(AttentionArguments, Output) {
  tensors.out.strides[1] = 0;
  EXPECT_TRUE(refused({"out has strides", "overlap"}));
  tensors.out = output({2, 3, 4, 8});
  EXPECT_TRUE(refused({"out has shape (2, 3, 4, 8)", "(2, 3, 4, 6)"}));
}

TEST_F(AttentionArguments, Lse) {
  tensors.lse = input({2, 3, 4});
  EXPECT_TRUE(refused({"lse has shape (2, 3, 4)", "(2, 4, 3)"}));
  tensors.lse = input({2, 4, 3}, DType::Float16);
  EXPECT_TRUE(refused<InvalidType>({"lse has dtype float16", "float32"}));
}

TEST_F(AttentionArguments, BiasThatDoesNotBroadcast) {
  tensors.bias = input({2, 3, 5});
  EXPECT_TRUE(refused({"bias has shape (2, 3, 5)", "(2, 4, 3, 5)"}));
}

TEST_F(AttentionArguments, MaskThatIsNotBoolean) {
  tensors.mask = input({3, 5});
  EXPECT_TRUE(refused<InvalidType>({"mask has dtype float32", "bool"}));
}

TEST_F(AttentionArguments, PerHeadTensors) {
  tensors.sinks = input({2});
  EXPECT_TRUE(refused({"sinks has shape (2)", "(4)"}));
  tensors.sinks.reset();
  tensors.alibi_slopes = input({3, 4});
  EXPECT_TRUE(refused({"alibi_slopes has shape (3, 4)", "(2, 4)"}));
}

TEST_F(AttentionArguments, KeyLengthsOutOfRange) {
  std::array<std::int32_t, 2> lengths = {5, 6};
  tensors.key_lengths = TensorView::contiguous(lengths.data(), DType::Int32, {2});
  EXPECT_TRUE(refused({"key_lengths[1] is 6", "0 to 5"}));
  lengths = {-1, 5};
  EXPECT_TRUE(refused({"key_lengths[0] is -1"}));
}

TEST_F(AttentionArguments, Options) {
  options = {.scale = std::numeric_limits<double>::quiet_NaN()};
  EXPECT_TRUE(refused({"scale is nan", "finite"}));
  options = {.softcap = 0};
  EXPECT_TRUE(refused({"softcap is 0", "positive"}));
  options = {.window_left = -1};
  EXPECT_TRUE(refused({"window", "left", "-1"}));
}

TEST_F(AttentionArguments, RunWithTensorsOtherThanPlanned) {
  const AttentionPlan planned = plan(tensors);
  const auto run_planned = [&] { planned.run(tensors); };
  tensors.bias = input({3, 5});
  EXPECT_TRUE(test::throws<InvalidArgument>(run_planned, {"bias is", "not given in the plan"}));
  tensors.k.strides[0] = 0;
  EXPECT_TRUE(test::throws<InvalidArgument>(run_planned, {"k is", "(0, 16, 8, 1)", "plan"}));
}

TEST_F(PackedArguments, OneOffsetTensorAlone) {
  tensors.k_offsets.reset();
  EXPECT_TRUE(refused({"q_offsets", "both"}));
}

TEST_F(PackedArguments, OffsetTensors) {
  tensors.k_offsets = TensorView::contiguous(k_offsets.data(), DType::Int64, {2});
  EXPECT_TRUE(refused({"k_offsets has shape (2)", "(3)"}));
  tensors.q_offsets = input({3});
  EXPECT_TRUE(refused<InvalidType>({"q_offsets has dtype float32", "int32 or int64"}));
}

TEST_F(PackedArguments, OffsetValues) {
  k_offsets = {0, 7, 11};
  EXPECT_TRUE(refused({"k_offsets ends at 11", "10"}));
  q_offsets = {0, 8, 6};
  EXPECT_TRUE(refused({"q_offsets decreases from 8 to 6"}));
  q_offsets = {1, 2, 6};
  EXPECT_TRUE(refused({"q_offsets starts at 1"}));
}

TEST(ContiguousView, RefusesFiveDimensions) {
  EXPECT_TRUE(test::throws<InvalidArgument>(
      [] {
        TensorView::contiguous(nullptr, DType::Float32, {1, 1, 1, 1, 1});
      },
      {"5 dimensions"}));
}

}  // namespace
}  // namespace tilewise
