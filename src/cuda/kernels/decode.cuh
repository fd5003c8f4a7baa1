// The decode kernel, for sequences whose queries and grouped heads make at most 16 rows. Each warp
// is a worker of its own: it streams one KV head of its team's share through its own buffers, and
// never waits for another. Only heads too wide for one warp's registers take a crew of them.
// docs/paged-schedule.md derives the schedule.
#pragma once

#include "cuda/kernels/decode_stage.cuh"
#include "cuda/kernels/results.cuh"
#include "cuda/kernels/share_search.cuh"
#include "cuda/tile/softmax.cuh"

namespace tilewise::kernels {

// One part of one job, for one KV head.
template <DecodeConfig C, class Variant>
class DecodePart {
 public:
  using Stage = DecodeStage<C>;

  TILEWISE_INLINE DecodePart(const DecodeParameters& parameters, core::u8* shared, const Job& job,
                             int kv_head, int warp)
      : parameters_(parameters),
        problem_(parameters.problem),
        stages_(reinterpret_cast<Stage*>(shared) + warp * C.stages),
        exchange_(reinterpret_cast<float4*>(shared + C.warps * C.stages * sizeof(Stage))),
        member_(C.is_crew ? warp : 0),
        keys_(tile::PagedKeys::of(problem_.band, job.sequence, job.batch, kv_head)),
        rows_(tile::ThreadRows::of(job.batch, job.sequence, kv_head * parameters.group_size, 0,
                                   job.sequence.queries * parameters.group_size,
                                   parameters.group_size)) {}

  // Brings eight rows of queries and the first step's keys and values into L2.
  TILEWISE_INLINE void prefetch(const Part& part) const {
    const core::Range steps = part.walk.tiles;
    const core::Slot slot = problem_.pages.checked(own_slot(steps.begin, steps.end));
    if (rows_.exists[0] && ptx::lane() % 4 == 0) {
      prefetch_row<C.query_type>(problem_.q, place_of(rows_, 0), problem_.head_dim);
    }
    if (slot.exists() && ptx::lane() < Stage::kCopiedKeys) {
      const RowPlace at = {slot.page, keys_.head, slot.offset};
      prefetch_row<C.page_type>(problem_.k, at, problem_.head_dim);
      prefetch_row<C.page_type>(problem_.v, at, C.is_latent ? 0 : problem_.value_dim);
    }
  }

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
      if constexpr (C.is_crew) {
        // One barrier says both that this step has arrived and that the last one is finished.
        ptx::wait_for_copy_groups<C.stages - 2>();
        __syncthreads();
      }
      start_loading(stages_[idle], slot, step + C.stages - 1 < steps.end);
      idle = idle == C.stages - 1 ? 0 : idle + 1;
      if constexpr (!C.is_crew) {
        ptx::wait_for_copy_groups<C.stages - 1>();
        __syncwarp();
      }
      attend(stages_[idle], step, part.walk.partial(step));
      __syncwarp();
    }
    if constexpr (C.is_crew) {
      __syncthreads();
    }
    write(part.slot);
    if constexpr (C.is_crew) {
      __syncthreads();
    }
  }

 private:
  using Keys = typename Stage::Keys;
  using Values = typename Stage::Values;
  using Scores = tile::Accumulator<C.tile_columns>;
  static constexpr bool kScalesFirst = C.scales_first || Variant::kTransformsScores;
  // FP8 becomes FP16 in one instruction, and weights never leave that type's range.
  static constexpr core::Element kWeightType =
      Values::kIsFloat8 ? core::Element::Float16 : core::Element{C.type};
  static constexpr bool kWidensQueries = C.query_type != C.type;
  static constexpr core::Element kQueryType =
      kWidensQueries ? core::Element::Float16 : core::Element{C.type};

  template <core::Element kType>
  TILEWISE_INLINE static void prefetch_row(const core::Strided& tensor, const RowPlace& at,
                                           int columns) {
#pragma unroll 1
    for (int column = 0; column < columns; column += 128 / core::size_of(kType)) {
      ptx::prefetch_line(tensor.at<const tile::Stored<kType>>(at.batch, at.head, at.row, column));
    }
  }

  [[nodiscard]] TILEWISE_INLINE core::UncheckedSlot own_slot(int step, int end) const {
    const int key = member_ * Stage::kCopiedKeys + ptx::lane() % Stage::kCopiedKeys;
    return step < end ? keys_.look_up(problem_.pages, step * C.tile_columns + key)
                      : core::UncheckedSlot{};
  }

  TILEWISE_INLINE void start_loading(Stage& stage, const core::UncheckedSlot& slot,
                                     bool is_needed) const {
    if (is_needed) {
      stage.start_loading(problem_, keys_, problem_.pages.checked(slot), member_);
    }
    ptx::commit_copy_group();
  }

  TILEWISE_INLINE void load_queries() {
    const core::Strided& q = problem_.q;
    const auto lane = static_cast<int>(ptx::fresh_lane());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowPlace at = place_of(rows_, half);
      const auto* row = q.at<const tile::Stored<C.query_type>>(at.batch, at.head, at.row);
      const int columns = rows_.exists[half] ? problem_.head_dim : 0;
      const auto element = [&](int column) -> core::u32 {
        return column < columns ? row[column * q.column_stride] : 0;
      };
#pragma unroll
      for (int pair = 0; pair < C.head_dim / 8; ++pair) {
        const int column =
            Stage::key_column(member_, pair / 2 * tile::kStep) + Keys::pair_column(lane, pair % 2);
        core::u32& both = queries_.pairs[2 * pair + half];
        if constexpr (kWidensQueries) {
          both = ptx::widen_float8_pair<kQueryType>(
              static_cast<core::u16>(element(column) | element(column + 1) << 8));
        } else if constexpr (C.whole_vectors) {
          both = column < columns ? *reinterpret_cast<const core::u32*>(row + column) : 0;
        } else {
          both = element(column) | element(column + 1) << 16;
        }
      }
    }
  }

  // Every warp adds the crew's scores in the same order, and so takes the same softmax.
  TILEWISE_INLINE void add_up(Scores& scores) const {
    constexpr int kFours = C.tile_columns / 8;
    const auto place = [&](int member, int four) -> float4& {
      return exchange_[(member * kFours + four) * 32 + ptx::lane()];
    };
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      const float* own = &scores.values[4 * four];
      place(member_, four) = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    scores.clear();
#pragma unroll
    for (int index = 0; index < C.warps * kFours; ++index) {
      const float4 part = place(index / kFours, index % kFours);
      float* sums = &scores.values[4 * (index % kFours)];
      sums[0] += part.x;
      sums[1] += part.y;
      sums[2] += part.z;
      sums[3] += part.w;
    }
  }

  TILEWISE_INLINE void attend(Stage& stage, int step, bool is_partial) {
    const int first_key = step * C.tile_columns;
    Scores scores;
    stage.keys().score(scores, queries_);
    if constexpr (C.is_crew) {
      add_up(scores);
    }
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
    stage.values().add_weighted(output_, weights);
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
            problem_, rows_, half, statistics[half], output_, reinterpret_cast<core::u8*>(stages_),
            member_ * C.value_dim);
      } else {
        write_partial_row(parameters_.partials, problem_.heads, slot, rows_, half, statistics[half],
                          output_, member_ * C.value_dim);
      }
    }
  }

  const DecodeParameters& parameters_;
  const core::AttentionProblem& problem_;
  Stage* stages_;
  float4* exchange_;
  const int member_;  // of the crew
  const tile::PagedKeys keys_;
  const tile::ThreadRows rows_;
  Variant variant_;
  tile::OnlineSoftmax softmax_;
  tile::RegisterTile<kQueryType, C.head_dim> queries_;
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

// While the kernel before still runs. It may yet change the lengths or the table, so what is read
// here is only a guess, and is read again.
template <DecodeConfig C, class Variant>
TILEWISE_INLINE void prefetch_first_part(const DecodeParameters& parameters,
                                         const ShareSchedule& schedule, core::u32 worker) {
  const core::AttentionProblem& problem = parameters.problem;
  const auto team = static_cast<int>(worker / problem.kv_heads);
  const auto kv_head = static_cast<int>(worker % problem.kv_heads);
  if (team < schedule.teams) {
    for_each_part_of_team<C.tile_columns, Jobs::First>(
        problem, parameters.routes, schedule, team, [&](const Job& job, const Part& part) {
          DecodePart<C, Variant>(parameters, nullptr, job, kv_head, ptx::warp()).prefetch(part);
        });
  }
}

template <DecodeConfig C, class Variant>
TILEWISE_INLINE void decode(const DecodeParameters& parameters) {
  static_assert(Variant::kBufferBytes == 0);
  extern __shared__ __align__(1024) core::u8 shared_memory[];
  constexpr int kWorkers = C.warps / C.crew();
  const int warp = ptx::warp();
  const core::AttentionProblem& problem = parameters.problem;

  ShareSchedule schedule = {.teams = parameters.schedule.teams,
                            .fewest_steps = parameters.schedule.fewest_steps,
                            .tile_queries = parameters.schedule.tile_queries,
                            .first_slot = parameters.schedule.first_slot};
  __builtin_assume(problem.batch.k_offsets.data == nullptr);
  __builtin_assume(!problem.band.top_left);
  if constexpr (C.plain) {
    assume_plain(parameters);
  }

  const core::u32 first_worker = blockIdx.x * kWorkers + (C.is_crew ? 0 : warp);
  if (ptx::kArchitecture >= 90 && parameters.division.idle_prefix_teams == nullptr) {
    prefetch_first_part<C, Variant>(parameters, schedule, first_worker);
  }
  ptx::wait_for_previous_kernel();
  if (parameters.division.idle_prefix_teams != nullptr) {
    schedule.idle_teams = divide_multiprocessors<C.tile_columns, kWorkers>(parameters, schedule);
  }
  if (parameters.claimed_items != nullptr && blockIdx.x == 0) {
    *parameters.claimed_items = 0;
    __threadfence();
  }
  ptx::allow_next_kernel();
  const core::u32 workers = (schedule.teams - schedule.idle_teams) * problem.kv_heads;
#pragma unroll 1
  for (core::u32 worker = first_worker; worker < workers; worker += gridDim.x * kWorkers) {
    const auto team = static_cast<int>(worker / problem.kv_heads);
    const auto kv_head = static_cast<int>(worker % problem.kv_heads);
    int cut_sequence = -1;
    for_each_part_of_team<C.tile_columns>(
        problem, parameters.routes, schedule, team, [&](const Job& job, const Part& part) {
          if (part.is_first && kv_head == 0) {
            list_parts(problem, parameters.partials, job, part);
          }
          cut_sequence = part.all.count > 0 ? job.batch : -1;
          DecodePart<C, Variant>(parameters, shared_memory, job, kv_head, warp).run(part);
        });
    if (parameters.partials.cut_sequences != nullptr && kv_head == 0) {
      parameters.partials.cut_sequences[team] = cut_sequence;
    }
  }
}

}  // namespace tilewise::kernels
