// Runs the manual's C++ examples, with the names that each takes for granted. Every value is 1, so
// every output must be.
#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <functional>
#include <numeric>
#include <vector>

#include <tilewise/tilewise.hpp>

namespace {

static_assert(TILEWISE_MANUAL_EXAMPLES == 6, "a new example needs a test here");

class Manual : public testing::Test {
 protected:
  using Shape = std::initializer_list<std::int64_t>;
  static constexpr float kUnwritten = -7;

  float* floats(Shape shape, float value) {
    return floats_
        .emplace_back(std::reduce(shape.begin(), shape.end(), 1L, std::multiplies()), value)
        .data();
  }

  tilewise::TensorView filled(Shape shape, float value = 1) {
    return tilewise::TensorView::contiguous(floats(shape, value), tilewise::DType::Float32, shape);
  }

  static float first_of(const tilewise::TensorView& view) {
    return *static_cast<float*>(view.data);
  }

 private:
  std::deque<std::vector<float>> floats_;
};

TEST_F(Manual, PlanRunAndBackward) {
  float* q = floats({1024, 8, 64}, 1);
  float* k = floats({1024, 2, 64}, 1);
  float* v = k;
  float* out = floats({1024, 8, 64}, kUnwritten);
#include "cpp_0.inc"
  EXPECT_FLOAT_EQ(*out, 1);

  *out = kUnwritten;
  void* scratch = nullptr;
  void* stream = nullptr;
#include "cpp_3.inc"
  EXPECT_FLOAT_EQ(*out, 1);

  const tilewise::AttentionOptions options;
  float* state = floats({8, 1024, 2}, kUnwritten);
  const TensorView d_out = filled({1, 1024, 8, 64});
  const TensorView dq = filled({1, 1024, 8, 64}, kUnwritten);
  const TensorView dk = filled({1, 1024, 2, 64}, kUnwritten);
  const TensorView dv = filled({1, 1024, 2, 64}, kUnwritten);
#include "cpp_1.inc"
  EXPECT_NEAR(first_of(dv), 4, 1e-4);  // one from each head of the group
}

TEST_F(Manual, Pages) {
  const auto q = filled({1, 1, 2, 64});
  const auto& k = q;
  const auto& v = q;
  const auto out = filled({1, 1, 2, 64}, kUnwritten);
  const auto k_pages = filled({1, 16, 2, 64}, kUnwritten);
  const auto v_pages = filled({1, 16, 2, 64}, kUnwritten);
  const int zero = 0;
  const int one = 1;
  const auto slots = tilewise::TensorView::contiguous(&zero, tilewise::DType::Int32, {1, 1});
  const auto& table = slots;
  const auto lengths = tilewise::TensorView::contiguous(&one, tilewise::DType::Int32, {1});
#include "cpp_2.inc"
  EXPECT_FLOAT_EQ(first_of(out), 1);
}

TEST_F(Manual, ThePagedCache) {
  const std::array<tilewise::Token, 3> tokens = {4, 5, 6};
  const std::span<const tilewise::Token> prompt = tokens;
  const auto q = filled({3, 8, 64});
  const auto& k = q;
  const auto& v = q;
  const auto out = filled({3, 8, 64}, kUnwritten);
#include "paged-cache_0.inc"
  EXPECT_FLOAT_EQ(first_of(out), 1);
}

TEST_F(Manual, AVariant) {
  const Shape shape = {1, 16, 1, 8};
  tilewise::AttentionTensors tensors = {.q = filled(shape),
                                        .k = filled(shape),
                                        .v = filled(shape),
                                        .out = filled(shape, kUnwritten),
                                        .state = filled({1, 1, 16, 2})};
  const auto table = filled({1, 256});
  const bool listed = true;
  const auto blocks =
      tilewise::TensorView::contiguous(&listed, tilewise::DType::Bool, {1, 1, 1, 1});
  const auto d_out = filled(shape);
  const auto dq = filled(shape);
  const auto dk = filled(shape);
  const auto dv = filled(shape);
  const auto d_table = filled({1, 256}, kUnwritten);
#include "variants_0.inc"
  EXPECT_FLOAT_EQ(first_of(tensors.out), 1);
  EXPECT_NEAR(first_of(d_table), 0, 1e-4);
}

}  // namespace
