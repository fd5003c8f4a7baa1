#include "../call.hpp"
#include "../paths.hpp"

namespace tilewise::cpu_test {
namespace {

// Only the dot product takes a subnormal as zero, so this proves that the other tests reach it.
TEST(CpuEmulation, BFloat16GoesThroughTheDotProduct) {
  Call call(DType::BFloat16, {.queries = 20});
  call.v.fill(0x1p-130);
  on_every_instruction_set([&] { EXPECT_EQ(call.run().out.get({}), 0); });
}

TEST(CpuEmulation, BFloat16DecodingScoresGoThroughTheDotProduct) {
  Call call(DType::BFloat16, {});
  call.q.fill(0x1p120);
  call.k.fill(0x1p-130);
  on_every_instruction_set([&] { EXPECT_EQ(call.run().lse.get({}), 0); });
}

}  // namespace
}  // namespace tilewise::cpu_test
