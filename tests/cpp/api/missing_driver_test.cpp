#include <dlfcn.h>
#include <gtest/gtest.h>

#include <tilewise/tilewise.hpp>

#include "support/errors.hpp"
#include "support/gpu_call.hpp"

namespace tilewise {
namespace {

TEST(MissingDriver, IsNamedEachTime) {
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) {
    GTEST_SKIP() << "this machine has a driver";
  }
  const auto plan_on_gpu = [] { return plan(test::call_on_gpu(0)); };
  EXPECT_TRUE(test::throws<Unavailable>(plan_on_gpu, {"no NVIDIA driver", "libcuda.so.1"}));
  EXPECT_TRUE(test::throws<Unavailable>(plan_on_gpu, {"no NVIDIA driver", "libcuda.so.1"}));
}

}  // namespace
}  // namespace tilewise
