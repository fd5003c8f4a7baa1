// Turns the parts of core::Features into function pointers, so that no main loop names one.
#pragma once

#include "cpu/kernel/operand.hpp"
#include "cpu/kernel/random.hpp"
#include "cpu/kernel/softmax.hpp"
#include "cpu/user/tile.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class List>
inline constexpr int kPartCount = 0;

template <class... Parts>
inline constexpr int kPartCount<core::PartList<Parts...>> = sizeof...(Parts);

inline constexpr int kMaxParts = kPartCount<core::Features>;

// By part, and by lane of a panel's line.
template <class Scalar>
struct alignas(kCacheLine) RowTerms {
  Scalar of_part[kMaxParts][kPanelRows<Scalar>];
  RandomStreams streams[kMaxParts];
};

// What hooks need besides the scores.
template <class Scalar>
struct HookContext {
  int batch;
  core::Sequence sequence;
  Scalar* operand;  // scratch: a score tile, and kColumnStep more keys if a part has `new_keys`
  Scalar* staging;
  bool masked = true;  // or else no part hides any of the tile
};

// Loads the operand for those of the tile's keys that are `covered`, and returns where their scores
// lie. Elsewhere the operand keeps stale values. `first_column` is that of the first covered key.
template <class Scalar>
Range read_operand(const core::Strided& operand, Range covered, int first_column,
                   const HookContext<Scalar>& context, const ScoreTile<Scalar>& tile) {
  const Range keys{greater(covered.begin, tile.first_key),
                   lesser(lesser(covered.end, context.sequence.keys), tile.first_key + tile.keys)};
  if (keys.size() == 0) {
    return {};
  }
  const PanelRows<Scalar> rows(operand, tile.panel, first_column + (keys.begin - covered.begin));
  const int begin = (keys.begin - tile.first_key) * tile.panel.width;
  read_transposed(rows.list(keys.size()), context.staging, context.operand + begin);
  return {begin, begin + keys.size() * tile.panel.width};
}

// Of the vector of scores that starts `at`: `changed` in the lanes that are `covered`.
template <class Scalar>
TILEWISE_INLINE Vector<Scalar> where_covered(Range covered, int at, Vector<Scalar> changed,
                                             Vector<Scalar> unchanged) {
  const Vector<Scalar> place = lane_numbers<Scalar>() + static_cast<Scalar>(at - covered.begin);
  const Vector<Scalar> from_begin = place < 0 ? unchanged : changed;
  return place < static_cast<Scalar>(covered.size()) ? from_begin : unchanged;
}

template <class Scalar, class Part>
struct PartHooks {
  using M = Math<Scalar>;

  static Scalar row_term(const void* part, int batch, int head) {
    return static_cast<const Part*>(part)->template row_term<M>(batch, head);
  }

  static Scalar extra_logit(const void* part, int batch, int head) {
    return static_cast<const Part*>(part)->template extra_logit<M>(batch, head);
  }

  static Scalar value_scale(const void* part, int batch, int head) {
    return static_cast<const Part*>(part)->template value_scale<M>(batch, head);
  }

  static void find_streams(const void* part, int batch, const Panel<Scalar>& panel,
                           RandomStreams& streams) {
    core::RandomStream stream{};
    for (int lane = 0; lane < panel.line_size; ++lane) {
      const int head = panel.places[lane].head;
      if (lane == 0 || head != panel.places[lane - 1].head) {
        stream = static_cast<const Part*>(part)->random_stream(batch, head);
      }
      streams.key[lane] = stream.key;
      streams.offset[lane] = stream.offset;
    }
  }

  static void drop(const void* erased, const ScoreTile<Scalar>& weights,
                   const RandomStreams& streams) {
    const Part& part = *static_cast<const Part*>(erased);
    drop_at_random(weights, streams, part.threshold, part.gain.template as<Scalar>());
  }

  TILEWISE_INLINE static Vector<Scalar> transformed(const Part& part, const core::Cell<M>& cell,
                                                    Vector<Scalar> score) {
    if constexpr (core::TransformsScores<Part, M>) {
      score = part.score(score, cell);
    }
    if constexpr (core::HidesKeys<Part, M>) {
      score = part.visible(cell) ? score : splat(-M::kInfinity);
    }
    return score;
  }

  static bool transform(const void* erased, const HookContext<Scalar>& context,
                        const ScoreTile<Scalar>& tile, const Scalar* row_terms) {
    if (!core::TransformsScores<Part, M> && !context.masked) {
      return false;
    }
    const Part part = *static_cast<const Part*>(erased);
    [[maybe_unused]] Range covered;
    if constexpr (core::CoversNewKeys<Part>) {
      const int first = tile.panel.diagonal[0] - tile.panel.places[0].query;
      covered = read_operand(part.operand, {first, first + part.new_keys}, 0, context, tile);
      if (covered.size() == 0) {
        return false;
      }
    } else if constexpr (core::HasOperand<Part>) {  // the band hides what is past the sequence
      read_operand(part.operand, {0, context.sequence.keys}, context.sequence.k_start, context,
                   tile);
    }
    Scalar* const scores = tile.scores;
    const Scalar* const operand = context.operand;
    const int stride = tile.panel.line_size;
    const int size = tile.keys * tile.panel.width;
    const auto step = static_cast<Scalar>(tile.panel.keys_per_line);
    for (int lane = 0; lane < stride; lane += kLanes<Scalar>) {
      core::Cell<M> cell{-tile.relative(tile.panel.diagonal + lane), {}, {}};
      if constexpr (core::HasRowTerm<Part, M>) {
        cell.row_term = load(row_terms + lane);
      }
      for (int at = lane; at < size; at += stride, cell.distance += step) {
        if constexpr (core::HasOperand<Part>) {
          cell.operand = load(operand + at);
        }
        Vector<Scalar> score = transformed(part, cell, load(scores + at));
        if constexpr (core::CoversNewKeys<Part>) {
          score = where_covered<Scalar>(covered, at, score, load(scores + at));
        }
        store(scores + at, score);
      }
    }
    return true;
  }
};

template <class Scalar>
struct PartHooks<Scalar, core::UserVariant> {
  static bool transform(const void* erased, const HookContext<Scalar>& context,
                        const ScoreTile<Scalar>& tile, const Scalar* /*row_terms*/) {
    const auto& part = *static_cast<const core::UserVariant*>(erased);
    const bool hides = part.hides && context.masked;
    if (part.transforms) {
      call(&UserHooks::transform, part, context, tile);
    }
    if (hides) {
      call(&UserHooks::hide, part, context, tile);
    }
    return part.transforms || hides;
  }

  // The panel is a wide one.
  static void call(void (*UserHooks::*hook)(const UserTile&), const core::UserVariant& part,
                   const HookContext<Scalar>& context, const ScoreTile<Scalar>& tile,
                   const Scalar* scores = nullptr) {
    const Panel<Scalar>& panel = tile.panel;
    int heads[kPanelRows<Scalar>];
    int queries[kPanelRows<Scalar>];
    for (int row = 0; row < panel.width; ++row) {
      heads[row] = panel.places[row].head;
      queries[row] = panel.places[row].query;
    }
    (static_cast<const UserHooks*>(part.cpu_hooks)->*hook)(
        {part.words, tile.scores, scores, heads, queries, context.batch, panel.rows, panel.width,
         tile.first_key, tile.keys, context.sequence.keys - 1});
  }
};

// Whether it changed anything.
template <class Scalar>
using TransformHook = bool (*)(const void* part, const HookContext<Scalar>&,
                               const ScoreTile<Scalar>&, const Scalar* row_terms);

template <class Scalar, class Part>
constexpr TransformHook<Scalar> transform_hook() {
  if constexpr (core::TransformsScores<Part, Math<Scalar>> || core::HidesKeys<Part, Math<Scalar>> ||
                std::is_same_v<Part, core::UserVariant>) {
    return &PartHooks<Scalar, Part>::transform;
  } else {
    return nullptr;
  }
}

template <class Scalar>
class Variant {
 public:
  explicit Variant(const core::Features& features) {
    features.for_each_enabled([this]<class Part>(const Part& part) {
      using M = Math<Scalar>;
      Hooks& hooks = parts_[count_++];
      hooks.part = &part;
      hooks.transform = transform_hook<Scalar, Part>();
      if constexpr (core::HasRowTerm<Part, M>) {
        hooks.row_term = &PartHooks<Scalar, Part>::row_term;
      }
      if constexpr (core::HasExtraLogit<Part, M>) {
        hooks.extra_logit = &PartHooks<Scalar, Part>::extra_logit;
      }
      if constexpr (core::ScalesValues<Part, M>) {
        hooks.value_scale = &PartHooks<Scalar, Part>::value_scale;
      }
      if constexpr (core::DropsWeights<Part>) {
        hooks.find_streams = &PartHooks<Scalar, Part>::find_streams;
        hooks.drop = &PartHooks<Scalar, Part>::drop;
        drops_weights_ = true;
      }
    });
  }

  [[nodiscard]] bool drops_weights() const { return drops_weights_; }

  void find_row_terms(int batch, const Panel<Scalar>& panel, RowTerms<Scalar>& terms) const {
    for (int index = 0; index < count_; ++index) {
      const Hooks& hooks = parts_[index];
      for (int lane = 0; hooks.row_term != nullptr && lane < panel.line_size; ++lane) {
        terms.of_part[index][lane] = hooks.row_term(hooks.part, batch, panel.places[lane].head);
      }
      if (hooks.find_streams != nullptr) {
        hooks.find_streams(hooks.part, batch, panel, terms.streams[index]);
      }
    }
  }

  // Whether any score may have changed.
  [[nodiscard]] bool transform(const HookContext<Scalar>& context, const ScoreTile<Scalar>& tile,
                               const RowTerms<Scalar>& terms) const {
    bool changed = false;
    for (int index = 0; index < count_; ++index) {
      if (const Hooks& hooks = parts_[index]; hooks.transform != nullptr) {
        changed |= hooks.transform(hooks.part, context, tile, terms.of_part[index]);
      }
    }
    return changed;
  }

  // After the softmax, whose denominator counts the dropped weights too.
  void drop(const ScoreTile<Scalar>& weights, const RowTerms<Scalar>& terms) const {
    for (int index = 0; index < count_; ++index) {
      if (const Hooks& hooks = parts_[index]; hooks.drop != nullptr) {
        hooks.drop(hooks.part, weights, terms.streams[index]);
      }
    }
  }

  void add_extra_logits(int batch, int head, Statistics<Scalar>& statistics) const {
    for (int index = 0; index < count_; ++index) {
      if (const Hooks& hooks = parts_[index]; hooks.extra_logit != nullptr) {
        statistics.add({hooks.extra_logit(hooks.part, batch, head), 1});
      }
    }
  }

  [[nodiscard]] Scalar value_scale(int batch, int head) const {
    Scalar scale = 1;
    for (int index = 0; index < count_; ++index) {
      if (const Hooks& hooks = parts_[index]; hooks.value_scale != nullptr) {
        scale *= hooks.value_scale(hooks.part, batch, head);
      }
    }
    return scale;
  }

 private:
  using RowHook = Scalar (*)(const void* part, int batch, int head);

  struct Hooks {
    const void* part = nullptr;
    TransformHook<Scalar> transform = nullptr;
    RowHook row_term = nullptr;
    RowHook extra_logit = nullptr;
    RowHook value_scale = nullptr;
    void (*find_streams)(const void* part, int batch, const Panel<Scalar>&,
                         RandomStreams&) = nullptr;
    void (*drop)(const void* part, const ScoreTile<Scalar>&, const RandomStreams&) = nullptr;
  };

  Hooks parts_[kMaxParts];
  int count_ = 0;
  bool drops_weights_ = false;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
