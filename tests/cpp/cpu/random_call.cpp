#include "random_call.hpp"

#include "dice.hpp"

namespace tilewise::cpu_test {
namespace {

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
  if (dice.one_in(4)) {
    call.drop(dice.pick({0.1, 0.5}), -dice.between(1, 1000));
  }
}

}  // namespace

Call random_call(DType type, unsigned seed, int extra_kv_heads) {
  Dice dice(seed);
  const int sequences = dice.between(1, 3);
  const bool packed = dice.one_in(3);
  const int queries = dice.between(1, dice.pick({3, 20, 70}));
  // The accuracy rule compares two sums of rounding errors. Over a handful of rows, luck decides.
  const int kv_heads = dice.between(1, 2) + 24 / queries + extra_kv_heads;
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

}  // namespace tilewise::cpu_test
