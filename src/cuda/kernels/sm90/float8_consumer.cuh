// A consumer warpgroup for FP8: 64 query rows against one key tile after another.
//
// Tensor cores keep only about 14 bits of an FP8 sum, so each tile's P V starts from zero and is
// added to the output in FP32. It is taken a chunk of columns at a time, in the registers that the
// scores have just left. One warpgroup's softmax falls under the others' products.
#pragma once

#include "cuda/kernels/forward_results.cuh"
#include "cuda/kernels/sm90/forward_shared.cuh"
#include "cuda/tile/float8_softmax.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, class Variant, class Shared>
class Float8Consumer {
 public:
  TILEWISE_INLINE Float8Consumer(const ForwardParameters& parameters, Shared& shared, int warp)
      : parameters_(parameters),
        problem_(parameters.problem),
        shared_(shared),
        warp_(warp),
        group_(warp / 4),
        queries_(shared.q_barriers[warp / 4]),
        keys_(shared.k_barriers),
        values_(shared.transposed_barriers) {}

  TILEWISE_INLINE void run() {
    if (group_ == C.warpgroups - 1) {
      pass_turn<C>(group_);
    }
    for_each_announced(shared_.work, [&](const Work& work) {
      begin_work(work);
#pragma unroll 1
      for (int index = walk_.tiles.begin; index < walk_.tiles.end; ++index) {
        step(work, index);
      }
      write_rows<C, Variant>(parameters_, work, thread_rows(work, warp_, pack_of<C>(parameters_)),
                             {softmax_.statistics(0), softmax_.statistics(1)}, output_,
                             shared_.scratch(warp_));
    });
  }

 private:
  using Scores = tile::Accumulator<C.tile_columns>;
  using Weights = tile::Float8Weights<C.tile_columns>;
  using Chunk = tile::Accumulator<C.chunk_columns>;

  TILEWISE_INLINE void begin_work(const Work& work) {
    walk_ = uniform_walk(work);
    const tile::ThreadRows rows = thread_rows(work, warp_, pack_of<C>(parameters_));
    const BlockScales& blocks = parameters_.block_scales;
    // A sequence of no keys still walks one tile, which has no scales.
    has_block_scales_ = blocks.queries != nullptr && ptx::any_lane(work.sequence.keys > 0);
    first_block_ = ptx::uniform(blocks.first_of<Side::Keys>(problem_, work, work.head));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = rows.head[half];
      row_scales_[half] = problem_.scale.narrow * head_scale<core::QueryScale>(work.batch, head) *
                          head_scale<core::KeyScale>(work.batch, head);
      if (has_block_scales_) {
        row_scales_[half] *= blocks.queries[blocks.first_of<Side::Queries>(problem_, work, head) +
                                            rows.index[half] / BlockScales::kRows];
      }
    }
    has_odd_scale_ = ptx::any_lane(!is_usual(row_scales_[0]) || !is_usual(row_scales_[1]));
    variant_.begin(problem_, aligned_rows(work));
    fetch_operands(walk_.tiles.begin);
    softmax_ = {};
    output_.clear();
    queries_.wait_until_filled();
  }

  TILEWISE_INLINE void fetch_operands(int index) {
    if constexpr (Variant::kBufferBytes > 0) {
      const Visit<C.listed> visit(parameters_.lists, index);
      variant_.fetch(problem_.features, operand_buffer(), visit.tile() * C.tile_columns,
                     visit.is_masked());
    }
  }

  [[nodiscard]] TILEWISE_INLINE tile::ThreadRows aligned_rows(const Work& work) const {
    tile::ThreadRows rows = thread_rows(work, warp_, pack_of<C>(parameters_));
    if (C.takes_shares && Variant::kHasParts && work.first_place >= 0) {
      align_with_members(problem_, work.first_place, rows);
    }
    return rows;
  }

  template <class Part>
  [[nodiscard]] TILEWISE_INLINE float head_scale(int batch, int head) const {
    const Part& part = problem_.features.get<Part>();
    return part.enabled() ? part.template of_query_head<tile::Math>(batch, head) : 1;
  }

  // Of K and of V.
  [[nodiscard]] TILEWISE_INLINE float2 block_scales_of(int tile) const {
    const auto* pairs = reinterpret_cast<const float2*>(parameters_.block_scales.keys_and_values);
    const core::u32 block =
        first_block_ + static_cast<core::u32>(tile) / (BlockScales::kRows / C.tile_columns);
    return has_block_scales_ ? __ldg(pairs + block) : float2{1, 1};
  }

  TILEWISE_INLINE void step(const Work& work, int index) {
    const Visit<C.listed> visit(parameters_.lists, index);
    const float2 block_scales = block_scales_of(visit.tile());
    Scores scores;
    keys_.wait_until_filled();
    tile::start_product_transposed(scores, shared_.q[group_], shared_.k[keys_.stage()]);
    if constexpr (!C.takes_turns) {
      values_.wait_until_filled();
    }
    tile::await<0>(scores);
    keys_.release();
    queries_.release_if(index + 1 == walk_.tiles.end);

    float scale[2];
    transform(work, scores, scale, block_scales.x, visit, index);
    const float max[2] = {tile::row_max(scores, 0) * scale[0], tile::row_max(scores, 1) * scale[1]};
    // Branches follow the first barrier and precede the second, so exp2 stays between them.
    await_turn<C>(group_);
    const tile::Float8Softmax::Terms terms = softmax_.measure(
        scores, scale, max, [&](const float(&factors)[2]) { output_.scale_rows(factors); });
    softmax_.exponentiate(scores, scale, terms);
    variant_.drop(problem_.features, scores, visit.tile() * C.tile_columns);
    Weights weights;
    weights.template round_from<Variant::kDropsWeights>(scores);
    softmax_.finish_sums_before(weights.words[C.tile_columns / 8 - 1]);
    if constexpr (C.takes_turns) {
      values_.wait_until_filled();
    }
    pass_turn<C>(group_);
    add_values(weights, {terms.worth[0] * block_scales.y, terms.worth[1] * block_scales.y});
  }

  TILEWISE_INLINE static bool is_usual(float scale) { return scale > 0x1p-60F && scale < 0x1p60F; }

  // Gives the scale that is left to fold into exp2: all of it, unless a hook needs scaled scores or
  // it is an odd one.
  TILEWISE_INLINE void transform(const Work& work, Scores& scores, float (&scale)[2],
                                 float block_scale, Visit<C.listed> visit, int index) {
    const int first_key = visit.tile() * C.tile_columns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Below this, every weight is 1 anyway. At 0, a hidden score would become NaN.
      scale[half] = fmaxf(row_scales_[half] * block_scale, 0x1p-100F);
    }
    const auto scale_first = [&] {
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool folds = !Variant::kTransformsScores && is_usual(row_scales_[half]);
        factors[half] = folds ? 1 : row_scales_[half] * block_scale;
        scale[half] = folds ? scale[half] : 1;
      }
      scores.scale_rows(factors);
    };
    if (Variant::kTransformsScores || (Variant::kHidesKeys && has_odd_scale_)) {
      scale_first();
    }
    variant_.apply(problem_.features, operand_buffer(), scores, first_key, visit.is_masked());
    if (index + 1 < walk_.tiles.end) {
      fetch_operands(index + 1);
    }
    const bool is_unscaled = !Variant::kTransformsScores && !Variant::kHidesKeys && has_odd_scale_;
    if (__builtin_expect(visit.is_partial(walk_) || visit.is_mixed() || is_unscaled, false)) {
      if (is_unscaled) {
        scale_first();
      }
      const tile::ThreadRows rows = aligned_rows(work);
      tile::hide_outside(scores,
                         {problem_.band.keys(rows.sequence, rows.index[0]),
                          problem_.band.keys(rows.sequence, rows.index[1])},
                         first_key);
      if (visit.is_mixed()) {
        hide_unlisted<false>(scores, problem_.blocks, rows, first_key);
      }
    }
  }

  // One chunk is added while the next one's product runs.
  TILEWISE_INLINE void add_values(const Weights& weights, const float (&worth)[2]) {
    constexpr int kChunks = C.value_dim / C.chunk_columns;
    Chunk chunks[2];
    const auto start = [&](int chunk) {
      tile::start_product_transposed(chunks[chunk % 2], weights,
                                     shared_.transposed[values_.stage()], chunk * C.chunk_columns);
    };
    start(0);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk + 1 < kChunks) {
        start(chunk + 1);
        tile::await<1>(chunks[chunk % 2]);
      } else {
        tile::await<0>(chunks[chunk % 2]);
        values_.release();
      }
      chunks[chunk % 2].for_each([&](float product, int half, int element) {
        float& sum = output_.at(half, chunk * Chunk::kPerRow + element);
        sum = fmaf(product, worth[half], sum);
        ptx::pin(sum);
      });
    }
  }

  TILEWISE_INLINE core::u8* operand_buffer() { return shared_.operands(warp_); }

  const ForwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  Shared& shared_;
  const int warp_;  // among the consumers
  const int group_;
  tile::Cursor<1> queries_;
  tile::Cursor<C.stages> keys_;
  tile::Cursor<C.kTransposedStages> values_;

  core::TileWalk walk_;
  bool has_block_scales_ = false;
  bool has_odd_scale_ = false;
  core::u32 first_block_ = 0;
  float row_scales_[2];
  Variant variant_;
  tile::Float8Softmax softmax_;
  tile::Accumulator<C.value_dim> output_;
};

}  // namespace tilewise::kernels::sm90
