// Each test spoils one thing in a valid merge.
#include <gtest/gtest.h>

#include <array>
#include <numbers>
#include <vector>

#include <tilewise/tilewise.hpp>

#include "support/errors.hpp"

namespace tilewise {
namespace {

// Batch 1, 3 queries, 2 heads, value dimension 4.
struct Storage {
  std::array<float, 24> out = {};
  std::array<float, 6> lse = {};

  PartialResult view() {
    return {TensorView::contiguous(out.data(), DType::Float32, {1, 3, 2, 4}),
            TensorView::contiguous(lse.data(), DType::Float32, {1, 2, 3})};
  }
};

class MergeArguments : public testing::Test {
 protected:
  template <class Expected = InvalidArgument>
  testing::AssertionResult refused(std::initializer_list<std::string_view> phrases) {
    return test::throws<Expected>([&] { merge(parts, result); }, phrases);
  }

  Storage zeros;
  Storage merged;
  std::vector<PartialResult> parts = {zeros.view(), zeros.view()};
  PartialResult result = merged.view();
};

TEST_F(MergeArguments, TheUnspoiledCallRuns) {
  merge(parts, result);
  EXPECT_NEAR(merged.lse.back(), std::numbers::ln2, 1e-6);
}

TEST_F(MergeArguments, PartCount) {
  parts.assign(257, zeros.view());
  EXPECT_TRUE(refused({"257 parts", "1 to 256"}));
  parts.clear();
  EXPECT_TRUE(refused({"0 parts"}));
}

TEST_F(MergeArguments, UnequalShapes) {
  parts[1].out.shape[1] = 2;
  EXPECT_TRUE(refused({"part 1's out has shape (1, 2, 2, 4)", "(1, 3, 2, 4)"}));
}

TEST_F(MergeArguments, LseType) {
  parts[1].lse.dtype = DType::BFloat16;
  EXPECT_TRUE(refused<InvalidType>({"part 1's lse has dtype bfloat16", "float32"}));
}

TEST_F(MergeArguments, ResultOnAnotherDevice) {
  result.out.device = {DeviceKind::Cuda, 0};
  EXPECT_TRUE(refused({"the result's out is on device cuda:0", "cpu"}));
}

}  // namespace
}  // namespace tilewise
