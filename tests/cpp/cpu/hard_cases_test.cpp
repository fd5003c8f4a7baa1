// Inputs that break attention kernels, with answers known in closed form.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "paths.hpp"
#include "reference.hpp"

namespace tilewise::cpu_test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

void expect_close(double actual, double expected, DType type) {
  if (std::isnan(expected)) {
    EXPECT_TRUE(std::isnan(actual)) << actual;
  } else if (actual != expected) {
    EXPECT_NEAR(actual, expected,
                std::isinf(expected) ? 0 : 2 * epsilon(type) * std::abs(expected));
  }
}

// Every element of query i's output is rows[i], and its LSE is lse[i] if that is given.
void expect_rows(const Call& call, const std::vector<double>& rows,
                 const std::vector<double>& lse = {}) {
  ASSERT_EQ(std::ssize(rows), call.sizes.queries);
  const auto row_size = static_cast<std::size_t>(call.sizes.heads) * call.sizes.value_dim;
  on_every_path([&] {
    const Output output = call.run();
    const std::vector<double> out = output.out.values();
    for (std::size_t index = 0; index < out.size() && !testing::Test::HasFailure(); ++index) {
      expect_close(out[index], rows[index / row_size % rows.size()], call.type);
    }
    for (std::int64_t query = 0; query < std::ssize(lse); ++query) {
      expect_close(output.lse.get({0, 0, query}), lse[query], output.lse.type());
    }
  });
}

std::vector<double> tabulate(int count, const std::function<double(int)>& value_at) {
  std::vector<double> values(count);
  std::ranges::generate(values, [&, index = 0]() mutable { return value_at(index++); });
  return values;
}

class CpuHardCase : public testing::TestWithParam<DType> {};

TEST_P(CpuHardCase, MaskThatHidesAWholeRow) {
  Call call = Call::probe(GetParam(), {.queries = 3, .keys = 4});
  call.mask = Tensor(DType::Bool, {1, 1, 3, 4}).fill([](const Index& at) { return at[2] != 1; });
  expect_rows(call, {2.5, 0, 2.5}, {std::log(4), -kInfinity, std::log(4)});
}

TEST_P(CpuHardCase, BiasThatHidesWholeTiles) {
  Call call = Call::probe(GetParam(), {.queries = 250, .keys = 250, .dim = 4});
  call.bias = Tensor(GetParam(), {1, 1, 250, 250}).fill([](const Index& at) {
    return at[3] <= at[2] && at[3] >= at[2] - 3 ? 0 : -kInfinity;
  });
  expect_rows(call, tabulate(250, [](int i) { return i < 3 ? (i + 2) / 2.0 : i - 0.5; }));
}

TEST_P(CpuHardCase, MostNegativeBiasEverywhere) {
  for (const DType bias_type : {GetParam(), DType::Float64}) {
    Call call = Call::probe(GetParam(), {.queries = 2, .keys = 4});
    call.bias = Tensor(bias_type, {1, 1, 2, 4}).fill(-largest(bias_type));
    expect_rows(call, {2.5, 2.5});
  }
}

TEST_P(CpuHardCase, ScoresAtBothEndsOfTheRange) {
  const DType bias_type = GetParam() == DType::Float64 ? DType::Float64 : DType::Float32;
  Call call = Call::probe(GetParam(), {.queries = 1, .keys = 200});
  call.bias = Tensor(bias_type, {1, 1, 1, 200}).fill([&](const Index& at) {
    return at[3] == 139 || at[3] == 199 ? largest(bias_type) : -largest(bias_type);
  });
  expect_rows(call, {170}, {largest(bias_type)});
}

TEST_P(CpuHardCase, CausalWithUnequalLengths) {
  Call few = Call::probe(GetParam(), {.queries = 2, .keys = 5});
  Call many = Call::probe(GetParam(), {.queries = 5, .keys = 2});
  few.options.causal = many.options.causal = true;
  expect_rows(few, {2.5, 3});
  expect_rows(many, {0, 0, 0, 1, 1.5}, {-kInfinity, -kInfinity, -kInfinity, 0, std::log(2)});
}

TEST_P(CpuHardCase, GroupThatStraddlesPanels) {
  Call call = Call::probe(GetParam(), {.queries = 200, .keys = 200, .heads = 7, .dim = 4});
  call.options.causal = true;
  expect_rows(call, tabulate(200, [](int i) { return (i + 2) / 2.0; }));
}

TEST_P(CpuHardCase, HugeEqualScores) {
  for (const double key : {-1024.0, 256.0}) {
    Call call = Call::probe(GetParam(), {.queries = 2, .keys = 3, .dim = 48});
    call.q.fill(512);
    call.k.fill(key);
    expect_rows(call, {2, 2});
  }
}

TEST_P(CpuHardCase, ProductThatOverflowsBeforeItIsScaled) {
  Call call = Call::probe(GetParam(), {.queries = 2, .keys = 3});
  call.q.fill(std::sqrt(largest(GetParam())));
  call.k.fill(std::sqrt(largest(GetParam())));
  for (const double scale : {1e-3, -1e-3, 0.0}) {
    call.options.scale = scale;
    expect_rows(call, {2, 2});
  }
}

TEST_P(CpuHardCase, SumBeyondTheRangeOfFloat16) {
  Call call = Call::probe(GetParam(), {.keys = 4096, .dim = 4});
  call.v.fill(1000);
  expect_rows(call, {1000});
}

TEST_P(CpuHardCase, NanStaysInTheRowsThatDependOnIt) {
  Call in_query = Call::probe(GetParam(), {.queries = 4, .keys = 4});
  in_query.q.set({0, 2, 0, 5}, kNan);
  expect_rows(in_query, {2.5, 2.5, kNan, 2.5}, {std::log(4), std::log(4), kNan, std::log(4)});

  Call in_key = Call::probe(GetParam(), {.queries = 4, .keys = 4});
  in_key.options = {.causal = true, .softcap = 30};
  in_key.k.set({0, 2, 0, 5}, kNan);
  expect_rows(in_key, {1, 1.5, kNan, kNan});

  Call in_value = Call::probe(GetParam(), {.queries = 3, .keys = 2});
  in_value.options.causal = true;
  in_value.v.fill(kNan);
  expect_rows(in_value, {0, kNan, kNan});
}

TEST_P(CpuHardCase, NanPastTheLengthAndBehindTheWindow) {
  Call call = Call::probe(GetParam(), {.queries = 2, .keys = 160});
  const auto unused = [](std::int64_t key) { return key < 133 || key >= 139; };
  call.key_lengths = vector_of(DType::Int32, {139});
  call.options = {.causal = true, .window_left = 4};
  call.k.fill([&](const Index& at) { return unused(at[1]) ? kNan : 1; });
  call.v.fill([&](const Index& at) { return unused(at[1]) ? kNan : static_cast<double>(at[1]); });
  call.bias = Tensor(DType::Float32, {1, 1, 1, 160}).fill([&](const Index& at) {
    return unused(at[3]) ? kNan : 0;
  });
  expect_rows(call, {135, 136});
}

TEST_P(CpuHardCase, EmptyPackedSequences) {
  Call call = Call::probe(GetParam(), {.queries = 5, .keys = 9});
  call.q_offsets = vector_of(DType::Int32, {0, 0, 3, 5});
  call.k_offsets = vector_of(DType::Int32, {0, 5, 5, 9});
  expect_rows(call, {0, 0, 0, 7.5, 7.5});
}

TEST_P(CpuHardCase, NoKeys) {
  Call call = Call::probe(GetParam(), {.queries = 2, .keys = 0});
  expect_rows(call, {0, 0}, {-kInfinity, -kInfinity});
  call.sinks = vector_of(DType::Float32, {-3});
  expect_rows(call, {0, 0}, {-3, -3});
}

TEST_P(CpuHardCase, SinkCountsOnce) {
  Call call = Call::probe(GetParam(), {.keys = 3});
  call.sinks = vector_of(GetParam(), {0});
  expect_rows(call, {1.5}, {std::log(4)});
  call.sinks = vector_of(GetParam(), {-kInfinity});
  expect_rows(call, {2}, {std::log(3)});
}

TEST_P(CpuHardCase, WindowsOfAnySize) {
  Call call = Call::probe(GetParam(), {.queries = 3, .keys = 3});
  call.options = {.window_left = 0, .window_right = std::numeric_limits<std::int64_t>::max()};
  expect_rows(call, {2, 2.5, 3});
}

TEST_P(CpuHardCase, RowsFarApart) {
  constexpr std::int64_t kStride = std::int64_t{1} << 30;
  constexpr std::size_t kBytes = 5 * kStride * sizeof(double);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  Call call(GetParam(), {.queries = 5, .keys = 5});
  call.k = call.v = call.q;
  const int row_bytes = 64 * core::size_of(static_cast<core::Element>(GetParam()));
  for (std::int64_t row = 0; row < 5; ++row) {
    std::memcpy(static_cast<char*>(memory) + row * kStride * (row_bytes / 64),
                static_cast<char*>(call.q.view().data) + row * row_bytes, row_bytes);
  }
  const Reference reference(call);
  on_every_path([&] {
    const Output output = call.blank_output();
    AttentionTensors tensors = call.tensors(output);
    tensors.q.data = memory;
    tensors.q.strides[1] = kStride;
    tensors.k = tensors.v = tensors.q;
    plan(tensors).run(tensors);
    EXPECT_TRUE(reference.accepts(output));
  });
  munmap(memory, kBytes);
}

INSTANTIATE_TEST_SUITE_P(, CpuHardCase, every_type(), type_name);

TEST(CpuLargeCounts, MoreThan65536SequencesOrHeads) {
  constexpr int kCount = 65537;
  for (const Sizes sizes : {Sizes{.batch = kCount, .keys = 2, .dim = 1},
                            Sizes{.keys = 2, .heads = kCount, .kv_heads = kCount, .dim = 1},
                            Sizes{.keys = 2, .heads = kCount, .dim = 1}}) {
    const Call call(DType::Float32, sizes);
    EXPECT_TRUE(Reference(call).accepts(call.run({.threads = 2})));
  }
}

}  // namespace
}  // namespace tilewise::cpu_test
