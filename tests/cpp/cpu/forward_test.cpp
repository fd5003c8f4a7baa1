// Random inputs against the reference.
#include "paths.hpp"
#include "random_call.hpp"
#include "reference.hpp"

namespace tilewise::cpu_test {
namespace {

void expect_accurate(const Call& call) {
  const Reference reference(call);
  on_every_path([&] { EXPECT_TRUE(reference.accepts(call.run())); });
}

class CpuForward : public testing::TestWithParam<DType> {};

TEST_P(CpuForward, RandomShapesStridesAndOptions) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    expect_accurate(random_call(GetParam(), seed * 4 + static_cast<unsigned>(GetParam())));
  }
}

TEST_P(CpuForward, HeadDimensions) {
  for (const int dim : {1, 2, 15, 16, 17, 64, 80, 127, 128, 255, 256, 257, 512}) {
    for (const int queries : {3, 19}) {
      SCOPED_TRACE("dim " + std::to_string(dim) + ", queries " + std::to_string(queries));
      expect_accurate(Call(GetParam(), {.queries = queries,
                                        .keys = 21,
                                        .dim = dim,
                                        .value_dim = (dim <= 256 ? 257 : 769) - dim}));
    }
  }
}

TEST_P(CpuForward, ValuesOfAnyWidthOverSeveralTiles) {
  for (const int value_dim : {1, 32, 63, 64, 72, 80, 127, 129}) {
    SCOPED_TRACE("value_dim " + std::to_string(value_dim));
    Call call(GetParam(), {.queries = 77, .keys = 140, .dim = 8, .value_dim = value_dim});
    call.options = {.causal = true, .window_left = 90};
    expect_accurate(call);
  }
}

TEST_P(CpuForward, EveryRowCountOfAPanel) {
  for (int queries = 1; queries <= 50; ++queries) {
    SCOPED_TRACE("queries " + std::to_string(queries));
    Call call(GetParam(), {.queries = queries, .keys = 70, .dim = 8});
    call.options = {.causal = true, .window_left = 41};
    expect_accurate(call);
  }
}

TEST_P(CpuForward, DecodeReadsKeysInPlace) {
  for (const int group : {1, 2, 3, 4, 7, 8, 9, 18, 24}) {
    SCOPED_TRACE("group " + std::to_string(group));
    const Sizes sizes{.keys = 270, .heads = 3 * group, .kv_heads = 3, .dim = 32, .value_dim = 80};
    Call call(GetParam(), sizes, group % 2 == 0 ? Storage::Contiguous : Storage::Unaligned);
    call.options.window_left = 250;
    expect_accurate(call);
  }
}

TEST_P(CpuForward, SeveralBlocksAndTiles) {
  Call call(GetParam(), {.queries = 300, .keys = 300, .dim = 32});
  call.options.causal = true;
  expect_accurate(call);
}

TEST_P(CpuForward, DecodeLongEnoughToSplitUnasked) {
  Call call(GetParam(), {.batch = 2, .keys = 3100, .heads = 4, .dim = 16});
  call.key_lengths = vector_of(DType::Int32, {3100, 70});
  call.sinks = call.normal(DType::Float32, {4});
  expect_accurate(call);
}

TEST_P(CpuForward, ScoresThatKeepRising) {
  Call call(GetParam(), {.queries = 20, .keys = 400, .dim = 16});
  call.bias = Tensor(DType::Float32, {1, 1, 1, 400}).fill([](const Index& index) {
    return 0.05 * static_cast<double>(index[3]);
  });
  expect_accurate(call);
}

TEST_P(CpuForward, ZeroStrides) {
  Call call(GetParam(), {.batch = 2, .queries = 20, .keys = 30, .dim = 24});
  const Tensor keys = call.k;
  call.k.fill([&](const Index& index) { return keys.get({0, index[1], 0, 0}); });
  const Reference reference(call);
  on_every_path([&] {
    const Output output = call.blank_output();
    AttentionTensors tensors = call.tensors(output);
    tensors.k = keys.view();
    tensors.k.strides[0] = tensors.k.strides[3] = 0;
    plan(tensors).run(tensors);
    EXPECT_TRUE(reference.accepts(output));
  });
}

INSTANTIATE_TEST_SUITE_P(, CpuForward, every_type(), type_name);

}  // namespace
}  // namespace tilewise::cpu_test
