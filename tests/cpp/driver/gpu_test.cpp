#include "cuda/driver/gpu.hpp"

#include <gtest/gtest.h>

#include <array>
#include <thread>

#include <tilewise/error.hpp>

#include "cuda/driver/tensor_map.hpp"
#include "driver/fake_driver.hpp"
#include "support/errors.hpp"

namespace tilewise::cuda {
namespace {

using test::fake_current_device;
using test::throws;
using Calls = std::vector<std::string>;

class OnFakeGpu : public testing::Test {
 protected:
  OnFakeGpu() { fake = {}; }
  ~OnFakeGpu() override { fake = {}; }

  [[nodiscard]] Kernel load(int shared_bytes = 0) const {
    return {gpu, "code", "my_kernel", shared_bytes};
  }

  test::FakeDriver& fake = test::fake_driver();
  const Gpu& gpu = Gpu::get(0);
  ContextScope context{gpu};
};

TEST_F(OnFakeGpu, DescribesEachDevice) {
  EXPECT_EQ(driver_version(), 13000);
  EXPECT_EQ(device_count(), 2);
  EXPECT_EQ(gpu.name(), "Fake Hopper");
  EXPECT_EQ(gpu.architecture(), 90);
  EXPECT_EQ(gpu.multiprocessors(), 132);
  EXPECT_EQ(gpu.shared_bytes_per_block(), 227 << 10);
  EXPECT_EQ(gpu.l2_bytes(), 50 << 20);
  EXPECT_EQ(Gpu::get(1).architecture(), 61);
}

TEST_F(OnFakeGpu, RefusesAnIndexOutOfRange) {
  EXPECT_TRUE(throws<InvalidArgument>([] { Gpu::get(2); }, {"cuda:2", "0 to 1"}));
  EXPECT_TRUE(throws<InvalidArgument>([] { Gpu::get(-1); }, {"cuda:-1"}));
}

TEST_F(OnFakeGpu, ScopeRestoresThePreviousContext) {
  {
    const ContextScope other(Gpu::get(1));
    EXPECT_EQ(fake_current_device(), 1);
  }
  EXPECT_EQ(fake_current_device(), 0);
}

TEST_F(OnFakeGpu, ScopeWorksOnANewThread) {
  std::thread([&] {
    {
      const ContextScope scope(gpu);
      EXPECT_EQ(fake_current_device(), 0);
    }
    EXPECT_EQ(fake_current_device(), -1);
  }).join();
}

TEST_F(OnFakeGpu, ScopeOnlyLooksWhenTheContextIsCurrent) {
  { const ContextScope again(gpu); }
  EXPECT_EQ(fake.calls, Calls{"cuCtxGetCurrent"});
}

TEST_F(OnFakeGpu, LoadsDuringCaptureAndRestoresTheMode) {
  fake.capturing = true;
  EXPECT_NO_THROW(static_cast<void>(load()));
  EXPECT_EQ(test::fake_capture_mode(), api::CaptureMode::Global);
  fake.failing_call = "cuModuleGetFunction";
  EXPECT_TRUE(throws<Error>([&] { return load(); }, {"cuModuleGetFunction", "my_kernel"}));
  EXPECT_EQ(test::fake_capture_mode(), api::CaptureMode::Global);
}

TEST_F(OnFakeGpu, RefusesMoreSharedMemoryThanThereIs) {
  EXPECT_TRUE(throws<Unavailable>([&] { return load(300'000); }, {"300000", "Fake Hopper"}));
}

TEST_F(OnFakeGpu, LaunchesAsAsked) {
  int stream = 0;
  const int parameters = 0;
  const Kernel kernel = load(200'000);
  EXPECT_EQ(fake.shared_bytes_allowed, 200'000);
  kernel.launch({.blocks = 0, .threads = 384}, &parameters);
  kernel.launch({.blocks = 132, .threads = 384, .stream = &stream}, &parameters);
  ASSERT_EQ(fake.launches.size(), 1U);
  const test::RecordedLaunch& launch = fake.launches[0];
  EXPECT_EQ(launch.config.grid, (std::array{132U, 1U, 1U}));
  EXPECT_EQ(launch.config.block, (std::array{384U, 1U, 1U}));
  EXPECT_EQ(launch.config.shared_bytes, 200'000U);
  EXPECT_EQ(launch.config.stream, &stream);
  EXPECT_EQ(launch.parameter_block, &parameters);
  EXPECT_TRUE(launch.attributes.empty());
}

TEST_F(OnFakeGpu, PassesOverlap) {
  load().launch({.blocks = 4, .threads = 32, .overlaps_previous = true}, &gpu);
  const auto& attributes = fake.launches.at(0).attributes;
  ASSERT_EQ(attributes.size(), 1U);
  EXPECT_EQ(attributes[0].id, api::LaunchAttributeId::OverlapsPrevious);
  EXPECT_EQ(attributes[0].value[0], 1U);
}

TEST_F(OnFakeGpu, ErrorsNameTheCallAndTheDriversReason) {
  const auto launch = [&] { load().launch({.blocks = 1, .threads = 32}, &gpu); };
  fake.failing_call = "cuLaunchKernelEx";
  EXPECT_TRUE(throws<Error>(
      launch, {"cuLaunchKernelEx", "my_kernel", "the fake driver refused (CUDA_ERROR_FAKE)"}));
  fake.failure = 12345;
  EXPECT_TRUE(throws<Error>(launch, {"CUDA error 12345"}));
}

TEST_F(OnFakeGpu, FillsWithoutWaitingAndCopiesWithWaiting) {
  std::array<unsigned, 3> device = {};
  std::array<unsigned, 3> host = {1, 1, 1};
  fill_words(device.data(), 7, 2, nullptr);
  copy_to_host(host.data(), device.data(), sizeof(host), nullptr);
  EXPECT_EQ(host, (std::array{7U, 7U, 0U}));
  EXPECT_EQ(fake.calls, (Calls{"cuMemsetD32Async", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"}));
}

TEST_F(OnFakeGpu, EncodesATensorMap) {
  alignas(64) std::array<std::byte, 128> map = {};
  TensorMapShape shape = {&gpu, 3, {64, 1000, 8}, {1024, 128}, {64, 128, 1}};
  for (const int bytes : {1, 2, 4, 8}) {
    shape.element_bytes = bytes;
    encode_tensor_map(map.data(), shape);
    EXPECT_EQ(fake.tensor_maps.back().element_bytes, bytes);
  }
  const TensorMapShape seen = fake.tensor_maps.back();
  EXPECT_EQ(seen.address, shape.address);
  EXPECT_EQ(seen.sizes, shape.sizes);
  EXPECT_EQ(seen.stride_bytes, shape.stride_bytes);
  EXPECT_EQ(seen.box, shape.box);

  fake.failing_call = "cuTensorMapEncodeTiled";
  EXPECT_TRUE(throws<Error>([&] { encode_tensor_map(map.data(), shape); },
                            {"cuTensorMapEncodeTiled", "size 1000, box 128, stride 1024 bytes"}));
}

}  // namespace
}  // namespace tilewise::cuda
