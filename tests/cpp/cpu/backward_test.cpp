// Gradients against the reference, and on the inputs that break other kernels.
#include <cmath>

#include "paths.hpp"
#include "random_call.hpp"
#include "reference.hpp"

namespace tilewise::cpu_test {
namespace {

void expect_accurate(const Call& call, const Gradients& blank) {
  const GradientReference reference(call, blank);
  on_every_path([&] { EXPECT_TRUE(reference.accepts(call.differentiate(blank))); });
}

void expect_accurate(Call call) { expect_accurate(call, call.blank_gradients()); }

// For the sum of all outputs.
Gradients blank_for_sum(Call& call) {
  Gradients blank = call.blank_gradients();
  blank.d_out.fill(1);
  blank.d_lse.reset();
  return blank;
}

// `rows` has one value for all elements of each row.
void expect_rows(const std::optional<Tensor>& tensor, const std::vector<double>& rows) {
  const std::vector<double> values = tensor.value().values();
  for (std::size_t index = 0; index < values.size(); ++index) {
    const double expected = rows.at(index * rows.size() / values.size());
    ASSERT_NEAR(values[index], expected, 2 * epsilon(tensor.value().type()) * std::abs(expected))
        << "element " << index;
  }
}

void expect_same_bits(const Gradients& some, const Gradients& all) {
  for (const auto& [name, member] : kResultGradients) {
    if (const std::optional<Tensor>& gradient = some.*member) {
      EXPECT_EQ(gradient->values(), (all.*member).value().values()) << name;
    }
  }
}

Call call_with_every_part(DType type, const Sizes& sizes, const Shape& bias_shape) {
  Call call(type, sizes);
  call.options = {.causal = true, .softcap = 5};
  call.bias = call.normal(type, bias_shape);
  call.alibi_slopes = Tensor(type, {sizes.heads}).fill(0.0625);
  call.sinks = call.normal(type, {sizes.heads});
  call.drop(0.25, 7);
  return call;
}

class CpuBackward : public testing::TestWithParam<DType> {};

TEST_P(CpuBackward, RandomShapesStridesAndOptions) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const unsigned call_seed = seed * 4 + static_cast<unsigned>(GetParam());
    Call call = random_call(GetParam(), call_seed);
    if (call.sinks && call.sizes.heads < 12) {
      // A sink's gradient is one number a head, and luck decides between the errors of so few.
      call = random_call(GetParam(), call_seed, 12);
      call.sinks = call.normal(GetParam(), {call.sizes.heads});
    }
    expect_accurate(call);
  }
}

TEST_P(CpuBackward, HeadDimensions) {
  for (const int dim : {1, 2, 15, 17, 64, 80, 127, 128, 255, 256, 257, 512}) {
    SCOPED_TRACE("dim " + std::to_string(dim));
    expect_accurate(
        Call(GetParam(),
             {.queries = 51, .keys = 21, .dim = dim, .value_dim = (dim <= 256 ? 257 : 769) - dim}));
  }
}

TEST_P(CpuBackward, SeveralBlocksAndTiles) {
  Call call(GetParam(), {.queries = 290, .keys = 400, .dim = 16});
  call.options = {.causal = true, .window_left = 200};
  expect_accurate(call);
}

TEST_P(CpuBackward, BiasOfEveryBroadcastShape) {
  for (int kept = 0; kept < 16; ++kept) {
    Shape shape{2, 4, 27, 70};
    for (int dimension = 0; dimension < 4; ++dimension) {
      shape[dimension] = (kept >> dimension & 1) == 0 ? 1 : shape[dimension];
    }
    SCOPED_TRACE(testing::PrintToString(shape));
    Call call(GetParam(),
              {.batch = 2, .queries = 27, .keys = 70, .heads = 4, .kv_heads = 2, .dim = 8});
    call.options.causal = true;
    call.bias = call.normal(GetParam(), shape);
    Gradients blank = call.blank_gradients();
    // Else a bias that is the same for all keys has a gradient that is nearly all cancellation.
    blank.d_lse.value().fill(1);
    blank.dq = blank.dk = blank.dv = std::nullopt;
    expect_accurate(call, blank);
  }
}

TEST_P(CpuBackward, EachGradientAloneHasTheSameBits) {
  Call call = call_with_every_part(GetParam(), {.queries = 50, .keys = 70, .heads = 2, .dim = 8},
                                   {1, 1, 50, 70});
  const Gradients blank = call.blank_gradients();
  on_every_path([&] {
    const Gradients all = call.differentiate(blank);
    for (const auto& [name, member] : kResultGradients) {
      Gradients one{blank.d_out, blank.d_lse, {}, {}, {}, {}, {}, {}};
      one.*member = blank.*member;
      expect_same_bits(call.differentiate(one), all);
    }
  });
}

TEST_P(CpuBackward, ARowThatSeesNoKeyGivesNothingWhateverItHolds) {
  Call call = Call::probe(GetParam(), {.queries = 3, .keys = 4});
  call.mask = Tensor(DType::Bool, {1, 1, 3, 1}).fill([](const Index& at) { return at[2] != 1; });
  call.k.fill(1);
  Gradients blank = blank_for_sum(call);
  blank.d_lse = call.blank_output().lse.fill(0);
  blank.d_lse->set({0, 0, 1}, std::nan(""));
  blank.d_out.set({0, 1}, std::nan(""));
  call.q.set({0, 1}, std::nan(""));
  on_every_path([&] {
    const Gradients gradients = call.differentiate(blank);
    expect_rows(gradients.dv, {0.5});
    expect_rows(gradients.dq, {0});
    expect_rows(gradients.dk, {0});
  });
}

TEST_P(CpuBackward, TheMostNegativeBiasHidesNothing) {
  Call call = Call::probe(GetParam(), {.queries = 2, .keys = 4});
  call.bias = Tensor(GetParam(), {1, 1, 2, 4}).fill(-largest(GetParam()));
  const Gradients blank = blank_for_sum(call);
  on_every_path([&] { expect_rows(call.differentiate(blank).dv, {0.5}); });
}

TEST_P(CpuBackward, HugeEqualScoresShareTheWeight) {
  Call call = Call::probe(GetParam(), {.queries = 2, .keys = 3});
  call.q.fill(512);
  call.k.fill(-1024);
  const Gradients blank = blank_for_sum(call);
  on_every_path([&] { expect_rows(call.differentiate(blank).dv, {2.0 / 3}); });
}

// One unit of rounding in such a score is far more than e^x can take.
TEST_P(CpuBackward, HugeScoresAreRecomputedExactly) {
  const double size = GetParam() == DType::Float16 ? 1e4 : 1e12;
  for (const int queries : {2, 60}) {
    Call call(GetParam(), {.queries = queries, .keys = 150, .dim = 40});
    for (Tensor* tensor : {&call.q, &call.k}) {
      tensor->fill([&](const Index& at) { return tensor->get(at) * size; });
    }
    call.alibi_slopes = vector_of(DType::Float32, {size / 3});
    Gradients blank = call.blank_gradients();
    blank.d_lse.reset();
    expect_accurate(call, blank);
  }
}

TEST_P(CpuBackward, ANanQueryReachesOnlyItsOwnRowOfDq) {
  Call call(GetParam(), {.queries = 4, .keys = 9});
  call.q.set({0, 2, 0, 5}, std::nan(""));
  const Gradients blank = call.blank_gradients();
  on_every_path([&] {
    const Gradients gradients = call.differentiate(blank);
    for (int row = 0; row < 4; ++row) {
      EXPECT_EQ(std::isnan(gradients.dq.value().get({0, row})), row == 2);
    }
    EXPECT_TRUE(std::isnan(gradients.dv.value().get({0, 8})));
  });
}

TEST_P(CpuBackward, MemoryPastALengthChangesNothing) {
  Call call =
      call_with_every_part(GetParam(), {.queries = 20, .keys = 200, .dim = 8}, {1, 1, 20, 200});
  call.key_lengths = vector_of(DType::Int32, {67});
  const Gradients blank = call.blank_gradients();
  Call poisoned = call;
  const auto poison = [](Tensor& tensor, int dimension) {
    tensor.fill(
        [&](const Index& at) { return at.at(dimension) < 67 ? tensor.get(at) : std::nan(""); });
  };
  poison(poisoned.k, 1);
  poison(poisoned.v, 1);
  poison(poisoned.bias.value(), 3);
  on_every_path(
      [&] { expect_same_bits(poisoned.differentiate(blank), call.differentiate(blank)); });
}

TEST_P(CpuBackward, PackedSequencesMayBeEmpty) {
  Call call(GetParam(), {.queries = 5, .keys = 9});
  call.q_offsets = vector_of(DType::Int32, {0, 0, 3, 5});
  call.k_offsets = vector_of(DType::Int32, {0, 5, 5, 9});
  expect_accurate(call);
}

TEST_P(CpuBackward, AnySizeMayBeZero) {
  for (const Sizes& sizes : {Sizes{.batch = 0}, Sizes{.queries = 0, .keys = 3}, Sizes{.keys = 0},
                             Sizes{.heads = 0}, Sizes{.heads = 0, .kv_heads = 0}}) {
    Call call = call_with_every_part(GetParam(), sizes, {1, 1, 1, sizes.keys});
    const Gradients blank = blank_for_sum(call);
    on_every_path([&] {
      const Gradients gradients = call.differentiate(blank);
      for (const auto& [name, member] : kResultGradients) {
        expect_rows(gradients.*member, {0});
      }
    });
  }
}

TEST_P(CpuBackward, ThroughTheLseAlone) {
  Call call = Call::probe(GetParam(), {.keys = 2, .dim = 1});
  call.k.fill([](const Index& at) { return 1 + 2 * at[1]; });
  Gradients blank = call.blank_gradients();
  blank.d_out.fill(0);
  blank.d_lse.value().fill(1);
  on_every_path([&] { expect_rows(call.differentiate(blank).dq, {2}); });
}

TEST_P(CpuBackward, OfTheBiasAlone) {
  Call call = Call::probe(GetParam(), {.keys = 2, .dim = 1});
  call.bias = Tensor(GetParam(), {1, 1, 1, 2}).fill([](const Index& at) {
    return std::log(1 + 2 * at[3]);
  });
  Gradients blank = blank_for_sum(call);
  blank.dq = blank.dk = blank.dv = std::nullopt;
  on_every_path([&] { expect_rows(call.differentiate(blank).d_bias, {-0.1875, 0.1875}); });
}

INSTANTIATE_TEST_SUITE_P(, CpuBackward, every_type(), type_name);

// One head; heads that share a bias; and one long sequence among short ones.
std::vector<Call> calls_with_few_heads() {
  const DType type = DType::Float64;
  std::vector calls{
      call_with_every_part(type, {.queries = 400, .keys = 400, .dim = 4}, {1, 1, 1, 400}),
      call_with_every_part(
          type, {.batch = 2, .queries = 100, .keys = 390, .heads = 2, .kv_heads = 2, .dim = 4},
          {1, 1, 100, 390}),
      Call(type, {.queries = 420, .keys = 420, .dim = 4})};
  calls[2].q_offsets = calls[2].k_offsets = vector_of(DType::Int32, {0, 5, 10, 410, 415, 420});
  return calls;
}

TEST(CpuBackwardThreads, AllAreUsedAndTheirOrderChangesNoBit) {
  for (Call& call : calls_with_few_heads()) {
    const Gradients blank = call.blank_gradients();
    int tasks = 0;
    const ParallelFor backwards = [&](int count, const std::function<void(int)>& task) {
      tasks += count;
      while (count > 0) {
        task(--count);
      }
    };
    const Gradients serial = call.differentiate(blank, {.threads = 3, .parallel_for = backwards});
    EXPECT_TRUE(GradientReference(call, blank).accepts(serial));
    EXPECT_GE(tasks, 3 + 3 * 3) << "forward, then three waves";
    for (int run = 0; run < 5; ++run) {
      expect_same_bits(call.differentiate(blank, {.threads = 3}), serial);
    }
  }
}

}  // namespace
}  // namespace tilewise::cpu_test
