// Random inputs against the reference.
#include <algorithm>

#include "paths.hpp"
#include "reference.hpp"

namespace tilewise::cpu_test {
namespace {

void expect_accurate(const Call& call) {
  const Reference reference(call);
  on_every_path([&] { EXPECT_TRUE(reference.accepts(call.run())); });
}

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  DType floating_type() {
    return pick({DType::Float16, DType::BFloat16, DType::Float32, DType::Float64});
  }

  Shape broadcast_of(Shape shape) {
    for (std::int64_t& size : shape) {
      size = one_in(3) ? 1 : size;
    }
    return shape;
  }

  // Cuts [0, total) into pieces, some of which may be empty.
  std::vector<double> offsets(int pieces, int total) {
    std::vector<double> cuts{0, static_cast<double>(total)};
    while (std::ssize(cuts) <= pieces) {
      cuts.push_back(one_in(5) ? cuts.back() : between(0, total));
    }
    std::ranges::sort(cuts);
    return cuts;
  }

 private:
  std::mt19937 random_;
};

void add_random_lengths(Call& call, int sequences, bool packed, Dice& dice) {
  const DType index_type = dice.pick({DType::Int32, DType::Int64});
  std::vector<double> starts(sequences + 1, 0);
  if (packed) {
    starts = dice.offsets(sequences, call.sizes.keys);
    call.k_offsets = vector_of(index_type, starts);
    call.q_offsets = vector_of(index_type, dice.offsets(sequences, call.sizes.queries));
  }
  if (dice.one_in(3)) {
    call.key_lengths = Tensor(index_type, {sequences}).fill([&](const Index& index) {
      const auto room = static_cast<int>(starts[index[0] + 1] - starts[index[0]]);
      return dice.between(0, packed ? room : call.sizes.keys);
    });
  }
}

void add_random_features(Call& call, int sequences, Dice& dice) {
  const Sizes& sizes = call.sizes;
  const Shape scores{sizes.batch, sizes.heads, sizes.queries, sizes.keys};
  if (dice.one_in(4)) {
    call.options.softcap = dice.pick({0.5, 3.0, 50.0});
  }
  if (dice.one_in(3)) {
    call.bias = call.normal(dice.floating_type(), dice.broadcast_of(scores));
  }
  if (dice.one_in(3)) {
    call.mask = Tensor(DType::Bool, dice.broadcast_of(scores), call.storage)
                    .fill([&](const Index& /*index*/) { return !dice.one_in(4); });
  }
  if (dice.one_in(4)) {
    const Shape shape = dice.one_in(2) ? Shape{sizes.heads} : Shape{sequences, sizes.heads};
    call.alibi_slopes =
        Tensor(dice.floating_type(), shape, call.storage).fill([&](const Index& /*index*/) {
          return dice.between(1, 100) / 200.0;
        });
  }
  if (dice.one_in(4)) {
    call.sinks = call.normal(dice.floating_type(), {sizes.heads});
  }
}

Call random_call(DType type, unsigned seed) {
  Dice dice(seed);
  const int sequences = dice.between(1, 3);
  const bool packed = dice.one_in(3);
  const int queries = dice.between(1, dice.pick({3, 20, 70}));
  // The accuracy rule compares two sums of rounding errors. Over a handful of rows, luck decides.
  const int kv_heads = dice.between(1, 2) + 24 / queries;
  const Sizes sizes{.batch = packed ? 1 : sequences,
                    .queries = queries,
                    .keys = dice.between(1, dice.pick({10, 150, 300})),
                    .heads = kv_heads * dice.pick({1, 1, 2, 3}),
                    .kv_heads = kv_heads,
                    .dim = dice.between(1, 40),
                    .value_dim = dice.between(1, 40)};
  Call call(type, sizes, dice.pick({Storage::Contiguous, Storage::Unaligned, Storage::Scattered}),
            seed);
  call.options.causal = dice.one_in(2);
  call.options.alignment = dice.one_in(4) ? Alignment::TopLeft : Alignment::BottomRight;
  if (dice.one_in(3)) {
    call.options.window_left = dice.between(0, 100);
  }
  if (dice.one_in(3)) {
    call.options.window_right = dice.between(0, 100);
  }
  if (dice.one_in(3)) {
    call.options.scale = dice.pick({-0.3, 0.0, 0.01, 1.0, 2.5});
  }
  add_random_lengths(call, sequences, packed, dice);
  add_random_features(call, sequences, dice);
  return call;
}

class CpuForward : public testing::TestWithParam<DType> {};

TEST_P(CpuForward, RandomShapesStridesAndOptions) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    expect_accurate(random_call(GetParam(), seed * 4 + static_cast<unsigned>(GetParam())));
  }
}

TEST_P(CpuForward, HeadDimensions) {
  for (const int dim : {1, 2, 15, 16, 17, 64, 80, 127, 128, 255, 256}) {
    for (const int queries : {3, 19}) {
      SCOPED_TRACE("dim " + std::to_string(dim) + ", queries " + std::to_string(queries));
      expect_accurate(
          Call(GetParam(), {.queries = queries, .keys = 21, .dim = dim, .value_dim = 257 - dim}));
    }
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
  for (const int group : {1, 2, 3, 4, 7, 8}) {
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
