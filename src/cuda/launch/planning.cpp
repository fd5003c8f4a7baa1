#include "cuda/launch/planning.hpp"

#include <algorithm>
#include <type_traits>

#include "cuda/launch/row_map.hpp"
#include "problem/argument.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::cuda {
namespace {

using core::ceil_div;
using core::i64;

tile::PartConfig operand_config(const core::Strided& operand, const core::Batch& batch,
                                bool packs_heads, bool transposed) {
  using tile::OperandPath;
  const bool one_query = operand.row_stride == 0 && (!packs_heads || operand.head_stride == 0);
  // Transposed, such an operand is two numbers a thread.
  const bool is_staged = operand.column_stride == 1 && operand.type != core::Element::Float64 &&
                         !(transposed && one_query);
  // A packed sequence may start at any key.
  const bool is_aligned = row_alignment(operand) == 16 && !batch.packed();
  return {.operand = !is_staged   ? OperandPath::Direct
                     : is_aligned ? OperandPath::Aligned
                                  : OperandPath::Staged,
          .type = operand.type,
          .one_query = one_query};
}

bool shares_a_dense_bias(const core::AttentionProblem& problem) {
  const core::Strided& bias = problem.features.get<core::Bias>().operand;
  return bias.batch_stride == 0 && bias.row_stride != 0 && bias.column_stride != 0 &&
         problem.batch.slabs() > 1;
}

}  // namespace

bool is_heavy(const std::vector<PartChoice>& parts) {
  return parts.size() > 3 || std::ranges::any_of(parts, [](const PartChoice& part) {
           return part.config.operand == tile::OperandPath::Direct;
         });
}

std::vector<PartChoice> choose_parts(const core::AttentionProblem& problem, bool packs_heads,
                                     bool transposed) {
  std::vector<PartChoice> parts;
  problem.features.for_each_enabled([&]<class Part>(const Part& part) {
    parts.push_back({Part::kName,
                     {},
                     core::HasExtraLogit<Part, HookMath> || core::DropsWeights<Part> ||
                         core::ScalesValues<Part, HookMath>});
    if constexpr (std::is_same_v<Part, core::UserVariant>) {
      parts.back().code = part.code;
    } else if constexpr (core::CoversNewKeys<Part>) {
      parts.back().config = {.operand = tile::OperandPath::Direct, .type = part.operand.type};
    } else if constexpr (core::HasOperand<Part>) {
      parts.back().config = operand_config(part.operand, problem.batch, packs_heads, transposed);
    }
    parts.back().config.transposed = transposed;
  });
  return parts;
}

Extent typical_extent(const core::Batch& batch) {
  const auto typical = [&](int rows, const core::IndexArray& offsets) {
    return ceil_div<i64>(rows, offsets.data != nullptr ? batch.sequences : 1);
  };
  return {typical(batch.q_rows, batch.q_offsets), typical(batch.k_rows, batch.k_offsets)};
}

bool summarizes_mask(const core::AttentionProblem& problem) {
  constexpr int kLeastRows = 1024;
  constexpr double kMostScores = 0x1p37;
  const core::Batch& batch = problem.batch;
  // Each packed sequence may take one more tile.
  const double queries = batch.packed() ? batch.q_rows + 128.0 * batch.sequences
                                        : 1.0 * batch.q_rows * batch.sequences;
  const double keys = batch.k_rows + (batch.packed() ? 128.0 * batch.sequences : 0);
  return problem.features.get<core::Mask>().enabled() &&
         std::min(batch.q_rows, batch.k_rows) >= kLeastRows &&
         queries * keys * problem.heads <= kMostScores;
}

bool is_listed(const core::AttentionProblem& problem) {
  return problem.blocks.enabled() || summarizes_mask(problem);
}

bool is_uneven(const core::AttentionProblem& problem) {
  const core::Batch& batch = problem.batch;
  return is_listed(problem) || batch.hides_lengths() ||
         std::min(problem.band.left, problem.band.right) < std::max(batch.q_rows, batch.k_rows);
}

bool needs_full_precision(const core::AttentionProblem& problem) {
  return problem.q.type == core::Element::Float32 && !problem.allows_tf32;
}

bool needs_scaling_first(const core::AttentionProblem& problem) {
  return needs_full_precision(problem) || problem.scale.wide < 0x1p-60 ||
         problem.scale.wide > 0x1p60;
}

kernels::Schedule count_items(kernels::Schedule schedule, const core::AttentionProblem& problem,
                              kernels::Side side, int tile_rows) {
  const core::Batch& batch = problem.batch;
  schedule.head_groups = problem.heads / schedule.head_step;
  schedule.heads_per_kv_head = problem.group_size();
  const i64 rows =
      i64{side == kernels::Side::Queries ? batch.q_rows : batch.k_rows} * schedule.pack;
  const i64 tiles =
      batch.packed() ? rows / tile_rows + batch.sequences + 1 : ceil_div<i64>(rows, tile_rows);
  const i64 strips = i64{schedule.head_groups} * batch.slabs();
  constexpr i64 kMostItems = (i64{1} << 31) - 1;
  if (tiles > 0 && strips > kMostItems / (tiles * schedule.splits)) {
    problem::fail("the tensors make ", strips, " x ", tiles,
                  " tiles of rows; one GPU call takes at most ", kMostItems);
  }
  schedule.tiles_per_strip = static_cast<int>(tiles);
  schedule.strips = strips * schedule.splits / schedule.serial_batches;
  return schedule;
}

Grid choose_grid(kernels::Schedule schedule, const core::AttentionProblem& problem,
                 i64 streamed_bytes, int sharing_strips, const Hardware& hardware,
                 bool has_short_tiles) {
  const bool uneven = is_uneven(problem) || has_short_tiles;
  if (shares_a_dense_bias(problem) && schedule.serial_batches == 1) {
    schedule.inner_batches = problem.batch.sequences;
  }
  if ((uneven || schedule.inner_batches > 1) && schedule.items() > 0) {
    // The longest of a packed batch is not known here; a few times the average is a fair guess.
    const i64 bytes =
        std::max<i64>(streamed_bytes, 1) * (problem.batch.k_offsets.data != nullptr ? 4 : 1);
    const i64 in_l2 = std::max<i64>(hardware.l2_bytes / 3 / bytes, 1) *
                      (schedule.inner_batches > 1 ? 1 : sharing_strips);
    schedule.section_strips = std::clamp<i64>(in_l2 * schedule.splits, 1, schedule.strips);
  }
  if (!hardware.takes_hopper_schedule(problem)) {
    return {schedule, schedule.items(), false};
  }
  const unsigned blocks = std::min<unsigned>(schedule.items(), hardware.multiprocessors);
  return {schedule, blocks, uneven && schedule.items() > blocks};
}

std::uint64_t address_signature(std::initializer_list<const core::Strided*> tensors,
                                const core::Features& features) {
  std::uint64_t signature = 0;
  const auto add = [&](const core::Strided& tensor) {
    signature = signature * 16 + reinterpret_cast<std::uintptr_t>(tensor.data) % 16;
  };
  for (const core::Strided* tensor : tensors) {
    add(*tensor);
  }
  features.for_each_enabled([&]<class Part>(const Part& part) {
    if constexpr (core::HasOperand<Part>) {
      add(part.operand);
    }
  });
  return signature;
}

}  // namespace tilewise::cuda
