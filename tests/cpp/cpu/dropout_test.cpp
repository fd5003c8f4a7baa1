#include <algorithm>

#include "core/philox.hpp"
#include "paths.hpp"
#include "reference.hpp"

namespace tilewise::cpu_test {
namespace {

// The known answers that Philox's authors publish with Random123.
TEST(Philox, GivesThePublishedAnswers) {
  const auto answer = [](core::u32 first, core::u32 second, core::u32 key) {
    const core::WordPair words = core::philox({first, second}, key);
    return core::u64{words.first} << 32 | words.second;
  };
  EXPECT_EQ(answer(0, 0, 0), 0xff1dae596cd10df2);
  EXPECT_EQ(answer(0xffffffff, 0xffffffff, 0xffffffff), 0x2c3f628bab4fd7ad);
  EXPECT_EQ(answer(0x243f6a88, 0x85a308d3, 0x13198a2e), 0xdd7ce038f62a4c12);
}

double identity(const Index& at) { return at[1] == at[3] ? 1 : 0; }

// Its output is the matrix of weights.
Call weights_call(DType type, Sizes sizes, double dropout) {
  sizes.dim = 1;
  sizes.value_dim = sizes.keys;
  Call call(type, sizes);
  call.q.fill(0);
  call.v.fill(identity);
  call.drop(dropout, -12345);
  return call;
}

class CpuDropout : public testing::TestWithParam<DType> {};

TEST_P(CpuDropout, DropsJustWhatTheRandomStreamSays) {
  for (const auto& [queries, group] : {std::pair(1, 1), {2, 1}, {1, 3}, {7, 1}, {70, 1}, {19, 3}}) {
    const Call call = weights_call(
        GetParam(),
        {.batch = 2, .queries = queries, .keys = 128, .heads = 2 * group, .kv_heads = 2}, 0.5);
    const std::vector<double> expected =
        call.blank_output()
            .out
            .fill([&](const Index& at) {
              const auto entry = [&](int dimension) { return static_cast<int>(at.at(dimension)); };
              return is_kept(call, entry(0), entry(2), entry(1), entry(3)) ? 2.0 / 128 : 0;
            })
            .values();
    on_every_path(
        [&] { EXPECT_EQ(call.run().out.values(), expected) << queries << " x " << group; });
  }
}

TEST_P(CpuDropout, BackwardDropsTheSameWeights) {
  Call call = weights_call(GetParam(), {.queries = 128, .keys = 128}, 0.75);
  Gradients blank = call.blank_gradients();
  blank.d_out.fill(identity);
  const Tensor out = call.run().out;
  const std::vector<double> transposed = Tensor(out)
                                             .fill([&](const Index& at) {
                                               return out.get({0, at[3], 0, at[1]});
                                             })
                                             .values();
  on_every_path([&] { EXPECT_EQ(call.differentiate(blank).dv.value().values(), transposed); });
}

INSTANTIATE_TEST_SUITE_P(, CpuDropout, every_type(), type_name);

TEST(CpuDropoutRate, ASmallChanceIsHonoured) {
  const Call call = weights_call(DType::Float32, {.queries = 1600, .keys = 250}, 0.001);
  // Four standard deviations.
  EXPECT_NEAR(std::ranges::count(call.run().out.values(), 0), 400, 80);
}

}  // namespace
}  // namespace tilewise::cpu_test
