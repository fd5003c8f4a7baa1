// What a cache on a GPU asks of the driver. The kernels are compiled, but never run.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include <tilewise/tilewise.hpp>

#include "cuda/backend.hpp"
#include "cuda/driver/upload.hpp"
#include "driver/fake_driver.hpp"
#include "paging/step_layout.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilewise {
namespace {

class GpuCache : public testing::Test {
 protected:
  void SetUp() override {
    try {
      cuda::compiler();
    } catch (const Unavailable& error) {
      GTEST_SKIP() << error.what();
    }
  }
  ~GpuCache() override { fake = {}; }

  // Each shares a partly filled page with a sequence outside the batch.
  std::vector<NewTokens> forks(PagedKVCache& cache, int count) {
    const SequenceId parent = cache.add();
    cache.append({{{.sequence = parent, .anonymous = 20}}}, buffer).commit();
    std::vector<NewTokens> batch(count);
    std::ranges::generate(batch, [&] { return NewTokens{cache.fork(parent), {}, 1}; });
    return batch;
  }

  [[nodiscard]] auto calls_of(const char* name) const {
    return std::ranges::count(fake.calls, name);
  }

  test::TemporaryFolder folder;
  test::ScopedVariable cache_variable = {"TILEWISE_CACHE_DIR", folder.path()};
  test::FakeDriver& fake = test::fake_driver();
  PagedCacheOptions options = {.layers = 8,
                               .kv_heads = 1,
                               .head_dim = 8,
                               .dtype = DType::BFloat16,
                               .device = {DeviceKind::Cuda, 0}};
  std::vector<std::byte> pool = std::vector<std::byte>(64 * PagedKVCache::page_bytes(options));
  std::vector<std::byte> buffer = std::vector<std::byte>(1 << 20);
};

TEST_F(GpuCache, AnAppendIsOneLaunchAndOneCopyOnTheCallersStream) {
  PagedKVCache cache(options, pool);
  const std::vector<NewTokens> batch = forks(cache, 30);
  int stream = 0;
  fake = {};
  const PagedStep step = cache.append(batch, buffer, {.stream = &stream});

  ASSERT_EQ(fake.launches.size(), 1U);
  EXPECT_EQ(fake.launches[0].config.grid[0], 2U * 8 * 30);
  EXPECT_EQ(fake.launches[0].config.stream, &stream);
  EXPECT_EQ(calls_of("cuMemcpyHtoDAsync_v2"), 1);
  EXPECT_EQ(calls_of("cuStreamSynchronize") + calls_of("cuMemHostAlloc"), 0);
  EXPECT_EQ(static_cast<const int*>(step.positions().data)[29], 20);
  EXPECT_EQ(test::fake_current_device(), -1);
}

TEST_F(GpuCache, OnlyTheUsedColumnsOfAWideTableAreUploaded) {
  PagedKVCache cache(options, pool);
  const std::vector<NewTokens> batch = forks(cache, 3);
  const paging::StepLayout layout = {.sequences = 4, .rows = 4, .tokens = 1, .columns = 1 << 15};
  PagedStep step = cache.fixed_step({.sequences = 4, .max_length = 16 * layout.columns}, buffer);
  cache.append(batch, step);

  EXPECT_EQ(calls_of("cuMemcpy2DAsync_v2"), 1);
  const int* row = reinterpret_cast<const int*>(buffer.data()) + layout.block_table();
  for (const NewTokens& entry : batch) {
    EXPECT_EQ(std::vector(row, row + 2), cache.block_table(entry.sequence));
    row += layout.columns;
  }
}

TEST_F(GpuCache, AppendingDuringCaptureIsRefused) {
  PagedKVCache cache(options, pool);
  const std::vector<NewTokens> batch = forks(cache, 1);
  fake.capturing = true;
  EXPECT_TRUE(test::throws<InvalidArgument>([&] { return cache.append(batch, buffer); },
                                            {"being captured"}));
  EXPECT_EQ(cache.length(batch[0].sequence), 20);
}

TEST(Upload, HostMemoryIsLentAgainOnlyOnceItsCopyIsDone) {
  const cuda::Gpu& gpu = cuda::Gpu::get(0);
  const cuda::ContextScope context(gpu);
  const auto borrowed = [&] { return cuda::Upload(gpu, 3 << 20, nullptr).host(); };
  const void* first = borrowed();
  test::fake_driver().busy = true;
  EXPECT_NE(borrowed(), first);
  test::fake_driver() = {};
  EXPECT_EQ(borrowed(), first);
}

}  // namespace
}  // namespace tilewise
