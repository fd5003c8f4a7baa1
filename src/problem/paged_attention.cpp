#include "problem/paged_attention.hpp"

#include <array>
#include <utility>

#include "problem/argument.hpp"
#include "problem/attention.hpp"
#include "problem/pool.hpp"

namespace tilewise::problem {
namespace {

using Tensors = PagedAttentionTensors;

constexpr std::array kOptionalTensors = {std::pair("lse", &Tensors::lse),
                                         std::pair("block_table", &Tensors::block_table),
                                         std::pair("key_lengths", &Tensors::key_lengths),
                                         std::pair("key_starts", &Tensors::key_starts),
                                         std::pair("q_offsets", &Tensors::q_offsets),
                                         std::pair("k_scale", &Tensors::k_scale),
                                         std::pair("v_scale", &Tensors::v_scale),
                                         std::pair("alibi_slopes", &Tensors::alibi_slopes),
                                         std::pair("sinks", &Tensors::sinks),
                                         std::pair("tree_mask", &Tensors::tree_mask),
                                         std::pair("shared_prefixes", &Tensors::shared_prefixes),
                                         std::pair("q_scale", &Tensors::q_scale)};

// What the call has in common with a dense one, whose batch is the pages.
AttentionTensors as_dense(const Tensors& tensors) {
  return {.q = tensors.q,
          .k = tensors.k_pages,
          .v = tensors.v_pages,
          .out = tensors.out,
          .lse = tensors.lse,
          .q_offsets = tensors.q_offsets,
          .key_lengths = tensors.key_lengths,
          .alibi_slopes = tensors.alibi_slopes,
          .sinks = tensors.sinks,
          .q_scale = tensors.q_scale,
          .k_scale = tensors.k_scale,
          .v_scale = tensors.v_scale};
}

AttentionOptions as_dense(const PagedAttentionOptions& options) {
  return {.scale = options.scale,
          .causal = options.causal,
          .window_left = options.window_left,
          .window_right = options.window_right,
          .softcap = options.softcap,
          .allow_tf32 = options.allow_tf32};
}

// Returns the number of sequences.
std::int64_t check_queries(const Tensors& tensors) {
  const Argument q("q", tensors.q, tensors.q.device);
  q.is_computable_or_float8().has_usable_head_dim(core::kMaxPagedHeadDim);
  if (!tensors.q_offsets) {
    q.has_rank(4, "sequences, queries, heads, dim; or 3 dimensions with q_offsets");
    return tensors.q.shape[0];
  }
  q.has_rank(3, "total rows, heads, dim; as q_offsets was given");
  Argument("q_offsets", *tensors.q_offsets, tensors.q.device).is_offsets();
  const std::int64_t sequences = tensors.q_offsets->shape[0] - 1;
  if (sequences == 0 && tensors.q.shape[0] != 0) {
    fail("q_offsets has one entry and so no sequence, but q has ", tensors.q.shape[0], " rows");
  }
  return sequences;
}

void check_tree_mask(const TensorView& mask, const Tensors& tensors,
                     const PagedAttentionOptions& options) {
  const Argument argument("tree_mask", mask, tensors.q.device);
  const std::array shape = {size_from_end(tensors.q, 4), size_from_end(tensors.q, 3),
                            size_from_end(mask, 1)};
  argument.has_type({DType::Bool})
      .has_shape({shape, "queries, width", tensors.q_offsets.has_value()});
  if (tensors.alibi_slopes || options.window_left || options.window_right) {
    fail("tree_mask was given with ", tensors.alibi_slopes ? "alibi_slopes" : "a window",
         ", which measures distance in slots, and a tree's positions are not its slots; "
         "expected only one of the two");
  }
}

void check_query_scale(const TensorView& scale, const TensorView& q) {
  if (q.dtype != DType::Float8E4M3) {
    fail("q_scale was given with a q of ", name_of(q.dtype), "; only a q of ",
         name_of(DType::Float8E4M3), " has a scale");
  }
  Argument("q_scale", scale, q.device).is_floating().has_sizes({size_from_end(q, 2)}, "heads");
}

void add_tree_mask(const Tensors& tensors, core::AttentionProblem& problem) {
  if (tensors.tree_mask && has_elements(*tensors.tree_mask)) {
    problem.features.get<core::TreeMask>() = {
        by_query(*tensors.tree_mask), static_cast<int>(size_from_end(*tensors.tree_mask, 1))};
  }
}

// A member's one query is its last key's, so no causal mask, right window or tree hides the prefix.
bool can_share_prefixes(const Tensors& tensors, const PagedAttentionOptions& options) {
  const bool slopes_differ = tensors.alibi_slopes && stride_from_end(*tensors.alibi_slopes, 2) != 0;
  const bool has_decodes = tensors.q_offsets || size_from_end(tensors.q, 3) == 1;
  return tensors.block_table && has_decodes && !options.window_left && !tensors.key_starts &&
         !slopes_differ && !options.batch_invariant;
}

}  // namespace

void check(const Tensors& tensors, const PagedAttentionOptions& options) {
  const Device device = tensors.q.device;
  const std::int64_t sequences = check_queries(tensors);
  const Pool pool = Pool::of(tensors);
  pool.check_keys("q", tensors.q);
  pool.check_values();
  pool.check_table(sequences);
  check_head_groups(tensors.q, "k_pages", tensors.k_pages);
  check_outputs_and_options(as_dense(tensors), as_dense(options));
  if (tensors.q_scale) {
    check_query_scale(*tensors.q_scale, tensors.q);
  }
  const void* keys = tensors.k_pages.data;
  if (tensors.k_scale && !tensors.v_scale && keys != nullptr && keys == tensors.v_pages.data) {
    fail("k_scale was given without v_scale, but v_pages lie in k_pages; pass it as v_scale too");
  }
  if (tensors.key_starts) {
    Argument("key_starts", *tensors.key_starts, device)
        .is_integer()
        .has_sizes({sequences}, "sequences");
  }
  if (tensors.tree_mask) {
    check_tree_mask(*tensors.tree_mask, tensors, options);
  }
  if (tensors.shared_prefixes) {
    Argument("shared_prefixes", *tensors.shared_prefixes, device)
        .has_type({DType::Int32})
        .has_sizes({sequences, core::SharedPrefixes::kColumns}, "sequences, columns");
  }
}

void check_as_planned(const Tensors& tensors, const Tensors& planned) {
  const Device device = planned.q.device;
  check_layout("q", tensors.q, planned.q, device);
  check_layout("k_pages", tensors.k_pages, planned.k_pages, device);
  check_layout("v_pages", tensors.v_pages, planned.v_pages, device);
  check_layout("out", tensors.out, planned.out, device);
  for (const auto& [name, member] : kOptionalTensors) {
    check_layout(name, tensors.*member, planned.*member, device);
  }
}

core::AttentionProblem lower(const Tensors& tensors, const PagedAttentionOptions& options) {
  core::AttentionProblem problem = lower(as_dense(tensors), as_dense(options));
  const Pool pool = Pool::of(tensors);
  problem.batch.k_rows = pool.room();
  problem.batch.key_starts = index_array(tensors.key_starts);
  problem.pages = pool.pages();
  problem.batch_invariant = options.batch_invariant;
  add_tree_mask(tensors, problem);
  if (can_share_prefixes(tensors, options)) {
    problem.shared_prefixes = {index_table(tensors.shared_prefixes)};
  }
  return problem;
}

}  // namespace tilewise::problem
