// A consumer warpgroup: 64 query rows against one key tile after another.
//
// Each step starts Q K^T for one tile and P V for the tile before, and begins the softmax of the
// first while the second runs. The steps do not pause between work items: the last P V of one item
// runs beside the first Q K^T of the next.
#pragma once

#include "cuda/kernels/forward_results.cuh"
#include "cuda/kernels/sm90/forward_shared.cuh"
#include "cuda/tile/lazy_softmax.cuh"
#include "cuda/tile/tma_store.cuh"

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
    if (group_ == C.warpgroups - 1) {
      pass_turn<C>(group_);
    }
    do {
      if (begin_work(slots_)) {
        attend();
      }
    } while (kSitsOut && sit_out());
    if constexpr (C.staged_panels > 0) {
      ptx::wait_for_bulk_reads();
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
  // Of two, the other would be no faster for it.
  static constexpr bool kSitsOut = C.warpgroups == 3;
  static constexpr bool kScalesFirst = C.scales_first || Variant::kTransformsScores;

  // Takes the item that has begun, and those after it for as long as they have rows here.
  TILEWISE_INLINE void attend() {
    const auto nothing = [](const auto&...) {};
    Scores scores;
    keys_.wait_until_filled();
    await_turn<C>(group_);
    start_scores(scores);
    pass_turn<C>(group_);
    const Visit<C.listed> first(parameters_.lists, step_);
    tile::await<0>(scores);
    weigh<kFirstEarly>(first, scores, nothing, nothing);

    while (true) {
      softmax_.lift_ceilings();
      output_.clear();
      while (step_ < walk_.tiles.end) {
        step(scores);
      }
      if constexpr (C.q_in_registers) {
        q_registers_.keep_until_here();
      }
      const tile::LazySoftmax finished = softmax_;
      const auto finish_item = [&] {
        finish_output();
        end_work(finished);
      };
      auto next_slot = slots_;
      next_slot.advance();
      if (!begin_work(next_slot)) {
        start_output();
        finish_item();
        return;
      }
      weigh<kFirstEarly>(multiply(scores), scores, nothing, finish_item);
    }
  }

  // Lets an item pass that has no rows for this warpgroup. False if no work is left.
  TILEWISE_INLINE bool sit_out() {
    const Work& work = shared_.work.slots[slots_.stage()];
    if (ptx::any_lane(work.is_stop())) {
      return false;
    }
    queries_.wait_until_filled();
    queries_.release();
#pragma unroll 1
    for (int steps = ptx::uniform(work.walk.tiles.size()); steps > 0; --steps) {
      keys_.wait_until_filled();
      keys_.release();
      await_turn<C>(group_);
      pass_turn<C>(group_);
      values_.wait_until_filled();
      values_.release();
    }
    slots_.release();
    return true;
  }

  TILEWISE_INLINE void step(Scores& scores) {
    const Visit<C.listed> visit = multiply(scores);
    const auto finish = [&] { finish_output(); };
    if constexpr (kUsuallyEarly == 0) {
      const auto shrink = [&](const float(&factors)[2]) {
        tile::await<0>(output_);
        output_.scale_rows(factors);
        output_.pin();
      };
      weigh<0>(visit, scores, shrink, finish);
    } else {
      // That wait would hold up the early exponentials.
      bool shrinks = false;
      float kept[2];
      const auto shrink_later = [&](const float(&factors)[2]) {
        shrinks = true;
        kept[0] = factors[0];
        kept[1] = factors[1];
      };
      weigh<kUsuallyEarly>(visit, scores, shrink_later, finish);
      if (shrinks) {
        output_.scale_rows(kept);
      }
    }
  }

  // Starts both products, and waits for the first.
  TILEWISE_INLINE Visit<C.listed> multiply(Scores& scores) {
    output_.pin();
    weights_.pin();
    keys_.wait_until_filled();
    await_turn<C>(group_);
    start_scores(scores);
    start_output();
    pass_turn<C>(group_);
    const Visit<C.listed> visit(parameters_.lists, step_);
    tile::await<1>(scores);
    return visit;
  }

  // Turns products into weights. After the first kEarly, `finish` must free the last tile's.
  template <int kEarly, class Shrink, class Finish>
  TILEWISE_INLINE void weigh(Visit<C.listed> visit, Scores& scores, const Shrink& shrink,
                             const Finish& finish) {
    make_scores(visit, scores);
    softmax_.measure(scores, scale(), shrink);
    softmax_.exponentiate<0, kEarly>(scores, scale());
    variant_.drop(problem_.features, scores, visit.tile() * C.tile_columns);
    scores.pin();
    if constexpr (kEarly > 0) {
      softmax_.finish_exponentials();
    }
    finish();
    softmax_.exponentiate<kEarly, kScores>(scores, scale());
    weights_.template round_from<Variant::kDropsWeights>(scores);
  }

  TILEWISE_INLINE void finish_output() {
    tile::await<0>(output_);
    values_.release();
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

  // Turns the current tile's products into scores, and moves on to the next tile.
  TILEWISE_INLINE void make_scores(Visit<C.listed> visit, Scores& scores) {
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

  // False if the slot has no rows for this warpgroup to take.
  TILEWISE_INLINE bool begin_work(WorkCursor slot) {
    slot.wait_until_filled();
    const Work& work = shared_.work.slots[slot.stage()];
    if (ptx::any_lane(kSitsOut ? work.first_row + group_ * tile::kWarpgroupRows >= work.rows
                               : work.is_stop())) {
      return false;
    }
    work_ = &work;
    walk_ = uniform_walk(work);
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
    if constexpr (C.staged_panels > 0) {
      const int first = work.first_row + warp_ * tile::kWarpRows;
      const auto store = [&] {
        tile::store_through<C.out_type, C.staged_panels>(
            shared_.scratch(warp_), output_, &parameters_.out_map, problem_.out,
            {work.batch, work.head, work.sequence.q_start + first,
             min(work.rows - first, tile::kWarpRows)});
      };
      write_rows_by<C, Variant>(store, problem_, rows_of(work), statistics, maxima, output_);
    } else {
      write_rows<C, Variant>(parameters_, work, rows_of(work), statistics, output_,
                             shared_.scratch(warp_), 0, maxima);
    }
    __syncwarp();
    slots_.release();
  }

  [[nodiscard]] TILEWISE_INLINE tile::ThreadRows rows_of(const Work& work) const {
    return thread_rows(work, warp_, pack_of<C>(parameters_));
  }

  TILEWISE_INLINE core::u8* operand_buffer() { return shared_.operands(warp_); }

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
