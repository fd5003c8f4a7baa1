// The gradient hooks of core::Features as function pointers, so that no main loop names a part.
#pragma once

#include "cpu/kernel/backward/scratch.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Adds to one of BackwardCall::part_sums.
template <class Scalar>
class PartSums {
 public:
  PartSums(const core::Strided& sums, const HookContext<Scalar>& context)
      : sums_(sums), context_(context) {}

  void add_to_row(RowPlace place, double share) const {
    *sums_.at<double>(context_.batch, place.head, context_.sequence.q_start + place.query) += share;
  }

  [[gnu::noinline]] void add(const ScoreTile<Scalar>& shares) const {
    const Panel<Scalar>& panel = shares.panel;
    for (int first = 0; first < panel.rows; first += kLanes<Scalar>) {
      const Range rows{first, lesser(first + kLanes<Scalar>, panel.rows)};
      sums_.column_stride == 0 ? add_over_keys(shares, rows) : add_by_key(shares, rows);
    }
  }

 private:
  void add_over_keys(const ScoreTile<Scalar>& shares, Range rows) const {
    using Doubles = Vector<double, kLanes<Scalar>>;
    Doubles sum{};
    for (int key = 0; key < shares.keys; ++key) {
      sum += __builtin_convertvector(load(shares.scores + key * shares.panel.width + rows.begin),
                                     Doubles);
    }
    for (int row = rows.begin; row < rows.end; ++row) {
      add_to_row(shares.panel.places[row], sum[row - rows.begin]);
    }
  }

  void add_by_key(const ScoreTile<Scalar>& shares, Range rows) const {
    const core::Sequence& sequence = context_.sequence;
    const auto sums_of = [&](int row) {
      const RowPlace place = shares.panel.places[row];
      return sums_.at<Scalar>(context_.batch, place.head, sequence.q_start + place.query,
                              sequence.k_start + shares.first_key);
    };
    const int stride = round_up(shares.keys, kLanes<Scalar>);
    const int keys = lesser(shares.keys, sequence.keys - shares.first_key);
    Scalar* from = context_.staging;
    transpose(shares.scores + rows.begin, shares.panel.width, stride, kLanes<Scalar>, from, stride);
    for (int row = rows.begin; row < rows.end; ++row, from += stride) {
      // Rows with the same destination are summed first, which keeps a long sum accurate.
      const bool joins_next = row + 1 < rows.end && sums_of(row + 1) == sums_of(row);
      add_exactly(from, keys, joins_next ? from + stride : sums_of(row));
    }
  }

  // What lies past `count` may be another task's.
  static void add_exactly(const Scalar* from, int count, Scalar* to) {
    int at = 0;
    for (; at + kLanes<Scalar> <= count; at += kLanes<Scalar>) {
      store(to + at, load(to + at) + load(from + at));
    }
    for (; at < count; ++at) {
      to[at] += from[at];
    }
  }

  const core::Strided& sums_;
  const HookContext<Scalar>& context_;
};

// What one part saw of a score tile on the way forward.
template <class Scalar>
struct PartInputs {
  const HookContext<Scalar>& context;
  Scalar* scores;
  Scalar* operand;
  const Scalar* row_terms;
};

template <class Scalar, class Part>
struct GradientHooks {
  using M = Math<Scalar>;
  static constexpr bool kHasShares =
      core::HasRowTermGradient<Part, M> || core::HasOperandGradient<Part, M>;

  // Each score's share of the gradient of the part's own tensor.
  static void find_shares(const void* erased, const PartInputs<Scalar>& inputs,
                          const ScoreTile<Scalar>& gradients, Scalar* shares) {
    const Part part = *static_cast<const Part*>(erased);
    const Scalar* const from = gradients.scores;
    for_each_cell(inputs, gradients, [&](int at, const core::Cell<M>& cell) {
      if constexpr (core::HasOperandGradient<Part, M>) {
        store(shares + at, part.operand_gradient(load(from + at), cell));
      } else {
        store(shares + at, part.row_term_gradient(load(from + at), cell));
      }
    });
  }

  static void pass_back(const void* erased, const PartInputs<Scalar>& inputs,
                        const ScoreTile<Scalar>& gradients) {
    const Part part = *static_cast<const Part*>(erased);
    Scalar* const to = gradients.scores;
    const Scalar* const scores = inputs.scores;
    for_each_cell(inputs, gradients, [&](int at, const core::Cell<M>& cell) {
      store(to + at, part.score_gradient(load(to + at), load(scores + at), cell));
    });
  }

 private:
  template <class Visitor>
  TILEWISE_INLINE static void for_each_cell(const PartInputs<Scalar>& inputs,
                                            const ScoreTile<Scalar>& tile, const Visitor& visit) {
    const int stride = tile.panel.width;
    const int size = tile.keys * stride;
    for (int lane = 0; lane < stride; lane += kLanes<Scalar>) {
      core::Cell<M> cell{-tile.relative(tile.panel.diagonal + lane), {}, {}};
      if constexpr (core::HasRowTerm<Part, M>) {
        cell.row_term = load(inputs.row_terms + lane);
      }
      for (int at = lane; at < size; at += stride, cell.distance += 1) {
        if constexpr (core::HasOperand<Part>) {
          cell.operand = load(inputs.operand + at);
        }
        visit(at, cell);
      }
    }
  }
};

template <class Scalar>
void pass_back_through_user(const void* erased, const PartInputs<Scalar>& inputs,
                            const ScoreTile<Scalar>& gradients) {
  const auto& part = *static_cast<const core::UserVariant*>(erased);
  PartHooks<Scalar, core::UserVariant>::call(
      part.adds_gradients ? &UserHooks::pass_back_and_add : &UserHooks::pass_back, part,
      inputs.context, gradients, inputs.scores);
}

// Parts are counted as in Variant, whose RowTerms it reads.
template <class Scalar>
class BackwardVariant {
 public:
  BackwardVariant(const BackwardCall& call, const BackwardScratch<Scalar>& scratch, int batch)
      : scratch_(scratch),
        context_{batch, call.problem.forward.batch.sequence(batch), nullptr, scratch.staging} {
    call.problem.forward.features.for_each_enabled([&]<class Part>(const Part& part) {
      using M = Math<Scalar>;
      Hooks& hooks = parts_[count_++];
      hooks.part = &part;
      hooks.sums = &call.part_sums.template of<Part>();
      const bool wanted = hooks.sums->data != nullptr;
      hooks.transform = transform_hook<Scalar, Part>();
      if constexpr (core::HasScoreGradient<Part, M>) {
        hooks.pass_back = &GradientHooks<Scalar, Part>::pass_back;
      }
      if constexpr (std::is_same_v<Part, core::UserVariant>) {
        hooks.pass_back = part.transforms ? &pass_back_through_user<Scalar> : nullptr;
        needs_score_gradients_ = needs_score_gradients_ || part.adds_gradients;
      }
      if constexpr (GradientHooks<Scalar, Part>::kHasShares) {
        hooks.find_shares = wanted ? &GradientHooks<Scalar, Part>::find_shares : nullptr;
        needs_score_gradients_ = needs_score_gradients_ || wanted;
      }
      if constexpr (core::HasExtraLogit<Part, M>) {
        hooks.extra_logit = wanted ? &PartHooks<Scalar, Part>::extra_logit : nullptr;
      }
      needs_deltas_ = needs_deltas_ || wanted;
      passes_back_ = passes_back_ || hooks.pass_back != nullptr || hooks.find_shares != nullptr;
    });
  }

  [[nodiscard]] bool needs_score_gradients() const { return needs_score_gradients_; }
  [[nodiscard]] bool needs_deltas() const { return needs_deltas_; }
  // Whether pass_back() does anything.
  [[nodiscard]] bool passes_back() const { return passes_back_; }

  // Like Variant::transform, but keeps what pass_back needs.
  void transform(const ScoreTile<Scalar>& tile, const RowTerms<Scalar>& terms, bool masked) const {
    for (int index = 0; index < count_; ++index) {
      const Hooks& hooks = parts_[index];
      const PartInputs<Scalar> inputs = inputs_of(index, terms);
      if (hooks.pass_back != nullptr) {
        __builtin_memcpy(inputs.scores, tile.scores, sizeof(Scalar) * tile.keys * tile.panel.width);
      }
      if (hooks.transform != nullptr) {
        hooks.transform(
            hooks.part,
            {context_.batch, context_.sequence, inputs.operand, context_.staging, masked}, tile,
            inputs.row_terms);
      }
    }
  }

  // From the gradients of transformed scores to those of the product, and of the parts' tensors.
  void pass_back(const ScoreTile<Scalar>& gradients, const RowTerms<Scalar>& terms,
                 Scalar* spare) const {
    for (int index = count_ - 1; index >= 0; --index) {
      const Hooks& hooks = parts_[index];
      if (hooks.find_shares != nullptr) {
        hooks.find_shares(hooks.part, inputs_of(index, terms), gradients, spare);
        PartSums(*hooks.sums, context_)
            .add({gradients.panel, spare, gradients.first_key, gradients.keys});
      }
      if (hooks.pass_back != nullptr) {
        hooks.pass_back(hooks.part, inputs_of(index, terms), gradients);
      }
    }
  }

  // An extra logit is a key whose value is zero.
  void add_extra_logit_gradients(const Panel<Scalar>& panel,
                                 const SavedSoftmax<Scalar>& softmax) const {
    for (int index = 0; index < count_; ++index) {
      const Hooks& hooks = parts_[index];
      for (int row = 0; hooks.extra_logit != nullptr && row < panel.rows; ++row) {
        const double logit = hooks.extra_logit(hooks.part, context_.batch, panel.places[row].head);
        const double weight =
            Math<double>::exp(logit - softmax.max[row]) * softmax.inverse_sum[row];
        PartSums(*hooks.sums, context_).add_to_row(panel.places[row], -weight * softmax.delta[row]);
      }
    }
  }

 private:
  struct Hooks {
    const void* part = nullptr;
    const core::Strided* sums = nullptr;
    TransformHook<Scalar> transform = nullptr;
    void (*find_shares)(const void* part, const PartInputs<Scalar>&, const ScoreTile<Scalar>&,
                        Scalar* shares) = nullptr;
    void (*pass_back)(const void* part, const PartInputs<Scalar>&,
                      const ScoreTile<Scalar>&) = nullptr;
    Scalar (*extra_logit)(const void* part, int batch, int head) = nullptr;
  };

  [[nodiscard]] PartInputs<Scalar> inputs_of(int index, const RowTerms<Scalar>& terms) const {
    Scalar* const tiles = scratch_.part_tiles + 2 * index * scratch_.tile_size;
    return {context_, tiles, tiles + scratch_.tile_size, terms.of_part[index]};
  }

  const BackwardScratch<Scalar>& scratch_;
  HookContext<Scalar> context_;
  Hooks parts_[kMaxParts];
  int count_ = 0;
  bool needs_score_gradients_ = false;
  bool needs_deltas_ = false;
  bool passes_back_ = false;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
