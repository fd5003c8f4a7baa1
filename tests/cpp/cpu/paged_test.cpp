// Attention over pages, against the reference for the same keys in one piece.
#include <cmath>
#include <numeric>

#include "dice.hpp"
#include "paged_call.hpp"
#include "paths.hpp"
#include "random_call.hpp"
#include "reference.hpp"

namespace tilewise::cpu_test {
namespace {

void expect_accurate(const PagedCall& call) {
  const Reference reference(call.dense);
  on_every_path([&] { EXPECT_TRUE(reference.accepts(call.run())); });
}

// Sequences of these numbers of queries and keys.
Call ragged_call(DType type, Sizes sizes, const std::vector<std::pair<int, int>>& lengths) {
  std::vector<double> q_offsets{0};
  std::vector<double> k_offsets{0};
  for (const auto& [queries, keys] : lengths) {
    q_offsets.push_back(q_offsets.back() + queries);
    k_offsets.push_back(k_offsets.back() + keys);
  }
  sizes.queries = static_cast<int>(q_offsets.back());
  sizes.keys = static_cast<int>(k_offsets.back());
  Call call(type, sizes);
  call.q_offsets = vector_of(DType::Int32, q_offsets);
  call.k_offsets = vector_of(DType::Int32, k_offsets);
  call.options.causal = true;
  return call;
}

void expect_everywhere(const Tensor& tensor, double expected) {
  for (const double value : tensor.values()) {
    ASSERT_NEAR(value, expected, 2 * epsilon(tensor.type()) * expected);
  }
}

class CpuPaged : public testing::TestWithParam<DType> {
 protected:
  static bool takes_float8() { return GetParam() != DType::Float64; }
};

TEST_P(CpuPaged, RandomShapesStridesAndOptions) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Call dense = random_call(GetParam(), seed * 4 + static_cast<unsigned>(GetParam()));
    if (dense.sizes.keys == 1) {
      continue;  // the luck of a few roundings would decide
    }
    dense.bias = dense.mask = dense.dropout_seed = std::nullopt;
    dense.options.dropout = 0;
    dense.options.alignment = Alignment::BottomRight;
    Dice dice(seed);
    const bool is_tree = dice.one_in(4);
    if (is_tree) {
      dense.alibi_slopes = std::nullopt;
      dense.options.window_left = dense.options.window_right = std::nullopt;
    }
    PagedCall call(dense, {.page_size = dice.pick({1, 3, 16, 100}),
                           .order = seed,
                           .padding = dice.pick({0, 0, 5, 37}),
                           .float8 = dice.one_in(3) && takes_float8(),
                           .batch_invariant = dice.one_in(4)});
    if (is_tree) {
      call.hide_at_random(dice.between(1, dense.sizes.queries + 2));
    }
    expect_accurate(call);
  }
}

TEST_P(CpuPaged, DecodeReadsPagesInPlace) {
  for (const int group : {1, 2, 3, 4, 8}) {
    SCOPED_TRACE("group " + std::to_string(group));
    const Sizes sizes{
        .heads = 2 * group, .kv_heads = 2, .dim = 32, .value_dim = group % 2 == 0 ? 96 : 48};
    const Call dense = ragged_call(GetParam(), sizes, {{1, 90}, {1, 16}});
    expect_accurate(PagedCall(dense));
    if (takes_float8()) {
      expect_accurate(PagedCall(dense, {.float8 = true}));
    }
  }
}

TEST_P(CpuPaged, OneLongSequenceAmongChunksAndShortOnes) {
  Call dense = ragged_call(GetParam(), {.heads = 4, .kv_heads = 2, .dim = 16},
                           {{1, 9}, {40, 170}, {1, 4300}, {0, 20}, {3, 0}, {1, 70}});
  dense.sinks = dense.normal(DType::Float32, {4});
  expect_accurate(PagedCall(dense, {.page_size = 64}));
}

TEST_P(CpuPaged, TreeMaskAcrossTiles) {
  for (const int queries : {2, 7, 70}) {
    PagedCall call(ragged_call(GetParam(), {.heads = 6, .kv_heads = 6, .dim = 16},
                               {{queries, 129}, {queries, 3}}));
    call.hide_at_random(queries);
    expect_accurate(call);
  }
}

TEST_P(CpuPaged, EveryFloat8Value) {
  if (!takes_float8()) {
    GTEST_SKIP() << "FP64 queries have no FP8 pages";
  }
  for (const int queries : {1, 20}) {
    PagedCall call(Call(GetParam(), {.queries = queries, .dim = 32, .value_dim = 256}),
                   {.page_size = 1, .float8 = true});
    std::vector<std::uint8_t> bytes(256);
    std::iota(bytes.begin(), bytes.end(), 0);
    Tensor& pool = call.v_pages.value();
    for (int page = 0; page < pool.size(0); ++page) {
      std::ranges::copy(bytes, static_cast<std::uint8_t*>(pool.view().data) + page * bytes.size());
    }
    call.v_scale.value().fill(1);
    on_every_path([&] {
      const Output output = call.run();
      for (int code = 0; code < 256; ++code) {
        const double actual = output.out.get({0, 0, 0, code});
        const double expected = pool.get({0, 0, 0, code});
        ASSERT_TRUE(code % 128 == 127 ? std::isnan(actual) : actual == expected) << code;
      }
    });
  }
}

TEST_P(CpuPaged, TheWidestHeads) {
  for (const int dim : {575, 576}) {
    const Sizes sizes = {.queries = 2, .keys = 21, .heads = 2, .dim = dim, .value_dim = 512};
    expect_accurate(PagedCall(Call(GetParam(), sizes), {.page_size = 4}));
  }
}

TEST_P(CpuPaged, FewerKeysThanSplitsAndOneSink) {
  PagedCall call(Call::probe(GetParam(), {.keys = 3}), {.page_size = 2});
  on_every_path([&] { expect_everywhere(call.run().out, 2); });
  call.dense.sinks = vector_of(DType::Float32, {0});
  on_every_path([&] {
    const Output output = call.run();
    expect_everywhere(output.out, 1.5);
    expect_everywhere(output.lse, std::log(4));
  });
}

TEST_P(CpuPaged, UnusedSlotsAndPagesChangeNoBit) {
  for (const auto& [keys, window, mean] : {std::tuple(19, 100, 10), std::tuple(99, 18, 90)}) {
    Call dense = Call::probe(GetParam(), {.keys = keys});
    dense.options.window_left = window;
    const PagedCall poisoned(dense);
    PagedCall zeroed = poisoned;
    for (Tensor* tensor : {&zeroed.k_pages.value(), &zeroed.v_pages.value()}) {
      tensor->fill(
          [&](const Index& at) { return std::isnan(tensor->get(at)) ? 0 : tensor->get(at); });
    }
    on_every_path([&, mean = mean] {
      const Output output = poisoned.run();
      expect_everywhere(output.out, mean);
      EXPECT_EQ(output.out.values(), zeroed.run().out.values());
    });
  }
}

TEST_P(CpuPaged, SharedPrefixes) {
  // Groups of 2 and of 15, which take the narrow and the wide layout, among sequences in none.
  std::vector<std::pair<int, int>> lengths{{1, 90}, {5, 40}, {1, 100}, {1, 73}, {1, 30}};
  std::vector<std::pair<int, int>> prefixes{{0, 72}, {1, 0}, {2, 80}, {0, 72}, {4, 0}};
  for (int member = 0; member < 14; ++member) {
    lengths.emplace_back(1, 81 + 4 * member);
    prefixes.emplace_back(2, 80);
  }
  for (const bool with_features : {false, true}) {
    Call dense = ragged_call(GetParam(), {.heads = 8, .kv_heads = 2, .dim = 16}, lengths);
    if (with_features) {
      dense.sinks = dense.normal(DType::Float32, {8});
      dense.alibi_slopes = Tensor(DType::Float32, {8}).fill([](const Index& at) {
        return 0.004 * static_cast<double>(at[0]);
      });
      dense.options.softcap = 3;
    }
    PagedCall call(
        dense, {.page_size = 8, .float8 = with_features && takes_float8(), .prefixes = prefixes});
    if (!with_features) {
      call.hide_at_random(2);
    }
    expect_accurate(call);
  }
}

// The rows [first, first + queries) of a sequence, in a call of their own with a neighbour.
Call chunk_of(const Call& whole, int first, int queries, std::pair<int, int> neighbour) {
  Call chunk = ragged_call(whole.type, whole.sizes, {{queries, first + queries}, neighbour});
  const auto copy = [](Tensor& to, const Tensor& from, int start, int count) {
    to.fill([&](const Index& at) {
      return at[1] < count ? from.get({0, start + at[1], at[2], at[3]}) : to.get(at);
    });
  };
  copy(chunk.q, whole.q, first, queries);
  copy(chunk.k, whole.k, 0, first + queries);
  copy(chunk.v, whole.v, 0, first + queries);
  chunk.options = whole.options;
  chunk.alibi_slopes = whole.alibi_slopes;
  chunk.sinks = whole.sinks;
  return chunk;
}

void expect_same_rows(const Output& whole, int first, int queries, const Output& chunk) {
  for (int query = 0; query < queries; ++query) {
    for (int head = 0; head < whole.out.size(2); ++head) {
      ASSERT_EQ(chunk.lse.get({0, head, query}), whole.lse.get({0, head, first + query}));
      for (int column = 0; column < whole.out.size(3); ++column) {
        ASSERT_EQ(chunk.out.get({0, query, head, column}),
                  whole.out.get({0, first + query, head, column}));
      }
    }
  }
}

TEST_P(CpuPaged, BatchInvariantRowsKeepTheirBits) {
  for (const int group : {1, 2, 3}) {
    Call dense(GetParam(), {.queries = 290,
                            .keys = 290,
                            .heads = 2 * group,
                            .kv_heads = 2,
                            .dim = group == 3 ? 25 : 32,
                            .value_dim = 32});
    dense.options.causal = true;
    if (group == 2) {
      dense.options.window_left = 150;
      dense.options.softcap = 5;
      dense.alibi_slopes = vector_of(DType::Float32, {0.01, 0.02, 0.03, 0.3});
      dense.sinks = dense.normal(DType::Float32, {4});
    }
    const bool float8 = group == 2 && takes_float8();
    const PagedCall whole(dense, {.float8 = float8, .batch_invariant = true});
    const std::vector<std::pair<int, int>> ranges{{0, 1},   {127, 1}, {127, 2}, {201, 7},
                                                  {125, 5}, {90, 61}, {289, 1}};
    std::vector<PagedCall> chunks;
    for (const auto& [first, queries] : ranges) {
      const int seed = static_cast<int>(chunks.size());
      chunks.emplace_back(chunk_of(dense, first, queries, {seed % 2 * 60, 70}),
                          Paging{.page_size = 1 + 5 * seed,
                                 .order = 1U + seed,
                                 .padding = seed,
                                 .float8 = float8,
                                 .batch_invariant = true});
    }
    on_every_instruction_set([&] {
      const Output expected = whole.run();
      for (std::size_t index = 0; index < ranges.size(); ++index) {
        SCOPED_TRACE("group " + std::to_string(group) + ", chunk " + std::to_string(index));
        expect_same_rows(expected, ranges[index].first, ranges[index].second,
                         chunks[index].run({.threads = 2}));
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuPaged, every_type(), type_name);

}  // namespace
}  // namespace tilewise::cpu_test
