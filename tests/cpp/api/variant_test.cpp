// A variant given as source text, on the CPU. tests/python/test_flex.py checks many more results.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <vector>

#include <tilewise/tilewise.hpp>

#include "cpu/user/loops.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilewise {
namespace {

// Q is 0 and V[j] is j + 1, over 3 queries and 3 keys. The table is a bias by distance.
class UserVariant : public testing::Test {
 protected:
  static TensorView rows(const std::array<double, 3>& values) {
    return TensorView::contiguous(values.data(), DType::Float64, {1, 3, 1, 1});
  }
  static TensorView pair(const std::array<double, 2>& values) {
    return TensorView::contiguous(values.data(), DType::Float64, {2});
  }

  template <class Expected = InvalidArgument>
  [[nodiscard]] testing::AssertionResult refused(
      std::initializer_list<std::string_view> phrases) const {
    return test::throws<Expected>(
        [&] { static_cast<void>(plan_backward(tensors, gradients, options)); }, phrases);
  }

  test::TemporaryFolder cache;
  test::ScopedVariable cache_variable = {"TILEWISE_CACHE_DIR", cache.path()};
  std::array<double, 3> zeros = {}, v = {1, 2, 3}, out = {}, d_out = {0, 1, 0};
  std::array<double, 2> table = {0, std::log(3.0)}, d_table = {7, 7};
  std::array<double, 6> state = {};
  AttentionTensors tensors = {
      .q = rows(zeros),
      .k = rows(zeros),
      .v = rows(v),
      .out = rows(out),
      .state = TensorView::contiguous(state.data(), DType::Float64, {1, 1, 3, 2}),
      .parameters = {{"table", pair(table)}, {"reach", 2}}};
  AttentionOptions options = {
      .variant = {.score = "return score + table(query - key);",
                  .score_gradient = "table.add_gradient(gradient, query - key); return gradient;",
                  .visible = "return key <= query && query - key < reach;"}};
  GradientTensors gradients = {.d_out = rows(d_out), .d_parameters = {{"table", pair(d_table)}}};
};

TEST_F(UserVariant, ChangesAndHidesScoresAndGivesItsTensorsGradients) {
  plan(tensors, options).run(tensors);
  EXPECT_NEAR(out[0], 1, 1e-12);
  EXPECT_NEAR(out[1], 1.25, 1e-12);
  EXPECT_NEAR(out[2], 2.25, 1e-12);
  plan_backward(tensors, gradients, options).run(tensors, gradients);
  EXPECT_NEAR(d_table[0], 0.1875, 1e-12);
  EXPECT_NEAR(d_table[1], -0.1875, 1e-12);
}

TEST_F(UserVariant, APlanTakesNewNumbersAndClampsIndices) {
  const AttentionPlan planned = plan(tensors, options);
  tensors.parameters[1].value = 3;
  planned.run(tensors);
  EXPECT_NEAR(out[2], (3 * 1 + 3 * 2 + 1 * 3) / 7.0, 1e-12);
  tensors.parameters[1].value = 3.0;
  EXPECT_TRUE(test::throws<InvalidArgument>([&] { planned.run(tensors); }, {"parameters differ"}));
}

TEST_F(UserVariant, ACompilersErrorNamesTheHookAndItsLine) {
  options.variant.visible = "\nreturn kye < query;";
  EXPECT_TRUE(refused<Error>({"variant.visible:2", "kye"}));
}

TEST_F(UserVariant, AMissingCompilerIsNamed) {
  const test::ScopedVariable compiler("CXX", "/no/such/compiler");
  options.variant.visible = "return key != 1234;";
  EXPECT_TRUE(refused<Unavailable>({"/no/such/compiler", "CXX"}));
}

TEST_F(UserVariant, BadNames) {
  for (const char* name : {"", "2nd", "a b", "key", "table"}) {
    tensors.parameters[1].name = name;
    EXPECT_TRUE(refused({"named '" + std::string(name) + "'"}));
  }
}

TEST_F(UserVariant, BadParameters) {
  tensors.parameters[1].value = TensorView::contiguous(nullptr, DType::Float32, {0});
  EXPECT_TRUE(refused({"reach has shape (0)"}));
  tensors.parameters[1].value = 2;
  for (int extra = 0; extra < 60; ++extra) {
    tensors.parameters.push_back({"p" + std::to_string(extra), 1.0});
  }
  EXPECT_TRUE(refused({"65 words"}));
  options.variant = {};
  EXPECT_TRUE(refused({"neither score nor visible"}));
}

TEST_F(UserVariant, BadGradients) {
  gradients.d_parameters[0].gradient.strides[0] = 2;
  EXPECT_TRUE(refused({"the gradient of table", "contiguous"}));
  gradients.d_parameters[0].gradient.shape[0] = 1;
  EXPECT_TRUE(refused({"the gradient of table", "shape (1)"}));
  gradients.d_parameters[0].name = "reach";
  EXPECT_TRUE(refused({"'reach', which is not a tensor"}));
  options.variant.score_gradient.clear();
  EXPECT_TRUE(refused({"no score_gradient"}));
}

TEST(HookFunctions, ExpAndTanhAreGoodToTwoUnits) {
  for (int step = -8600; step <= 8800; ++step) {
    const float x = static_cast<float>(step) / 100;
    ASSERT_NEAR(user::exp(x) / std::exp(double{x}), 1, 0x1p-22) << x;
    for (const float y : {x, x / 1000}) {
      ASSERT_NEAR(user::tanh(y), std::tanh(double{y}), 0x1p-22 * std::abs(std::tanh(y))) << y;
    }
  }
  EXPECT_EQ(user::exp(-user::kInfinity), 0);
  EXPECT_EQ(user::exp(89.0F), user::kInfinity);
  EXPECT_EQ(user::tanh(-user::kInfinity), -1);
  EXPECT_TRUE(std::isnan(user::exp(user::kNotANumber)) &&
              std::isnan(user::tanh(user::kNotANumber)));
}

TEST(HookFunctions, IntegerDivisionRoundsDownAndNeverTraps) {
  for (int a = -9; a <= 9; ++a) {
    for (int b = -4; b <= 4; ++b) {
      const int quotient = b == 0 ? 0 : static_cast<int>(std::floor(1.0 * a / b));
      EXPECT_EQ(user::floor_div(a, b), quotient);
      EXPECT_EQ(user::floor_mod(a, b), b == 0 ? 0 : a - quotient * b);
    }
  }
}

}  // namespace
}  // namespace tilewise
