#pragma once

#include "core/sparsity.hpp"
#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// The micro-kernel holds kPanelVectors x kMicroRows sums in registers, and leaves room for one
// line and a broadcast.
inline constexpr int kMicroRows = lesser(kRegisters / 4, kColumnStep);
inline constexpr int kPanelVectors = lesser((kRegisters - 1) / (kMicroRows + 1), 5);

template <class Scalar>
inline constexpr int kPanelRows = (kPanelVectors * kLanes<Scalar>);

// Passes over a score tile take this many lines at once, to hide latency.
inline constexpr int kLineStep = 4;

inline constexpr int kMaxChains = 16;
// Few queries need at least this many, which is more than the shortest vectors have lanes.
inline constexpr int kNarrowChains = greater(kLanes<float>, 8);
// One chain of 240 products can have twice the FP32 rounding error of standard attention.
inline constexpr int kLongestChain = 192;

// More than one takes careful_product.hpp's products. With kNarrowChains, a wide panel's scores
// have the bits of a narrow one's.
template <class Scalar>
TILEWISE_INLINE int chains_for(const core::AttentionProblem& problem,
                               const core::Sequence& sequence) {
  if (std::is_same_v<Scalar, double>) {
    return 1;
  }
  if (problem.batch_invariant) {
    return kNarrowChains;
  }
  if (problem.q.type != core::Element::Float32) {
    return 1;
  }
  if (sequence.queries < 16) {
    return kMaxChains;
  }
  return greater(problem.head_dim, problem.value_dim) > kLongestChain ? 2 : 1;
}

TILEWISE_INLINE Range overlap(Range a, Range b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

// The part of `keys` that is `wanted`, widened to whole steps.
TILEWISE_INLINE Range trim(Range keys, Range wanted, int step) {
  const Range common = overlap(keys, wanted);
  return common.size() == 0 ? Range{}
                            : Range{common.begin / step * step, round_up(common.end, step)};
}

// What a row of a block stands for.
struct RowPlace {
  int batch;
  int head;
  int query;  // counted from the sequence's start
  int q_row;  // counted from the tensor's

  [[nodiscard]] TILEWISE_INLINE i64 index_in(const core::Strided& tensor, i64 column = 0) const {
    return tensor.index(batch, head, q_row, column);
  }
};

// Steps through the rows of one KV head.
class RowCursor {
 public:
  RowCursor(const core::AttentionProblem& problem, const Readers& readers, int kv_head, i64 row)
      : problem_(problem),
        members_(readers.members),
        heads_{kv_head * problem.group_size(), (kv_head + 1) * problem.group_size()},
        head_(heads_.begin + static_cast<int>(row % heads_.size())),
        position_(static_cast<int>(row / heads_.size())),
        batch_(readers.sequence),
        sequence_(problem.batch.sequence(batch_)) {}

  void advance() {
    if (++head_ == heads_.end) {
      head_ = heads_.begin;
      ++position_;
    }
  }

  RowPlace place() {
    if (members_ != nullptr && members_[position_] != batch_) {
      batch_ = members_[position_];
      sequence_ = problem_.batch.sequence(batch_);
    }
    const int query = members_ != nullptr ? 0 : position_;
    return {batch_, head_, query, sequence_.q_start + query};
  }

  // Of the last place.
  [[nodiscard]] const core::Sequence& sequence() const { return sequence_; }

 private:
  const core::AttentionProblem& problem_;
  const int* members_;
  Range heads_;
  int head_;
  int position_;
  int batch_;
  core::Sequence sequence_;
};

// The rows of a block that are scored together.
//
// A panel's scores lie key after key, `width` to a key, so that softmax works down the lanes and
// needs no sums across them. A line is the least number of vectors after which the rows repeat.
// A wide panel's line holds one key. A narrow panel has fewer rows than a vector has lanes, and
// its line is one vector holding several keys. Lanes past the last row repeat that row.
template <class Scalar>
struct alignas(kCacheLine) Panel {
  // By lane of a line. Key positions are less the lane's own offset from the line's first key.
  int diagonal[kPanelRows<Scalar>];
  int begin[kPanelRows<Scalar>];
  int end[kPanelRows<Scalar>];
  RowPlace places[kPanelRows<Scalar>];

  int rows;
  int width;
  int line_size;
  int keys_per_line;
  Range seen_by_any;
  Range seen_by_all;
  int chains;        // in which a dot product is summed; the same for all of a sequence's panels
  bool sums_by_key;  // as a wide panel does, though it is narrow

  void assign(const core::AttentionProblem& problem, const Readers& readers, int kv_head,
              i64 first_row, int row_count, int panel_width) {
    RowCursor cursor(problem, readers, kv_head, first_row);
    const core::Sequence& sequence = cursor.sequence();
    chains = chains_for<Scalar>(problem, sequence);
    rows = row_count;
    width = panel_width;
    line_size = greater(width, kLanes<Scalar>);
    keys_per_line = line_size / width;
    sums_by_key = problem.batch_invariant && keys_per_line > 1;
    for (int row = 0; row < width; ++row) {
      const RowPlace place = cursor.place();
      const Range keys = problem.band.keys(sequence, place.query);
      for (int offset = 0; offset < keys_per_line; ++offset) {
        const int lane = offset * width + row;
        places[lane] = place;
        diagonal[lane] = problem.band.diagonal(sequence, place.query) - offset;
        begin[lane] = clamped(keys.begin, readers.keys.begin, readers.keys.end) - offset;
        end[lane] = clamped(keys.end, readers.keys.begin, readers.keys.end) - offset;
      }
      if (row + 1 < rows) {
        cursor.advance();
      }
    }
    seen_by_any = {begin[0], end[rows - 1]};
    seen_by_all = {begin[rows - 1], end[0]};
  }

  [[nodiscard]] core::Sight sight(const core::AttentionProblem& problem,
                                  const core::Sequence& sequence, Range keys) const {
    keys = overlap(keys, seen_by_any);
    if (keys.size() == 0 || !problem.is_sparse()) {
      return {.visited = keys.size() > 0};
    }
    const RowPlace& first = places[0];
    const RowPlace& last = places[rows - 1];
    const int group = first.head / problem.group_size() * problem.group_size();
    const Range heads = first.query == last.query ? Range{first.head, last.head + 1}
                                                  : Range{group, group + problem.group_size()};
    return core::sight_of(problem, first.batch, sequence, heads, {first.query, last.query + 1},
                          keys);
  }
};

// Calls function(vectors) with a wide panel's width in vectors, as a constant.
template <int Vectors = kPanelVectors, class Scalar, class Function>
TILEWISE_INLINE void with_vectors(const Panel<Scalar>& panel, const Function& function) {
  if (panel.width == Vectors * kLanes<Scalar>) {
    function(std::integral_constant<int, Vectors>{});
  } else if constexpr (Vectors > 1) {
    with_vectors<Vectors - 1>(panel, function);
  }
}

// Some of a block's panels, which are at most 64, in order.
class PanelSet {
 public:
  template <class Test>
  static PanelSet where(int count, const Test& is_member) {
    PanelSet set;
    for (int index = 0; index < count; ++index) {
      set.bits_ |= u64{is_member(index)} << index;
    }
    return set;
  }

  [[nodiscard]] bool empty() const { return bits_ == 0; }
  [[nodiscard]] int size() const { return __builtin_popcountll(bits_); }
  [[nodiscard]] int first() const { return __builtin_ctzll(bits_); }

  int take_first() {
    const int index = first();
    bits_ &= bits_ - 1;
    return index;
  }

 private:
  u64 bits_ = 0;
};

// Where a panel's rows lie in a tensor that has heads and queries.
template <class Scalar>
class PanelRows {
 public:
  PanelRows(const core::Strided& tensor, const Panel<Scalar>& panel, int first_column = 0)
      : tensor_(tensor), count_(panel.width) {
    const i64 size = core::size_of(tensor.type);
    for (int row = 0; row < count_; ++row) {
      addresses_[row] = static_cast<Address>(tensor.data) +
                        panel.places[row].index_in(tensor, first_column) * size;
    }
  }

  [[nodiscard]] RowList list(int columns) const { return {tensor_, addresses_, count_, columns}; }

 private:
  const core::Strided& tensor_;
  int count_;
  Address addresses_[kPanelRows<Scalar>];
};

// One panel's scores for some keys of one tile.
template <class Scalar>
struct ScoreTile {
  const Panel<Scalar>& panel;
  Scalar* scores;
  int first_key;
  int keys;  // whole lines, a multiple of kLineStep of them; may pass the end of the sequence

  [[nodiscard]] TILEWISE_INLINE int lines() const { return keys / panel.keys_per_line; }

  [[nodiscard]] TILEWISE_INLINE Range key_range() const { return {first_key, first_key + keys}; }

  // Whether the band hides some of its keys from some row.
  [[nodiscard]] TILEWISE_INLINE bool is_at_edge() const {
    return overlap(key_range(), panel.seen_by_all).size() < keys;
  }

  // Per-lane key positions, counted from the tile's first key.
  [[nodiscard]] TILEWISE_INLINE Vector<Scalar> relative(const int* positions) const {
    return __builtin_convertvector(load_as<Vector<int, kLanes<Scalar>>>(positions) - first_key,
                                   Vector<Scalar>);
  }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
