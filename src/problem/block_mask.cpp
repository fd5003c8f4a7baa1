#include "problem/block_mask.hpp"

#include <algorithm>
#include <array>

#include "problem/argument.hpp"

namespace tilewise::problem {
namespace {

using std::int64_t;

// One block that holds every row may be said to have any size.
int block_side(std::string_view rows_name, int64_t size, int64_t rows) {
  if (size > 0 && size >= rows) {
    return core::round_up(static_cast<int>(std::max<int64_t>(rows, 1)), core::kBlockStep);
  }
  if (size <= 0 || size % core::kBlockStep != 0) {
    fail("the block size is ", size, " ", rows_name, "; expected a positive multiple of ",
         core::kBlockStep);
  }
  return static_cast<int>(size);
}

}  // namespace

void check_block_mask(const AttentionTensors& tensors, const AttentionOptions& options) {
  if (!tensors.block_mask) {
    if (tensors.full_blocks) {
      fail("full_blocks was given without a block_mask");
    }
    return;
  }
  const TensorView& mask = *tensors.block_mask;
  const Argument argument("block_mask", mask, tensors.q.device);
  argument.has_type({DType::Bool});
  const core::BlockMap map = block_map_of(tensors, options);
  const bool packed = tensors.q_offsets.has_value();
  const std::array<int64_t, 4> shape = {
      packed ? tensors.q_offsets->shape[0] - 1 : size_from_end(tensors.q, 4),
      size_from_end(tensors.q, 2),
      packed ? map.rows : core::ceil_div<int64_t>(size_from_end(tensors.q, 3), map.block_queries),
      packed ? map.columns : core::ceil_div<int64_t>(size_from_end(tensors.k, 3), map.block_keys)};
  if (mask.rank < 2 || map.rows != shape[2] || map.columns != shape[3]) {
    fail("block_mask has shape ", list_of(shape_of(mask)),
         "; expected one that ends with (blocks of queries, blocks of keys)",
         packed ? "" : " = " + list_of(std::span(shape).last(2)), ", for blocks of ",
         options.block_queries, " x ", options.block_keys);
  }
  argument.broadcasts_to({shape, "heads, blocks of queries, blocks of keys"});
  if (tensors.full_blocks) {
    Argument("full_blocks", *tensors.full_blocks, tensors.q.device).is_like("block_mask", mask);
  }
}

core::BlockMap block_map_of(const AttentionTensors& tensors, const AttentionOptions& options) {
  if (!tensors.block_mask) {
    return {};
  }
  return {
      .listed = score_shaped(*tensors.block_mask),
      .full = tensors.full_blocks ? score_shaped(*tensors.full_blocks) : core::Strided{},
      .block_queries = block_side("queries", options.block_queries, size_from_end(tensors.q, 3)),
      .block_keys = block_side("keys", options.block_keys, size_from_end(tensors.k, 3)),
      .rows = static_cast<int>(size_from_end(*tensors.block_mask, 2)),
      .columns = static_cast<int>(size_from_end(*tensors.block_mask, 1))};
}

void check_blocks_cover(const core::AttentionProblem& problem) {
  const core::BlockMap& map = problem.blocks;
  for (int index = 0; index < problem.batch.sequences; ++index) {
    const core::Sequence sequence = problem.batch.sequence(index);
    const int rows = core::ceil_div(sequence.queries, map.block_queries);
    const int columns = core::ceil_div(sequence.keys, map.block_keys);
    if (rows > map.rows || columns > map.columns) {
      fail("block_mask has ", map.rows, " x ", map.columns, " blocks, but sequence ", index,
           " needs ", rows, " x ", columns);
    }
  }
}

}  // namespace tilewise::problem
