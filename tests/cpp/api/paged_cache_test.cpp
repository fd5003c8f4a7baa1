// The cache from C++, on the CPU, with memory that the caller owns.
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include <tilewise/tilewise.hpp>

#include "support/errors.hpp"

namespace tilewise {
namespace {

class PagedCache : public testing::Test {
 protected:
  // With q = 0, the last token's output is the mean of all values. A token's value is its id.
  float mean_after(SequenceId sequence, const std::vector<Token>& tokens) {
    const std::array batch = {NewTokens{sequence, tokens}};
    std::vector<std::byte> buffer(cache.step_bytes(batch));
    PagedStep step = cache.append(batch, buffer);
    const std::vector<float> zeros(tokens.size());
    const std::vector<float> values(tokens.begin(), tokens.end());
    std::vector<float> out(tokens.size());
    const auto view = [](const std::vector<float>& rows) {
      return TensorView::contiguous(rows.data(), DType::Float32, {std::ssize(rows), 1, 1});
    };
    for (int layer = 0; layer < options.layers; ++layer) {
      step.attention(layer,
                     {.q = view(zeros), .k = view(zeros), .v = view(values), .out = view(out)});
    }
    return out.back();
  }

  PagedCacheOptions options = {.layers = 2, .kv_heads = 1, .head_dim = 1, .page_size = 4};
  std::vector<std::byte> pool = std::vector<std::byte>(3 * PagedKVCache::page_bytes(options));
  PagedKVCache cache{options, pool};
};

TEST_F(PagedCache, SequencesShareAPrefixAndDiverge) {
  const SequenceId first = cache.add();
  EXPECT_FLOAT_EQ(mean_after(first, {1, 2, 3, 4, 5, 6}), 3.5F);
  const SequenceId second = cache.add(std::vector{1, 2, 3, 4, 5, 21});
  EXPECT_EQ(cache.length(second), 5);
  EXPECT_FLOAT_EQ(mean_after(second, {21}), 6);
  EXPECT_FLOAT_EQ(mean_after(first, {7}), 4);
  EXPECT_EQ(cache.stats().saved_pages, 1);
  EXPECT_THROW(mean_after(first, {8, 9}), PoolFull);
}

TEST(LatentCache, ValuesAreTheFirstColumnsOfKeys) {
  const PagedCacheOptions options = {
      .layers = 1, .kv_heads = 1, .head_dim = 3, .value_dim = 2, .page_size = 4, .latent = true};
  std::vector<std::byte> pool(PagedKVCache::page_bytes(options));
  EXPECT_EQ(pool.size(), sizeof(float) * 4 * 3);
  PagedKVCache cache(options, pool);
  EXPECT_EQ(cache.v_pages(0).data, cache.k_pages(0).data);

  const std::array batch = {NewTokens{.sequence = cache.add(), .anonymous = 2}};
  std::vector<std::byte> buffer(cache.step_bytes(batch));
  PagedStep step = cache.append(batch, buffer);
  const std::vector<float> q(6);
  const std::vector<float> k = {1, 2, 3, 5, 8, 13};
  std::vector<float> out(4);
  step.write(0, TensorView::contiguous(k.data(), DType::Float32, {2, 1, 3}), {});
  step.attention(0, {.q = TensorView::contiguous(q.data(), DType::Float32, {2, 1, 3}),
                     .out = TensorView::contiguous(out.data(), DType::Float32, {2, 1, 2})});
  EXPECT_EQ(out, (std::vector<float>{1, 2, 3, 5}));
}

TEST_F(PagedCache, TheCallersMemoryIsChecked) {
  const std::array batch = {NewTokens{.sequence = cache.add(), .anonymous = 1}};
  std::vector<std::byte> buffer(cache.step_bytes(batch) + 4);
  const auto append_in = [&](std::span<std::byte> memory) {
    return [&, memory] { static_cast<void>(cache.append(batch, memory)); };
  };
  EXPECT_TRUE(test::throws<InvalidArgument>(append_in(std::span(buffer).first(8)), {"8 bytes"}));
  EXPECT_TRUE(test::throws<InvalidArgument>(append_in(std::span(buffer).subspan(4)), {"address"}));
  EXPECT_EQ(cache.length(batch[0].sequence), 0);
  EXPECT_TRUE(test::throws<InvalidArgument>([&] { return PagedKVCache(options, {}); }, {"pool"}));
}

}  // namespace
}  // namespace tilewise
