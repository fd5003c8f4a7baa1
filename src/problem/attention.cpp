#include "problem/attention.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "problem/argument.hpp"
#include "problem/block_mask.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::problem {
namespace {

constexpr std::array kOptionalTensors = {std::pair("lse", &AttentionTensors::lse),
                                         std::pair("q_offsets", &AttentionTensors::q_offsets),
                                         std::pair("k_offsets", &AttentionTensors::k_offsets),
                                         std::pair("key_lengths", &AttentionTensors::key_lengths),
                                         std::pair("bias", &AttentionTensors::bias),
                                         std::pair("mask", &AttentionTensors::mask),
                                         std::pair("alibi_slopes", &AttentionTensors::alibi_slopes),
                                         std::pair("sinks", &AttentionTensors::sinks),
                                         std::pair("dropout_seed", &AttentionTensors::dropout_seed),
                                         std::pair("state", &AttentionTensors::state),
                                         std::pair("q_scale", &AttentionTensors::q_scale),
                                         std::pair("k_scale", &AttentionTensors::k_scale),
                                         std::pair("v_scale", &AttentionTensors::v_scale),
                                         std::pair("block_mask", &AttentionTensors::block_mask),
                                         std::pair("full_blocks", &AttentionTensors::full_blocks)};

struct Sizes {
  bool packed;
  std::int64_t batch, sequences, queries, keys, heads, kv_heads, head_dim, value_dim;
};

Sizes sizes_of(const AttentionTensors& tensors) {
  const std::int64_t batch = size_from_end(tensors.q, 4);
  return {.packed = tensors.q_offsets.has_value(),
          .batch = batch,
          .sequences = tensors.q_offsets ? tensors.q_offsets->shape[0] - 1 : batch,
          .queries = size_from_end(tensors.q, 3),
          .keys = size_from_end(tensors.k, 3),
          .heads = size_from_end(tensors.q, 2),
          .kv_heads = size_from_end(tensors.k, 2),
          .head_dim = size_from_end(tensors.q, 1),
          .value_dim = size_from_end(tensors.v, 1)};
}

void check_rank(std::string_view name, const TensorView& view, Device device, bool packed) {
  const Argument well_formed(name, view, device);
  if (packed && view.rank != 3) {
    fail(name, " has shape ", list_of(shape_of(view)),
         "; with offsets, expected 3 dimensions: (total rows, heads, dim)");
  }
  if (!packed && view.rank != 4) {
    fail(name, " has shape ", list_of(shape_of(view)),
         "; expected 4 dimensions, (batch, sequence, heads, dim), or 3 with q_offsets and "
         "k_offsets");
  }
}

void check_offsets(const AttentionTensors& tensors) {
  if (tensors.q_offsets.has_value() != tensors.k_offsets.has_value()) {
    fail(tensors.q_offsets ? "q_offsets" : "k_offsets",
         " was given alone; packed sequences need both q_offsets and k_offsets");
  }
  if (!tensors.q_offsets || !tensors.k_offsets) {
    return;
  }
  const TensorView& q_offsets = *tensors.q_offsets;
  const TensorView& k_offsets = *tensors.k_offsets;
  Argument("q_offsets", q_offsets, tensors.q.device).is_offsets();
  Argument("k_offsets", k_offsets, tensors.q.device).is_integer();
  if (!std::ranges::equal(shape_of(k_offsets), shape_of(q_offsets))) {
    fail("k_offsets has shape ", list_of(shape_of(k_offsets)), "; expected ",
         list_of(shape_of(q_offsets)), ", the shape of q_offsets");
  }
}

void check_operands(const AttentionTensors& tensors, const Sizes& sizes) {
  const Device device = tensors.q.device;
  Argument("q", tensors.q, device).is_computable_or_float8().has_usable_head_dim();
  Argument("v", tensors.v, device).has_usable_head_dim();

  const std::array k_shape = {sizes.batch, sizes.keys, sizes.kv_heads, sizes.head_dim};
  Argument("k", tensors.k, device)
      .has_type_of("q", tensors.q)
      .has_shape({k_shape, "keys, kv_heads, q's head dimension", sizes.packed});
  const std::array v_shape = {sizes.batch, sizes.keys, sizes.kv_heads, sizes.value_dim};
  Argument("v", tensors.v, device)
      .has_type_of("q", tensors.q)
      .has_shape({v_shape, "k's keys, k's heads, value_dim", sizes.packed});
  check_head_groups(tensors.q, "k", tensors.k);
  if (sizes.sequences == 0 && sizes.packed && (sizes.queries != 0 || sizes.keys != 0)) {
    fail("q_offsets has one entry and so no sequence, but q has ", sizes.queries,
         " rows and k has ", sizes.keys);
  }
}

bool has_guard_bits(const AttentionTensors& tensors) {
  return tensors.state && tensors.state->rank > 0 && tensors.state->rank <= TensorView::kMaxRank &&
         tensors.state->shape[tensors.state->rank - 1] != core::kStatisticsWords;
}

void check_outputs(const AttentionTensors& tensors, const Sizes& sizes) {
  const std::array out_shape = {sizes.batch, sizes.queries, sizes.heads, sizes.value_dim};
  const Argument out("out", tensors.out, tensors.q.device);
  if (tensors.q.dtype == DType::Float8E4M3) {
    out.has_type({DType::BFloat16});
  } else {
    out.has_type_of("q", tensors.q);
  }
  out.has_shape({out_shape, "queries, heads, value_dim", sizes.packed}).is_writable();
  if (tensors.lse) {
    const std::array lse_shape = {sizes.batch, sizes.heads, sizes.queries};
    Argument("lse", *tensors.lse, tensors.q.device)
        .has_type({lse_type(tensors.q.dtype)})
        .has_shape({lse_shape, "heads, queries", sizes.packed})
        .is_writable();
  }
  if (tensors.state) {
    const std::int64_t columns =
        has_guard_bits(tensors)
            ? core::state_words(static_cast<core::Element>(tensors.out.dtype), sizes.value_dim)
            : core::kStatisticsWords;
    const std::array state_shape = {sizes.batch, sizes.heads, sizes.queries, columns};
    Argument("state", *tensors.state, tensors.q.device)
        .has_type({lse_type(tensors.q.dtype)})
        .has_shape({state_shape, "heads, queries, state_columns or 2", sizes.packed})
        .is_writable();
  }
}

void check_scale(std::string_view name, const std::optional<TensorView>& scale,
                 const TensorView& input, std::int64_t sequences, std::string_view names) {
  if (!scale) {
    return;
  }
  if (input.dtype != DType::Float8E4M3) {
    fail(name, " was given with inputs of ", name_of(input.dtype), "; only inputs of ",
         name_of(DType::Float8E4M3), " have scales");
  }
  // There is one for each sequence, packed or not, so the batch is always dropped.
  const std::array shape = {std::int64_t{1}, sequences, size_from_end(input, 2)};
  Argument(name, *scale, input.device).is_floating().broadcasts_to({shape, names, true});
}

void check_float8(const AttentionTensors& tensors, const AttentionOptions& options) {
  const std::int64_t sequences = sizes_of(tensors).sequences;
  check_scale("q_scale", tensors.q_scale, tensors.q, sequences, "sequences, heads");
  check_scale("k_scale", tensors.k_scale, tensors.k, sequences, "sequences, kv_heads");
  check_scale("v_scale", tensors.v_scale, tensors.v, sequences, "sequences, kv_heads");
  const DType dtype = tensors.q.dtype;
  if (options.quantize && dtype != DType::Float16 && dtype != DType::BFloat16) {
    fail<InvalidType>("quantize was set and q has dtype ", name_of(dtype),
                      "; only float16 and bfloat16 inputs are quantised");
  }
  if (tensors.state) {
    check_has_backward(tensors, options, "state was given");
  }
}

void check_dropout(const AttentionTensors& tensors, double dropout) {
  if (std::isnan(dropout) || dropout < 0 || dropout > 1) {
    fail("dropout is ", dropout, "; expected a probability from 0 to 1");
  }
  if (!tensors.dropout_seed) {
    if (dropout > 0) {
      fail("dropout is ", dropout, ", which needs a dropout_seed");
    }
    return;
  }
  const TensorView& seed = *tensors.dropout_seed;
  Argument("dropout_seed", seed, tensors.q.device).has_type({DType::Int64});
  if (std::ranges::any_of(shape_of(seed), [](std::int64_t size) { return size != 1; })) {
    fail("dropout_seed has shape ", list_of(shape_of(seed)), "; expected one element");
  }
}

// Each weight draws 16 bits, so the probability is rounded to a multiple of 2^-16.
core::Dropout dropout_of(const TensorView& seed, double probability) {
  return {.seed = seed.data,
          .gain = core::Constant::of(probability * 65536 < 65535.5 ? 1 / (1 - probability) : 0),
          .threshold = static_cast<core::u32>(std::min(std::lround(probability * 65536), 65535L))};
}

void check_feature_tensors(const AttentionTensors& tensors, const Sizes& sizes) {
  const Device device = tensors.q.device;
  const std::array score_shape = {sizes.batch, sizes.heads, sizes.queries, sizes.keys};
  const ExpectedShape scores = {score_shape, "heads, queries, keys", sizes.packed};
  if (tensors.bias) {
    Argument("bias", *tensors.bias, device).is_floating().broadcasts_to(scores);
  }
  if (tensors.mask) {
    Argument("mask", *tensors.mask, device).has_type({DType::Bool}).broadcasts_to(scores);
  }

  const std::array head_shape = {sizes.sequences, sizes.heads};
  if (tensors.alibi_slopes) {
    Argument("alibi_slopes", *tensors.alibi_slopes, device)
        .is_floating()
        .has_shape({head_shape, "heads", tensors.alibi_slopes->rank < 2});
  }
  if (tensors.sinks) {
    Argument("sinks", *tensors.sinks, device).is_floating().has_shape({head_shape, "heads", true});
  }
  if (tensors.key_lengths) {
    Argument("key_lengths", *tensors.key_lengths, device)
        .is_integer()
        .has_sizes({sizes.sequences}, "sequences");
  }
}

void check_options(const AttentionOptions& options, DType dtype) {
  // Kernels hold these numbers in the precision of their scores.
  const bool wide = dtype == DType::Float64;
  const double most = wide ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  if (options.scale && !(std::abs(*options.scale) <= most)) {
    fail("scale is ", *options.scale, "; expected a finite ", name_of(lse_type(dtype)), " number");
  }
  if (options.softcap && !(*options.softcap <= most && *options.softcap * most >= 1)) {
    fail("softcap is ", *options.softcap, "; expected a positive, finite ",
         name_of(lse_type(dtype)), " number");
  }
  for (const auto& [side, size] :
       {std::pair("left", options.window_left), std::pair("right", options.window_right)}) {
    if (size && *size < 0) {
      fail("the window's ", side, " size is ", *size,
           "; expected 0 or more, or no value for an unbounded side");
    }
  }
}

core::Band band_of(const AttentionOptions& options) {
  const auto reach = [](std::optional<std::int64_t> size) {
    return static_cast<int>(
        std::min<std::int64_t>(size.value_or(core::kMaxLength), core::kMaxLength));
  };
  return {.left = reach(options.window_left),
          .right = options.causal ? 0 : reach(options.window_right),
          .top_left = options.alignment == Alignment::TopLeft};
}

core::Features features_of(const AttentionTensors& tensors, const AttentionOptions& options) {
  core::Features features;
  const Sizes sizes = sizes_of(tensors);
  const auto group_size = static_cast<int>(sizes.heads == 0 ? 1 : sizes.heads / sizes.kv_heads);
  if (tensors.q_scale) {
    features.get<core::QueryScale>() = {{{per_head(*tensors.q_scale), 1}}};
  }
  if (tensors.k_scale) {
    features.get<core::KeyScale>() = {{{per_head(*tensors.k_scale), group_size}}};
  }
  if (tensors.v_scale) {
    features.get<core::ValueScale>() = {{per_head(*tensors.v_scale), group_size}};
  }
  if (options.softcap) {
    features.get<core::Softcap>() = {core::Constant::of(*options.softcap),
                                     core::Constant::of(1 / *options.softcap)};
  }
  if (tensors.alibi_slopes) {
    features.get<core::Alibi>() = {per_head(*tensors.alibi_slopes)};
  }
  if (tensors.bias) {
    features.get<core::Bias>() = {score_shaped(*tensors.bias)};
  }
  features.get<core::UserVariant>() = user_variant_of(tensors, options.variant);
  if (tensors.mask) {
    features.get<core::Mask>() = {score_shaped(*tensors.mask)};
  }
  if (tensors.sinks) {
    features.get<core::Sinks>() = {per_head(*tensors.sinks)};
  }
  if (options.dropout > 0 && tensors.dropout_seed) {
    features.get<core::Dropout>() = dropout_of(*tensors.dropout_seed, options.dropout);
  }
  return features;
}

}  // namespace

void check(const AttentionTensors& tensors, const AttentionOptions& options) {
  check_offsets(tensors);
  const bool packed = tensors.q_offsets.has_value();
  check_rank("q", tensors.q, tensors.q.device, packed);
  check_rank("k", tensors.k, tensors.q.device, packed);
  check_rank("v", tensors.v, tensors.q.device, packed);
  check_operands(tensors, sizes_of(tensors));
  check_float8(tensors, options);
  check_outputs_and_options(tensors, options);
  check_block_mask(tensors, options);
  check_variant(tensors, options.variant);
}

void check_has_backward(const AttentionTensors& tensors, const AttentionOptions& options,
                        std::string_view what) {
  if (options.quantize || tensors.q.dtype == DType::Float8E4M3) {
    fail(what, options.quantize ? " with quantize" : " with float8_e4m3fn inputs",
         ", but FP8 attention has no backward pass");
  }
}

void check_head_groups(const TensorView& q, std::string_view k_name, const TensorView& k) {
  const std::int64_t heads = size_from_end(q, 2);
  const std::int64_t kv_heads = size_from_end(k, 2);
  if (heads != 0 && (kv_heads == 0 || heads % kv_heads != 0)) {
    fail("q has ", heads, " heads and ", k_name, " has ", kv_heads,
         "; expected q's heads to be a multiple of k's");
  }
}

void check_outputs_and_options(const AttentionTensors& tensors, const AttentionOptions& options) {
  const Sizes sizes = sizes_of(tensors);
  check_outputs(tensors, sizes);
  check_feature_tensors(tensors, sizes);
  check_options(options, tensors.q.dtype);
  check_dropout(tensors, options.dropout);
}

void check_as_planned(const AttentionTensors& tensors, const AttentionTensors& planned) {
  const Device device = planned.q.device;
  check_layout("q", tensors.q, planned.q, device);
  check_layout("k", tensors.k, planned.k, device);
  check_layout("v", tensors.v, planned.v, device);
  check_layout("out", tensors.out, planned.out, device);
  for (const auto& [name, member] : kOptionalTensors) {
    check_layout(name, tensors.*member, planned.*member, device);
  }
  check_as_planned(tensors.parameters, planned.parameters, device);
}

core::AttentionProblem lower(const AttentionTensors& tensors, const AttentionOptions& options) {
  const Sizes sizes = sizes_of(tensors);
  const double default_scale = 1 / std::sqrt(static_cast<double>(sizes.head_dim));
  return {.batch = {.sequences = static_cast<int>(sizes.sequences),
                    .q_rows = static_cast<int>(sizes.queries),
                    .k_rows = static_cast<int>(sizes.keys),
                    .q_offsets = index_array(tensors.q_offsets),
                    .k_offsets = index_array(tensors.k_offsets),
                    .key_lengths = index_array(tensors.key_lengths),
                    .key_starts = {}},
          .heads = static_cast<int>(sizes.heads),
          .kv_heads = static_cast<int>(sizes.kv_heads),
          .head_dim = static_cast<int>(sizes.head_dim),
          .value_dim = static_cast<int>(sizes.value_dim),
          .scale = core::Constant::of(options.scale.value_or(default_scale)),
          .band = band_of(options),
          .q = rows_then_heads(tensors.q),
          .k = rows_then_heads(tensors.k),
          .v = rows_then_heads(tensors.v),
          .out = rows_then_heads(tensors.out),
          .lse = tensors.lse ? heads_then_rows(*tensors.lse) : core::Strided{},
          .state = tensors.state ? score_shaped(*tensors.state) : core::Strided{},
          .has_guard_bits = has_guard_bits(tensors),
          .features = features_of(tensors, options),
          .pages = {},
          .shared_prefixes = {},
          .allows_tf32 = options.allow_tf32 && tensors.q.dtype == DType::Float32,
          .quantizes = options.quantize,
          .blocks = block_map_of(tensors, options)};
}

}  // namespace tilewise::problem
