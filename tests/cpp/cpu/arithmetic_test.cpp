// The vector conversions, exp and tanh, seen through calls with one or two keys.
#include <cmath>
#include <numeric>

#include "call.hpp"
#include "paths.hpp"

namespace tilewise::cpu_test {
namespace {

constexpr int kPoints = 2000;

// Query i's score with the first key is point(i), and with any other key 0.
Call sweep(DType type, int keys, const std::function<double(double)>& point) {
  Call call(type, {.queries = kPoints, .keys = keys, .dim = 1});
  call.q.fill([&](const Index& at) { return point(static_cast<double>(at[1]) / (kPoints - 1)); });
  call.k.fill([](const Index& at) { return at[1] == 0; });
  call.v = call.k;
  return call;
}

TEST(CpuArithmetic, ExpOverItsRange) {
  for (const DType type : {DType::Float32, DType::Float64}) {
    const double least = type == DType::Float32 ? -70 : -660;
    const Call call = sweep(type, 2, [&](double t) { return least * t * t; });
    on_every_instruction_set([&] {
      const Output output = call.run();
      for (int i = 0; i < kPoints; ++i) {
        const double x = call.q.get({0, i});
        const double exact = 1 / (1 + std::exp(-x));
        // Rounding x itself would change e^x by |x| epsilon / 2.
        ASSERT_NEAR(output.out.get({0, i}), exact, (3 - x) * epsilon(type) * exact) << x;
      }
    });
  }
}

TEST(CpuArithmetic, TanhKeepsItsRelativeAccuracy) {
  for (const DType type : {DType::Float32, DType::Float64}) {
    for (const double sign : {-1, 1}) {
      Call call = sweep(type, 1, [&](double t) { return sign * std::pow(10, 16 * t - 12); });
      call.options.softcap = 1;
      on_every_instruction_set([&] {
        const Output output = call.run();
        for (int i = 0; i < kPoints; ++i) {
          const double exact = std::tanh(call.q.get({0, i}));
          ASSERT_NEAR(output.lse.get({0, 0, i}), exact, 4 * epsilon(type) * std::abs(exact));
        }
      });
    }
  }
}

// The mean of two neighbours is a tie, so this reads every value and rounds between all of them.
TEST(CpuArithmetic, HalfTypesRoundToNearestEven) {
  for (const DType type : {DType::Float16, DType::BFloat16}) {
    Call call(type, {.batch = 256, .keys = 2, .dim = 1, .value_dim = 256});
    call.q.fill(0);
    auto* bits = static_cast<std::uint16_t*>(call.v.view().data);
    for (int row = 0; row < 512; ++row, bits += 256) {
      std::iota(bits, bits + 256, static_cast<std::uint16_t>(row / 2 * 256 + row % 2));
    }
    on_every_instruction_set([&] {
      const Output output = call.run();
      for (int value = 0; value < 65536; ++value) {
        const int batch = value / 256;
        const int column = value % 256;
        const double sum = call.v.get({batch, 0, 0, column}) + call.v.get({batch, 1, 0, column});
        const double expected = rounded(rounded(sum, DType::Float32) / 2, type);
        const double actual = output.out.get({batch, 0, 0, column});
        ASSERT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected)))
            << "bits " << value << ": " << actual << " for " << expected;
      }
    });
  }
}

}  // namespace
}  // namespace tilewise::cpu_test
