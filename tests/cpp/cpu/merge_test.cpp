#include <cmath>
#include <limits>

#include "paths.hpp"
#include "reference.hpp"

namespace tilewise::cpu_test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Output merged(const Call& call, const std::vector<Output>& parts) {
  std::vector<PartialResult> views;
  views.reserve(parts.size());
  for (const Output& part : parts) {
    views.push_back({part.out.view(), part.lse.view()});
  }
  Output result = call.blank_output();
  merge(views, {result.out.view(), result.lse.view()}, {.threads = 2});
  return result;
}

Output constant_part(const Call& call, double out, double lse) {
  Output part = call.blank_output();
  part.out.fill(out);
  part.lse.fill(lse);
  return part;
}

void expect_constant(const Tensor& tensor, double value) {
  const std::vector<double> values = tensor.values();
  EXPECT_EQ(values, std::vector(values.size(), value));
}

class CpuMerge : public testing::TestWithParam<DType> {};

TEST_P(CpuMerge, PartsOfTheKeysGiveTheWhole) {
  for (const Storage storage : {Storage::Contiguous, Storage::Unaligned, Storage::Scattered}) {
    Call call(GetParam(), {.batch = 2, .queries = 30, .keys = 20, .heads = 3, .dim = 37}, storage);
    call.options.causal = true;
    const Reference reference(call);
    std::vector<Output> parts;
    for (const int share : {0, 1, 2}) {
      call.mask = Tensor(DType::Bool, {1, 1, 1, 20}).fill([&](const Index& at) {
        return at[3] % 3 == share;
      });
      parts.push_back(call.run());
    }
    on_every_instruction_set([&] { EXPECT_TRUE(reference.accepts(merged(call, parts))); });
  }
}

TEST_P(CpuMerge, EmptyPartsAddNothingWhateverTheyHold) {
  const Call call(GetParam(), {.queries = 2});
  const Output empty = constant_part(call, std::nan(""), -kInfinity);
  on_every_instruction_set([&] {
    const Output nothing = merged(call, {empty, empty});
    expect_constant(nothing.out, 0);
    expect_constant(nothing.lse, -kInfinity);
    const Output one = merged(call, {empty, constant_part(call, 3, -500), empty});
    expect_constant(one.out, 3);
    expect_constant(one.lse, -500);
  });
}

TEST_P(CpuMerge, TheMostPartsWithHugeLogSums) {
  const Call call(GetParam(), {});
  std::vector<Output> parts;
  parts.reserve(256);
  for (int index = 0; index < 256; ++index) {
    parts.push_back(constant_part(call, index % 2, 0x1p100));
  }
  on_every_instruction_set([&] { expect_constant(merged(call, parts).out, 0.5); });
}

Output part_gradient(const Call& call, const Output& part, const Output& result,
                     const Output& d_result) {
  const auto views = [](const Output& output) {
    return PartialResult{output.out.view(), output.lse.view()};
  };
  Output d_part = call.blank_output();
  merge_backward(views(part), views(result), views(d_result), views(d_part), {.threads = 2});
  return d_part;
}

// Equal parts have weight 1/2, so d_out is halved, and d_lse = (d_out · (part - result) + d_lse)
// / 2.
TEST_P(CpuMerge, GradientsOfAPart) {
  for (const Storage storage : {Storage::Contiguous, Storage::Unaligned, Storage::Scattered}) {
    const Call call(GetParam(), {.batch = 2, .queries = 30, .heads = 3, .dim = 37}, storage);
    const Output part = constant_part(call, 5, 0);
    Output d_result = constant_part(call, 0, 4);
    const auto row_number = [](const Index& at) { return at[0] * 90 + at[1] * 3 + at[2]; };
    d_result.out.fill(row_number);
    Output expected = call.blank_output();
    expected.out.fill([&](const Index& at) { return d_result.out.get(at) / 2; });
    expected.lse.fill([&](const Index& at) { return row_number({at[0], at[2], at[1]}) * 37 + 2; });
    on_every_instruction_set([&] {
      const Output result = merged(call, {part, constant_part(call, 1, 0)});
      const Output d_part = part_gradient(call, part, result, d_result);
      EXPECT_EQ(d_part.out.values(), expected.out.values());
      EXPECT_EQ(d_part.lse.values(), expected.lse.values());
    });
  }
}

TEST_P(CpuMerge, AnEmptyPartHasNoGradientWhateverItHolds) {
  const Call call(GetParam(), {.queries = 2});
  const Output empty = constant_part(call, std::nan(""), -kInfinity);
  on_every_instruction_set([&] {
    const Output d_part =
        part_gradient(call, empty, merged(call, {empty}), constant_part(call, 1, 1));
    expect_constant(d_part.out, 0);
    expect_constant(d_part.lse, 0);
  });
}

INSTANTIATE_TEST_SUITE_P(, CpuMerge, every_type(), type_name);

}  // namespace
}  // namespace tilewise::cpu_test
