// What a whole plan and run ask of the driver. The kernels are compiled, but never run.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <set>
#include <string>
#include <vector>

#include <tilewise/tilewise.hpp>

#include "cuda/backend.hpp"
#include "driver/fake_driver.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/gpu_call.hpp"

namespace tilewise {
namespace {

class WholeCall : public testing::Test {
 protected:
  void SetUp() override {
    try {
      cuda::compiler();
    } catch (const Unavailable& error) {
      GTEST_SKIP() << error.what();
    }
  }
  ~WholeCall() override { fake = {}; }

  test::TemporaryFolder cache;
  test::ScopedVariable cache_variable = {"TILEWISE_CACHE_DIR", cache.path()};
  test::FakeDriver& fake = test::fake_driver();
  AttentionTensors tensors = test::call_on_gpu(0);
};

TEST_F(WholeCall, RunOnlyQueuesWorkOnTheCallersStream) {
  const AttentionPlan planned = plan(tensors, {.causal = true});
  std::vector<std::byte> workspace(planned.workspace_bytes());
  int stream = 0;
  fake = {};
  planned.run(
      tensors,
      {.workspace = workspace.data(), .workspace_bytes = workspace.size(), .stream = &stream});

  const std::set<std::string> harmless = {"cuCtxGetCurrent",        "cuCtxPushCurrent_v2",
                                          "cuCtxPopCurrent_v2",     "cuMemsetD32Async",
                                          "cuTensorMapEncodeTiled", "cuLaunchKernelEx"};
  for (const std::string& call : fake.calls) {
    EXPECT_TRUE(harmless.contains(call)) << call;
  }
  ASSERT_FALSE(fake.launches.empty());
  for (const test::RecordedLaunch& launch : fake.launches) {
    EXPECT_EQ(launch.config.stream, &stream);
  }
  EXPECT_EQ(test::fake_current_device(), -1);
}

TEST_F(WholeCall, AnOlderGpuIsAskedForNothingOfHoppers) {
  const test::ScopedVariable older("TILEWISE_FORCE", "architecture=86,shared_kib=99,splits=2");
  const AttentionPlan planned = plan(tensors);
  EXPECT_LE(fake.shared_bytes_allowed, 99 * 1024);
  std::vector<std::byte> workspace(planned.workspace_bytes());
  planned.run(tensors, {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
  EXPECT_TRUE(fake.tensor_maps.empty());
  ASSERT_EQ(fake.launches.size(), 2U);
  for (const test::RecordedLaunch& launch : fake.launches) {
    EXPECT_TRUE(launch.attributes.empty());
  }
}

TEST_F(WholeCall, AKernelIsLoadedOnceEvenDuringCapture) {
  const auto modules_loaded_by_planning = [&] {
    fake = {};
    fake.capturing = true;
    static_cast<void>(plan(tensors, {.softcap = 30}));  // a kernel that no other test loads
    return std::ranges::count(fake.calls, "cuModuleLoadData");
  };
  EXPECT_GT(modules_loaded_by_planning(), 0);
  EXPECT_EQ(modules_loaded_by_planning(), 0);
}

TEST_F(WholeCall, AVariantCompilesIntoEitherScheduleOnceWhateverItsParametersHold) {
  const auto view = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return TensorView::contiguous(tensors.q.data, dtype, shape, tensors.q.device);
  };
  tensors.state = view(DType::Float32, {1, 1, 128, 2});
  tensors.block_mask = view(DType::Bool, {1, 1});
  const AttentionOptions options = {
      .variant = {.score = "return cap * tanh(score) + table(head, query - key);",
                  .score_gradient = "table.add_gradient(gradient, head, query - key);"
                                    "return divide(gradient, exp(abs(score)));",
                  .visible = "return floor_mod(key, step) < max(query, 1);"}};
  const auto modules_loaded = [&](int length, bool deterministic = false) {
    tensors.parameters = {
        {"table", view(DType::BFloat16, {1, length})}, {"cap", 0.5 * length}, {"step", length}};
    const GradientTensors gradients = {
        .d_out = tensors.q,
        .dq = tensors.q,
        .dk = tensors.q,
        .dv = tensors.q,
        .d_parameters = {{"table", view(DType::Float64, {1, length})}}};
    fake = {};
    static_cast<void>(plan(tensors, options));
    static_cast<void>(plan_backward(tensors, gradients, options, {deterministic}));
    return std::ranges::count(fake.calls, "cuModuleLoadData");
  };
  for (const char* schedule : {"", "architecture=80"}) {
    const test::ScopedVariable forced("TILEWISE_FORCE", schedule);
    EXPECT_GT(modules_loaded(8), 0);
    EXPECT_EQ(modules_loaded(1), 0);
  }
  EXPECT_TRUE(test::throws<InvalidArgument>([&] { modules_loaded(8, true); }, {"deterministic"}));
}

TEST_F(WholeCall, TooSmallAWorkspaceIsRefusedBeforeAnyLaunch) {
  const test::ScopedVariable split_keys("TILEWISE_FORCE", "splits=2");
  const AttentionPlan planned = plan(tensors);
  ASSERT_GT(planned.workspace_bytes(), 0U);
  fake = {};
  EXPECT_TRUE(test::throws<InvalidArgument>(
      [&] { planned.run(tensors); }, {"workspace", std::to_string(planned.workspace_bytes())}));
  EXPECT_TRUE(fake.launches.empty());
}

}  // namespace
}  // namespace tilewise
