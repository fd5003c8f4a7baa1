// A consumer warpgroup: 64 query rows against one key tile after another.
//
// Each step starts Q K^T for one tile and P V for the tile before, and begins the softmax of the
// first while the second runs. The steps do not pause between work items: the last P V of one item
// runs beside the first Q K^T of the next.
#pragma once

#include "cuda/kernels/forward_results.cuh"
#include "cuda/kernels/sm90/forward_shared.cuh"
#include "cuda/tile/lazy_softmax.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, class Variant, class Shared>
class ForwardConsumer {
 public:
  TILEWISE_INLINE ForwardConsumer(const ForwardParameters& parameters, Shared& shared, int warp)
      : parameters_(parameters),
        problem_(parameters.problem),
        shared_(shared),
        warp_(warp),
        group_(warp / 4),
        slots_(shared.work.barriers),
        queries_(shared.q_barriers[warp / 4]),
        keys_(shared.k_barriers),
        values_(shared.v_barriers) {}

  TILEWISE_INLINE void run() {
    if (!begin_work(slots_)) {
      return;
    }
    if (group_ == C.warpgroups - 1) {
      pass_turn<C>(group_);
    }
    Scores scores;
    float shrink[2];
    keys_.wait_until_filled();
    start_scores(scores);
    const Visit<C.listed> first(parameters_.lists, step_);
    tile::await<0>(scores);
    start_weighing<kFirstEarly>(first, scores, shrink);
    finish_weighing<kFirstEarly>(scores);
    softmax_.lift_ceilings();
    output_.clear();

    while (true) {
      while (step_ < walk_.tiles.end) {
        if (step<kUsuallyEarly>(scores, shrink)) {
          output_.scale_rows(shrink);
        }
      }
      if constexpr (C.q_in_registers) {
        q_registers_.keep_until_here();
      }
      const tile::LazySoftmax finished = softmax_;
      auto next_slot = slots_;
      next_slot.advance();
      if (!begin_work(next_slot)) {
        start_output();
        tile::await<0>(output_);
        end_work(finished);
        return;
      }
      step<kFirstEarly>(scores, shrink);
      softmax_.lift_ceilings();
      end_work(finished);
      output_.clear();
    }
  }

 private:
  using Scores = tile::Accumulator<C.tile_columns>;
  static constexpr int kScores = 2 * Scores::kPerRow;
  // How many exponentials are taken while P V runs. The rest are rounded as they come, into the
  // registers that it frees. With narrow or wide heads, or a transform, none early is fastest.
  // Older compilers would serialise the products.
  static constexpr bool kOverlaps = !Variant::kTransformsScores && C.value_dim > 64 &&
                                    C.value_dim <= 128 && ptx::kCompiler >= 1208;
  static constexpr int kUsuallyEarly = Variant::kDropsWeights ? kScores
                                       : kOverlaps            ? kScores * 3 / 32 * 4
                                                              : 0;
  // An item's first tile spends that time on its maxima.
  static constexpr int kFirstEarly = Variant::kDropsWeights ? kScores : 0;
  // Three warpgroups have too few registers for what only the tiles at an edge need.
  static constexpr bool kKeepsVisible = C.warpgroups < 3 || C.takes_shares;
  static constexpr bool kScalesFirst = C.scales_first || Variant::kTransformsScores;

  template <int kEarly>
  TILEWISE_INLINE bool step(Scores& scores, float (&shrink)[2]) {
    output_.pin();
    weights_.pin();
    keys_.wait_until_filled();
    await_turn<C>(group_);
    start_scores(scores);
    start_output();
    pass_turn<C>(group_);
    const Visit<C.listed> visit(parameters_.lists, step_);
    tile::await<1>(scores);
    const bool shrinks = start_weighing<kEarly>(visit, scores, shrink);
    scores.pin();
    if constexpr (kEarly > 0) {
      softmax_.finish_exponentials();
    }
    tile::await<0>(output_);
    values_.release();
    finish_weighing<kEarly>(scores);
    return shrinks;
  }

  template <int kEarly>
  TILEWISE_INLINE void finish_weighing(Scores& scores) {
    softmax_.exponentiate<kEarly, kScores>(scores, scale());
    weights_.template round_from<Variant::kDropsWeights>(scores);
  }

  [[nodiscard]] TILEWISE_INLINE float scale() const {
    return kScalesFirst ? 1.0F : problem_.scale.narrow;
  }

  TILEWISE_INLINE void start_scores(Scores& scores) {
    if constexpr (C.q_in_registers) {
      tile::start_product_transposed(scores, q_registers_, shared_.k[keys_.stage()]);
    } else {
      tile::start_product_transposed(scores, shared_.q[group_], shared_.k[keys_.stage()]);
    }
  }

  TILEWISE_INLINE void start_output() {
    values_.wait_until_filled();
    tile::start_adding_product(output_, weights_, shared_.v[values_.stage()]);
  }

  // Turns the current tile's products into scores, and the first kEarly of them into weights. Moves
  // on to the next tile, and returns whether the output must shrink.
  template <int kEarly>
  TILEWISE_INLINE bool start_weighing(Visit<C.listed> visit, Scores& scores, float (&shrink)[2]) {
    const int first_key = visit.tile() * C.tile_columns;
    const bool is_last = ++step_ == walk_.tiles.end;
    keys_.release();
    if constexpr (!C.q_in_registers) {
      queries_.release_if(is_last);
    }
    if constexpr (kScalesFirst) {
      scores.scale_rows({problem_.scale.narrow, problem_.scale.narrow});
    }
    variant_.apply(problem_.features, operand_buffer(), scores, first_key, visit.is_masked());
    if (!is_last) {
      fetch_operands();
    }
    if (visit.is_partial(walk_)) {
      if constexpr (!kKeepsVisible) {
        find_visible(rows_of(*work_));
      }
      tile::hide_outside(scores, visible_, first_key);
    }
    if (visit.is_mixed()) {
      hide_unlisted<false>(scores, problem_.blocks, rows_of(*work_), first_key);
    }
    const bool shrinks = softmax_.measure(scores, scale(), shrink);
    softmax_.exponentiate<0, kEarly>(scores, scale());
    variant_.drop(problem_.features, scores, first_key);
    return shrinks;
  }

  TILEWISE_INLINE void find_visible(const tile::ThreadRows& rows) {
    visible_[0] = problem_.band.keys(rows.sequence, rows.index[0]);
    visible_[1] = problem_.band.keys(rows.sequence, rows.index[1]);
  }

  TILEWISE_INLINE void fetch_operands() {
    if constexpr (Variant::kBufferBytes > 0) {
      const Visit<C.listed> visit(parameters_.lists, step_);
      variant_.fetch(problem_.features, operand_buffer(), visit.tile() * C.tile_columns,
                     visit.is_masked());
    }
  }

  TILEWISE_INLINE bool begin_work(WorkCursor slot) {
    slot.wait_until_filled();
    const Work& work = shared_.work.slots[slot.stage()];
    if (ptx::any_lane(work.is_stop())) {
      return false;
    }
    walk_ = uniform_walk(work);
    work_ = &work;
    step_ = walk_.tiles.begin;
    softmax_ = {};
    tile::ThreadRows rows = rows_of(work);
    if (C.takes_shares && Variant::kHasParts && work.first_place >= 0) {
      align_with_members(problem_, work.first_place, rows);
    }
    if constexpr (kKeepsVisible) {
      find_visible(rows);
    }
    variant_.begin(problem_, rows);
    fetch_operands();

    queries_.wait_until_filled();
    if constexpr (C.q_in_registers) {
      q_registers_.load(shared_.q[group_]);
      q_registers_.pin();
      __syncwarp();
      queries_.release();
    }
    return true;
  }

  TILEWISE_INLINE void end_work(const tile::LazySoftmax& softmax) {
    const Work& work = shared_.work.slots[slots_.stage()];
    const tile::RowStatistics statistics[2] = {softmax.statistics(0), softmax.statistics(1)};
    const float maxima[2] = {softmax.greatest(0, scale()), softmax.greatest(1, scale())};
    write_rows<C, Variant>(parameters_, work, rows_of(work), statistics, output_,
                           shared_.per_warp[warp_], 0, maxima);
    __syncwarp();
    slots_.release();
  }

  [[nodiscard]] TILEWISE_INLINE tile::ThreadRows rows_of(const Work& work) const {
    return thread_rows(work, warp_, pack_of<C>(parameters_));
  }

  TILEWISE_INLINE core::u8* operand_buffer() { return shared_.per_warp[warp_] + C.scratch_bytes(); }

  const ForwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  Shared& shared_;
  const int warp_;  // among the consumers
  const int group_;
  WorkCursor slots_;  // at the oldest work that is not yet written
  tile::Cursor<1> queries_;
  tile::Cursor<C.stages> keys_;
  tile::Cursor<C.stages> values_;

  core::TileWalk walk_;
  const Work* work_ = nullptr;
  int step_ = 0;
  core::Range visible_[2];
  Variant variant_;
  tile::LazySoftmax softmax_;
  tile::RegisterTile<C.type, C.head_dim> q_registers_;
  tile::RegisterTile<C.type, C.tile_columns> weights_;
  tile::Accumulator<C.value_dim> output_;
};

}  // namespace tilewise::kernels::sm90
