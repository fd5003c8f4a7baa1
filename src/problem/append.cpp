#include "problem/append.hpp"

#include <array>

#include "problem/argument.hpp"
#include "problem/pool.hpp"

namespace tilewise::problem {
namespace {

bool is_packed(const AppendTensors& tensors) { return tensors.k.rank == 3; }

std::int64_t sequences_of(const AppendTensors& tensors) {
  return tensors.offsets ? tensors.offsets->shape[0] - 1 : size_from_end(tensors.k, 4);
}

void check_keys(const AppendTensors& tensors) {
  const TensorView& k = tensors.k;
  Argument("k", k, k.device).is_computable().has_usable_head_dim(core::kMaxPagedHeadDim);
  if (k.rank < 3) {
    fail("k has shape ", list_of(shape_of(k)),
         "; expected (sequences, tokens, kv_heads, dim), or 3 dimensions when packed");
  }
  Pool::of(tensors).check_keys("k", k);
  Argument("k_pages", tensors.k_pages, k.device).is_writable();

  const std::array shape = {size_from_end(k, 4), size_from_end(k, 3), tensors.k_pages.shape[2],
                            tensors.k_pages.shape[3]};
  Argument("k", k, k.device).has_shape({shape, "tokens, k_pages' heads, dim", is_packed(tensors)});
}

void check_values(const AppendTensors& tensors) {
  if (is_given(tensors.v) != is_given(tensors.v_pages)) {
    fail(is_given(tensors.v) ? "v" : "v_pages",
         " was given alone; expected both v and v_pages, or neither for latent attention");
  }
  if (!is_given(tensors.v)) {
    if (tensors.v_scale) {
      fail("v_scale was given without v; values that lie in the keys are stored with k_scale");
    }
    return;
  }
  const TensorView& k = tensors.k;
  Pool::of(tensors).check_values();
  Argument("v_pages", tensors.v_pages, k.device).is_writable();
  const std::array shape = {size_from_end(k, 4), size_from_end(k, 3), size_from_end(k, 2),
                            tensors.v_pages.shape[3]};
  Argument("v", tensors.v, k.device)
      .has_type_of("k", k)
      .has_shape({shape, "k's tokens, k's heads, v_pages' head dimension", is_packed(tensors)});
}

void check_index_per_row(std::string_view name, const TensorView& indices,
                         const AppendTensors& tensors) {
  const std::array shape = {size_from_end(tensors.k, 4), size_from_end(tensors.k, 3)};
  Argument(name, indices, tensors.k.device)
      .is_integer()
      .has_shape({shape, "tokens", is_packed(tensors)});
}

void check_offsets(const AppendTensors& tensors) {
  if (tensors.offsets.has_value() != is_packed(tensors)) {
    fail("k has shape ", list_of(shape_of(tensors.k)),
         "; with key_lengths, expected 3 dimensions and offsets, or 4 and no offsets");
  }
  if (tensors.offsets) {
    Argument("offsets", *tensors.offsets, tensors.k.device).is_offsets();
    if (sequences_of(tensors) == 0 && tensors.k.shape[0] != 0) {
      fail("offsets has one entry and so no sequence, but k has ", tensors.k.shape[0], " rows");
    }
  }
}

void check_destination(const AppendTensors& tensors) {
  if (tensors.slots.has_value() == tensors.key_lengths.has_value()) {
    fail(tensors.slots ? "both slots and key_lengths were" : "neither slots nor key_lengths was",
         " given; expected exactly one, to say where the rows go");
  }
  if (tensors.slots) {
    if (tensors.block_table || tensors.offsets) {
      fail(tensors.block_table ? "block_table" : "offsets",
           " was given with slots, which alone say where the rows go; it goes with key_lengths");
    }
    check_index_per_row("slots", *tensors.slots, tensors);
    return;
  }
  check_offsets(tensors);
  Argument("key_lengths", tensors.key_lengths.value(), tensors.k.device)
      .is_integer()
      .has_sizes({sequences_of(tensors)}, "sequences");
  Pool::of(tensors).check_table(sequences_of(tensors));
}

void check_queries(const AppendTensors& tensors) {
  if (tensors.q.has_value() != tensors.q_out.has_value()) {
    fail(tensors.q ? "q" : "q_out", " was given alone; rotating queries needs both q and q_out");
  }
  if (!tensors.q || !tensors.q_out) {
    return;
  }
  const TensorView& q = *tensors.q;
  const Argument queries("q", q, tensors.k.device);
  const bool has_own_count = !is_packed(tensors) && !tensors.positions;
  const std::array shape = {size_from_end(tensors.k, 4),
                            size_from_end(has_own_count ? q : tensors.k, 3), size_from_end(q, 2),
                            size_from_end(tensors.k, 1)};
  queries.has_type_of("k", tensors.k)
      .has_shape({shape, "tokens, heads, k's head dimension", is_packed(tensors)});
  Argument("q_out", *tensors.q_out, q.device).is_like("q", q).is_writable();
}

void check_rotary(const AppendTensors& tensors) {
  if (tensors.rotary_cos.has_value() != tensors.rotary_sin.has_value()) {
    fail(tensors.rotary_cos ? "rotary_cos" : "rotary_sin",
         " was given alone; rotation needs both rotary_cos and rotary_sin");
  }
  if (!tensors.rotary_cos || !tensors.rotary_sin) {
    if (tensors.q || tensors.positions) {
      fail(tensors.q ? "q" : "positions",
           " was given without rotary_cos and rotary_sin; it is only used for rotation");
    }
    return;
  }
  const TensorView& cos = *tensors.rotary_cos;
  Argument("rotary_cos", cos, tensors.k.device).is_floating().has_rank(2, "positions, pairs");
  Argument("rotary_sin", *tensors.rotary_sin, tensors.k.device).is_like("rotary_cos", cos);
  const std::int64_t most_pairs = size_from_end(tensors.k, 1) / 2;
  if (cos.shape[1] < 1 || cos.shape[1] > most_pairs) {
    fail("rotary_cos has shape ", list_of(shape_of(cos)),
         "; expected (positions, pairs) with 1 to ", most_pairs,
         " pairs, half of k's head dimension");
  }
  if (tensors.positions) {
    check_index_per_row("positions", *tensors.positions, tensors);
  } else if (tensors.slots) {
    fail("rotary_cos was given with slots, which tell no position; expected positions too");
  }
}

core::Rotary rotary_of(const AppendTensors& tensors, const AppendOptions& options) {
  if (!tensors.rotary_cos || !tensors.rotary_sin) {
    return {};
  }
  return {.cos = by_query(*tensors.rotary_cos),
          .sin = by_query(*tensors.rotary_sin),
          .positions = static_cast<int>(tensors.rotary_cos->shape[0]),
          .pairs = static_cast<int>(tensors.rotary_cos->shape[1]),
          .interleaved = options.rotary_interleaved,
          .queries_advance = options.queries_advance};
}

core::AppendProblem lower(const AppendTensors& tensors, const AppendOptions& options) {
  const auto size = [](const TensorView& view, int position) {
    return static_cast<int>(size_from_end(view, position));
  };
  const Pool pool = Pool::of(tensors);
  const bool has_queries = tensors.q && has_elements(*tensors.q);
  const bool has_values = is_given(tensors.v);
  return {.batch = {.sequences = static_cast<int>(sequences_of(tensors)),
                    .q_rows = size(tensors.k, 3),
                    .k_rows = pool.room(),
                    .q_offsets = index_array(tensors.offsets),
                    .k_offsets = {},
                    .key_lengths = index_array(tensors.key_lengths),
                    .key_starts = {}},
          .pages = pool.pages(),
          .slots = index_table(tensors.slots),
          .positions = index_table(tensors.positions),
          .query_rows = has_queries ? size(tensors.q.value(), 3) : 0,
          .heads = has_queries ? size(tensors.q.value(), 2) : 0,
          .kv_heads = size(tensors.k, 2),
          .head_dim = size(tensors.k, 1),
          .value_dim = has_values ? size(tensors.v, 1) : 0,
          .k = rows_then_heads(tensors.k),
          .v = has_values ? rows_then_heads(tensors.v) : core::Strided{},
          .k_pages = rows_then_heads(tensors.k_pages),
          .v_pages = has_values ? rows_then_heads(tensors.v_pages) : core::Strided{},
          .q = has_queries ? rows_then_heads(tensors.q.value()) : core::Strided{},
          .q_out = has_queries ? rows_then_heads(tensors.q_out.value()) : core::Strided{},
          .k_scale = tensors.k_scale ? per_head(*tensors.k_scale) : core::Strided{},
          .v_scale = tensors.v_scale ? per_head(*tensors.v_scale) : core::Strided{},
          .rotary = rotary_of(tensors, options)};
}

}  // namespace

core::AppendProblem check(const AppendTensors& tensors, const AppendOptions& options) {
  check_keys(tensors);
  check_values(tensors);
  check_destination(tensors);
  check_rotary(tensors);
  check_queries(tensors);
  return lower(tensors, options);
}

}  // namespace tilewise::problem
