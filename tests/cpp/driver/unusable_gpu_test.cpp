// What a caller is told when the driver is there but cannot run our kernels.
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include <tilewise/tilewise.hpp>

#include "driver/fake_driver.hpp"
#include "support/errors.hpp"
#include "support/gpu_call.hpp"

namespace tilewise {
namespace {

using test::call_on_gpu;
using test::fake_driver;

[[noreturn]] void print_why_unavailable_and_exit() {
  try {
    static_cast<void>(plan(call_on_gpu(0)));
  } catch (const Unavailable& error) {
    std::cerr << error.what();
    std::_Exit(EXIT_SUCCESS);
  }
  std::_Exit(EXIT_FAILURE);
}

// The library starts the driver once, so each of these needs a process of its own.
class DriverStart : public testing::Test {
 protected:
  ~DriverStart() override { fake_driver() = {}; }

  static void expect_unavailable(const char* pattern) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT(print_why_unavailable_and_exit(), testing::ExitedWithCode(EXIT_SUCCESS), pattern);
  }
};

TEST_F(DriverStart, TooOld) {
  fake_driver().version = 11080;
  expect_unavailable("driver is too old.*CUDA 11.8.*12.1");
}

TEST_F(DriverStart, OnlyTheToolkitsStub) {
  fake_driver().failing_call = "cuDriverGetVersion";
  expect_unavailable("no NVIDIA driver.*stub");
}

TEST_F(DriverStart, NoGpu) {
  fake_driver().failing_call = "cuInit";
  fake_driver().failure = cuda::api::kNoDevice;
  expect_unavailable("sees no GPU.*CUDA_VISIBLE_DEVICES");
}

TEST_F(DriverStart, Fails) {
  fake_driver().failing_call = "cuInit";
  expect_unavailable("cuInit failed: the fake driver refused");
}

TEST(UnusableGpu, NamesAnUnsupportedArchitecture) {
  EXPECT_TRUE(test::throws<Unavailable>([] { return plan(call_on_gpu(1)); }, {"sm_61", "sm_80"}));
}

TEST(UnusableGpu, NamesADeviceThatIsNotThere) {
  EXPECT_TRUE(test::throws<InvalidArgument>([] { return plan(call_on_gpu(5)); }, {"cuda:5"}));
}

}  // namespace
}  // namespace tilewise
