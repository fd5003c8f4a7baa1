// What the forward and backward planners share. None of it needs a GPU.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <variant>
#include <vector>

#include "cuda/kernels/schedule.hpp"
#include "cuda/launch/hardware.hpp"
#include "cuda/tile/part_config.hpp"

namespace tilewise::cuda {

// Lets the host ask which hooks a part has.
struct HookMath {
  using Scalar = float;
  using Real = float;
};

struct PartChoice {
  const char* name = nullptr;
  tile::PartConfig config;
  bool acts_on_whole_rows = false;       // and so matters when splits are joined
  const core::UserCode* code = nullptr;  // of a user's part
};

// Whether the variant needs so many registers, and so long to compile, that tiles must be narrow.
bool is_heavy(const std::vector<PartChoice>& parts);

// One for each enabled part, in order.
std::vector<PartChoice> choose_parts(const core::AttentionProblem& problem, bool packs_heads,
                                     bool transposed);

// A compiled kernel is its configuration and its variant.
template <class Config>
struct KernelChoice {
  Config config;
  std::vector<PartChoice> parts;

  [[nodiscard]] int shared_bytes() const {
    int operand_bytes = 0;
    for (const PartChoice& part : parts) {
      operand_bytes += part.config.bytes_per_warp(config.score_columns());
    }
    return config.shared_bytes(operand_bytes);
  }
};

// A kernel of either schedule. Both configurations extend Shape.
template <class Shape, class Sm80Config, class Sm90Config>
class ScheduledKernel {
 public:
  template <class Config>
  explicit ScheduledKernel(KernelChoice<Config> choice) : choice_(std::move(choice)) {}

  template <class Visitor>
  [[nodiscard]] decltype(auto) visit(const Visitor& visitor) const {
    return std::visit(visitor, choice_);
  }

  [[nodiscard]] const Shape& shape() const {
    return visit([](const auto& choice) -> const Shape& { return choice.config; });
  }
  [[nodiscard]] const std::vector<PartChoice>& parts() const {
    return visit([](const auto& choice) -> const std::vector<PartChoice>& { return choice.parts; });
  }
  [[nodiscard]] int tile_rows() const {
    return visit([](const auto& choice) { return choice.config.tile_rows(); });
  }
  [[nodiscard]] unsigned threads() const {
    return visit([](const auto& choice) { return choice.config.threads(); });
  }
  [[nodiscard]] int shared_bytes() const {
    return visit([](const auto& choice) { return choice.shared_bytes(); });
  }

  // Null for the other schedule.
  [[nodiscard]] const Sm90Config* on_hopper() const {
    const auto* choice = std::get_if<KernelChoice<Sm90Config>>(&choice_);
    return choice != nullptr ? &choice->config : nullptr;
  }

 private:
  std::variant<KernelChoice<Sm80Config>, KernelChoice<Sm90Config>> choice_;
};

// One sequence, or the average one of a packed batch.
struct Extent {
  core::i64 queries;
  core::i64 keys;
};

Extent typical_extent(const core::Batch& batch);

// Whether a dense mask is large enough to repay looking for its empty and full tiles, and small
// enough that lists of them, which grow as the square of the length, stay a modest workspace.
bool summarizes_mask(const core::AttentionProblem& problem);

// Whether kernels walk TileLists.
bool is_listed(const core::AttentionProblem& problem);

// Narrows a tile so that it does not straddle blocks of that size, which is 0 without any.
inline int fit_to_blocks(int columns, int block) {
  return block % columns == 0 ? columns : columns >= 64 ? 64 : columns >= 32 ? 32 : 16;
}

// Whether tiles may differ in cost, and some scores may never be visited.
bool is_uneven(const core::AttentionProblem& problem);

// Results must be as accurate as FP32.
bool needs_full_precision(const core::AttentionProblem& problem);

// Such results, or a scale that is not a usual one, keep it from being folded into exp2.
bool needs_scaling_first(const core::AttentionProblem& problem);

// Counts the tiles and strips for a schedule whose other fields are set. Throws if they are too
// many.
kernels::Schedule count_items(kernels::Schedule schedule, const core::AttentionProblem& problem,
                              kernels::Side side, int tile_rows);

struct Grid {
  kernels::Schedule schedule;
  unsigned blocks = 0;
  bool claims_work = false;  // from a counter, since the items' costs differ
};

// `sharing_strips` neighbouring strips stream the same `streamed_bytes` for a typical sequence.
// Hopper's schedule has a persistent grid, and the other a block for each item.
Grid choose_grid(kernels::Schedule schedule, const core::AttentionProblem& problem,
                 core::i64 streamed_bytes, int sharing_strips, const Hardware& hardware,
                 bool has_short_tiles = false);

// Equal for problems whose tensors are all equally aligned, and which are planned alike therefore.
std::uint64_t address_signature(std::initializer_list<const core::Strided*> tensors,
                                const core::Features& features);

}  // namespace tilewise::cuda
