#pragma once

#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// The micro-kernel holds kPanelVectors x kMicroRows sums in registers, and leaves room for one
// line and a broadcast. It steps through keys, and through the padded columns of V.
inline constexpr int kMicroRows = lesser(kRegisters / 4, kColumnStep);
inline constexpr int kPanelVectors = lesser((kRegisters - 1) / (kMicroRows + 1), 5);

template <class Scalar>
inline constexpr int kPanelRows = (kPanelVectors * kLanes<Scalar>);

// Passes over a score tile take this many lines at once, to hide latency.
inline constexpr int kLineStep = 4;

// What a row of a block stands for.
struct RowPlace {
  int head;
  int query;  // counted from the sequence's start
};

TILEWISE_INLINE RowPlace place_of(const core::AttentionProblem& problem, int kv_head, i64 row) {
  const int group = problem.group_size();
  return {kv_head * group + static_cast<int>(row % group), static_cast<int>(row / group)};
}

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
  bool is_careful;  // takes careful_product.hpp's products; the same for all of a sequence's panels

  void assign(const core::AttentionProblem& problem, const core::Sequence& sequence, int kv_head,
              i64 first_row, int row_count, int panel_width) {
    is_careful = problem.q.type == core::Element::Float32 &&
                 (sequence.queries < 16 || problem.batch_invariant);
    rows = row_count;
    width = panel_width;
    line_size = greater(width, kLanes<Scalar>);
    keys_per_line = line_size / width;
    const int first_head = kv_head * problem.group_size();
    const int end_head = first_head + problem.group_size();
    RowPlace place = place_of(problem, kv_head, first_row);
    for (int row = 0; row < width; ++row) {
      const Range keys = problem.band.keys(sequence, place.query);
      for (int offset = 0; offset < keys_per_line; ++offset) {
        const int lane = offset * width + row;
        places[lane] = place;
        diagonal[lane] = problem.band.diagonal(sequence, place.query) - offset;
        begin[lane] = keys.begin - offset;
        end[lane] = keys.end - offset;
      }
      if (row + 1 < rows && ++place.head == end_head) {
        place = {first_head, place.query + 1};
      }
    }
    seen_by_any = {begin[0], end[rows - 1]};
    seen_by_all = {begin[rows - 1], end[0]};
  }
};

// Where a panel's rows lie in a tensor that has heads and queries. `origin` is the index of head 0
// and the sequence's first query.
template <class Scalar>
class PanelRows {
 public:
  PanelRows(const core::Strided& tensor, const Panel<Scalar>& panel, i64 origin)
      : tensor_(tensor), count_(panel.width) {
    const i64 size = core::size_of(tensor.type);
    const Address start = address_of(tensor, origin);
    for (int row = 0; row < count_; ++row) {
      addresses_[row] =
          start + tensor.index(0, panel.places[row].head, panel.places[row].query) * size;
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

  // Per-lane key positions, counted from the tile's first key.
  [[nodiscard]] TILEWISE_INLINE Vector<Scalar> relative(const int* positions) const {
    return __builtin_convertvector(load_as<Vector<int, kLanes<Scalar>>>(positions) - first_key,
                                   Vector<Scalar>);
  }
};

// Reads one tensor row for each of the panel's rows, and lays them out as scores are:
// to[column * width + row]. `staging` holds a vector's worth of rows.
template <class Scalar>
void read_transposed(const RowList& rows, Scalar* staging, Scalar* to) {
  const int width = rows.count;
  constexpr int kStep = kLanes<Scalar>;
  const int stride = padded(rows.columns);
  for (int first = 0; first < width; first += kStep) {
    const int count = lesser(width, kStep);
    read_rows({rows.tensor, rows.addresses + first, count, rows.columns}, staging, stride);
    if (count == kStep) {
      transpose(staging, stride, count, stride, to + first, width);
      continue;
    }
    for (int row = 0; row < count; ++row) {
      for (int column = 0; column < stride; ++column) {
        to[column * width + row] = staging[row * stride + column];
      }
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
