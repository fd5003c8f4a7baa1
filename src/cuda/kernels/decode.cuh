// The decode kernel, for sequences whose queries and grouped heads make at most 16 rows. Each warp
// is a worker of its own: it streams one KV head of its team's share through its own buffers, and
// never waits for another. docs/hopper.md derives the schedule.
#pragma once

#include "cuda/kernels/decode_config.hpp"
#include "cuda/kernels/results.cuh"
#include "cuda/kernels/share_search.cuh"
#include "cuda/tile/gather.cuh"
#include "cuda/tile/paged_keys.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_products.cuh"

namespace tilewise::kernels {

template <DecodeConfig C>
struct DecodeStage {
  tile::CacheTile<C.page_type, C.tile_columns, C.head_dim> k;
  tile::CacheTile<C.page_type, C.tile_columns, C.value_dim> v;
};

// One part of one job, for one KV head.
template <DecodeConfig C, class Variant>
class DecodePart {
 public:
  using Stage = DecodeStage<C>;

  TILEWISE_INLINE DecodePart(const DecodeParameters& parameters, Stage* stages, const Job& job,
                             int kv_head)
      : parameters_(parameters),
        problem_(parameters.problem),
        stages_(stages),
        keys_(tile::PagedKeys::of(problem_.band, job.sequence, job.batch, kv_head)),
        rows_(tile::ThreadRows::of(job.batch, job.sequence, kv_head * parameters.group_size, 0,
                                   job.sequence.queries * parameters.group_size,
                                   parameters.group_size)) {}

  TILEWISE_INLINE void run(const Part& part) {
    const core::Range steps = part.walk.tiles;
    // A slot is looked up a step before its copy starts, so the table's latency is hidden.
    core::UncheckedSlot slots[C.stages];
#pragma unroll
    for (int ahead = 0; ahead < C.stages; ++ahead) {
      slots[ahead] = own_slot(steps.begin + ahead, steps.end);
    }
    load_queries();
    variant_.begin(problem_, rows_);
#pragma unroll
    for (int ahead = 0; ahead < C.stages - 1; ++ahead) {
      start_loading(stages_[ahead], slots[ahead], steps.begin + ahead < steps.end);
    }
    output_.clear();

    core::UncheckedSlot next = slots[C.stages - 1];
    int idle = C.stages - 1;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const core::UncheckedSlot slot = next;
      next = own_slot(step + C.stages, steps.end);
      start_loading(stages_[idle], slot, step + C.stages - 1 < steps.end);
      idle = idle == C.stages - 1 ? 0 : idle + 1;
      ptx::wait_for_copy_groups<C.stages - 1>();
      __syncwarp();
      attend(stages_[idle], step * C.tile_columns, part.walk.partial(step));
      __syncwarp();
    }
    write(part.slot);
  }

 private:
  using Keys = decltype(Stage::k);
  using Values = decltype(Stage::v);
  static constexpr bool kScalesFirst = C.scales_first || Variant::kTransformsScores;
  // FP8 becomes FP16 in one instruction, and weights never leave that type's range.
  static constexpr core::Element kWeightType = Values::kIsFloat8 ? core::Element::Float16 : C.type;

  [[nodiscard]] TILEWISE_INLINE core::UncheckedSlot own_slot(int step, int end) const {
    return step < end
               ? keys_.look_up(problem_.pages, step * C.tile_columns + ptx::lane() % C.tile_columns)
               : core::UncheckedSlot{};
  }

  template <class Tile>
  TILEWISE_INLINE void start_copying(Tile& tile, const core::Strided& pool, int columns,
                                     const core::Slot& slot) const {
    tile::start_copying_rows<C.granule, Tile::kRows, Tile::kRowBytes, C.page_type>(
        pool, keys_.row<tile::Stored<C.page_type>>(pool, slot), columns,
        [&](int row, int byte) { return tile.at(row, byte); });
  }

  TILEWISE_INLINE void start_loading(Stage& stage, const core::UncheckedSlot& slot,
                                     bool is_needed) const {
    if (is_needed) {
      start_copying(stage.k, problem_.k, problem_.head_dim, problem_.pages.checked(slot));
      start_copying(stage.v, problem_.v, problem_.value_dim, problem_.pages.checked(slot));
    }
    ptx::commit_copy_group();
  }

  TILEWISE_INLINE void load_queries() {
    const core::Strided& q = problem_.q;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowPlace at = place_of(rows_, half);
      const auto* row = q.at<const core::u16>(at.batch, at.head, at.row);
      const int columns = rows_.exists[half] ? problem_.head_dim : 0;
      const auto element = [&](int column) -> core::u32 {
        return column < columns ? row[column * q.column_stride] : 0;
      };
#pragma unroll
      for (int pair = 0; pair < C.head_dim / 8; ++pair) {
        const int column = pair / 2 * tile::kStep + Keys::pair_column(pair % 2);
        core::u32& both = queries_.pairs[2 * pair + half];
        if constexpr (C.whole_vectors) {
          both = column < columns ? *reinterpret_cast<const core::u32*>(row + column) : 0;
        } else {
          both = element(column) | element(column + 1) << 16;
        }
      }
    }
  }

  TILEWISE_INLINE void attend(const Stage& stage, int first_key, bool is_partial) {
    tile::Accumulator<C.tile_columns> scores;
    stage.k.score(scores, queries_);
    if constexpr (kScalesFirst) {
      scores.scale_rows({problem_.scale.narrow, problem_.scale.narrow});
    }
    variant_.apply(problem_.features, nullptr, scores, first_key);
    if (is_partial) {
      tile::hide_outside(scores,
                         {problem_.band.keys(rows_.sequence, rows_.index[0]),
                          problem_.band.keys(rows_.sequence, rows_.index[1])},
                         first_key);
    }
    float shrink[2];
    softmax_.absorb(scores, kScalesFirst ? 1.0F : problem_.scale.narrow, shrink);
    if (ptx::any_lane(shrink[0] != 1 || shrink[1] != 1)) {
      output_.scale_rows(shrink);
    }
    tile::RegisterTile<kWeightType, C.tile_columns> weights;
    weights.round_from(scores);
    stage.v.add_weighted(output_, weights);
  }

  TILEWISE_INLINE void write(int slot) {
    const tile::RowStatistics statistics[2] = {softmax_.statistics(0), softmax_.statistics(1)};
    output_.clear_rows({statistics[0].sum == 0, statistics[1].sum == 0});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!ptx::any_lane(rows_.exists[half])) {
        break;
      }
      Values::put_in_order(output_, half);
      if (slot == Part::kFinal) {
        write_whole_row<C.type, Variant, C.whole_vectors, 512>(
            problem_, rows_, half, statistics[half], output_, reinterpret_cast<core::u8*>(stages_));
      } else {
        write_partial_row(parameters_.partials, problem_.heads, slot, rows_, half, statistics[half],
                          output_);
      }
    }
  }

  const DecodeParameters& parameters_;
  const core::AttentionProblem& problem_;
  Stage* stages_;
  const tile::PagedKeys keys_;
  const tile::ThreadRows rows_;
  Variant variant_;
  tile::OnlineSoftmax softmax_;
  tile::RegisterTile<C.type, C.head_dim> queries_;
  tile::Accumulator<C.value_dim> output_;
};

// A short call takes as long as its chain of instructions, so the compiler is told what is not
// there.
TILEWISE_INLINE void assume_plain(const DecodeParameters& parameters) {
  const core::AttentionProblem& problem = parameters.problem;
  __builtin_assume(problem.batch.q_offsets.data == nullptr);
  __builtin_assume(problem.batch.key_starts.data == nullptr);
  __builtin_assume(!problem.batch.key_lengths.wide);
  __builtin_assume(!problem.pages.table.entries.wide);
}

template <DecodeConfig C, class Variant>
TILEWISE_INLINE void decode(const DecodeParameters& parameters) {
  static_assert(sizeof(DecodeStage<C>) == C.stage_bytes() && Variant::kBufferBytes == 0);
  extern __shared__ __align__(1024) core::u8 shared_memory[];
  auto* stages = reinterpret_cast<DecodeStage<C>*>(shared_memory) + ptx::warp() * C.stages;
  const core::AttentionProblem& problem = parameters.problem;

  const ShareSchedule schedule = {.teams = parameters.schedule.teams,
                                  .fewest_steps = parameters.schedule.fewest_steps,
                                  .tile_queries = parameters.schedule.tile_queries,
                                  .first_slot = parameters.schedule.first_slot};
  __builtin_assume(problem.batch.k_offsets.data == nullptr);
  __builtin_assume(!problem.band.top_left);
  if constexpr (C.plain) {
    assume_plain(parameters);
  }

  ptx::wait_for_previous_kernel();
  if (parameters.claimed_items != nullptr && blockIdx.x == 0) {
    *parameters.claimed_items = 0;
    __threadfence();
  }
  ptx::allow_next_kernel();
  const core::u32 workers = schedule.teams * problem.kv_heads;
#pragma unroll 1
  for (core::u32 worker = blockIdx.x * C.warps + ptx::warp(); worker < workers;
       worker += gridDim.x * C.warps) {
    const auto team = static_cast<int>(worker / problem.kv_heads);
    const auto kv_head = static_cast<int>(worker % problem.kv_heads);
    int cut_sequence = -1;
    for_each_part_of_team<C.tile_columns>(
        problem, parameters.routes, schedule, team, [&](const Job& job, const Part& part) {
          if (part.is_first && kv_head == 0) {
            list_parts(problem, parameters.partials, job, part);
          }
          cut_sequence = part.all.count > 0 ? job.batch : -1;
          DecodePart<C, Variant>(parameters, stages, job, kv_head).run(part);
        });
    if (parameters.partials.cut_sequences != nullptr && kv_head == 0) {
      parameters.partials.cut_sequences[team] = cut_sequence;
    }
  }
}

}  // namespace tilewise::kernels
