// Online softmax over the score tiles of one panel.
#pragma once

#include "core/row_statistics.hpp"
#include "cpu/kernel/math.hpp"
#include "cpu/kernel/unpacked.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
using Statistics = core::RowStatistics<Math<Scalar>>;

// Sets the scores outside each row's band to -inf, whatever they held.
template <class Scalar>
[[gnu::noinline]] void hide_outside_band(const ScoreTile<Scalar>& tile) {
  const Panel<Scalar>& panel = tile.panel;
  const int line_size = panel.line_size;
  const int step = panel.keys_per_line;
  const auto hide = [&](int first_line, int end_line) {
    for (int lane = 0; lane < line_size; lane += kLanes<Scalar>) {
      const Vector<Scalar> begin = tile.relative(panel.begin + lane);
      const Vector<Scalar> end = tile.relative(panel.end + lane);
      const Vector<Scalar> hidden = splat(-Math<Scalar>::kInfinity);
      Vector<Scalar> key = splat(static_cast<Scalar>(first_line * step));
      Scalar* scores = tile.scores + first_line * line_size + lane;
      for (int line = first_line; line < end_line; ++line, scores += line_size) {
        const Vector<Scalar> after_begin = key < begin ? hidden : load(scores);
        store(scores, key < end ? after_begin : hidden);
        key += static_cast<Scalar>(step);
      }
    }
  };
  const int full_begin =
      ceil_div(clamped(panel.seen_by_all.begin - tile.first_key, 0, tile.keys), step);
  const int full_end = clamped(panel.seen_by_all.end - tile.first_key, 0, tile.keys) / step;
  hide(0, full_begin);
  hide(greater(full_begin, full_end), tile.lines());
}

// The same for the blocks that are not listed. No line crosses the edge of one.
template <class Scalar>
[[gnu::noinline]] void hide_unlisted(const core::BlockMap& map, const ScoreTile<Scalar>& tile) {
  const Panel<Scalar>& panel = tile.panel;
  const int end = tile.first_key + tile.keys;
  for (int key = tile.first_key, stop = 0; key < end; key = stop) {
    const int column = key / map.block_keys;
    stop = key + lesser(map.block_keys - key % map.block_keys, end - key);
    for (int lane = 0; lane < panel.line_size; lane += kLanes<Scalar>) {
      Vector<Scalar> listed{};
      for (int at = 0; at < kLanes<Scalar>; ++at) {
        const RowPlace& place = panel.places[lane + at];
        listed[at] = map.lists(place.batch, place.head, place.query / map.block_queries, column);
      }
      for (int at = (key - tile.first_key) * panel.width + lane;
           at < (stop - tile.first_key) * panel.width; at += panel.line_size) {
        store(tile.scores + at,
              listed != 0 ? load(tile.scores + at) : splat(-Math<Scalar>::kInfinity));
      }
    }
  }
}

template <class Scalar>
class alignas(kCacheLine) OnlineSoftmax {
 public:
  void reset() {
    for (int lane = 0; lane < kPanelRows<Scalar>; lane += kLanes<Scalar>) {
      store(max_ + lane, splat(Statistics<Scalar>::kLowest));
      store(sum_ + lane, Real{});
    }
  }

  // Turns the scores into packed weights, relative to each row's greatest score so far. What was
  // accumulated from earlier tiles must be multiplied by `rescale`, which has one entry a lane.
  // `known_max` is the tile's greatest score in each lane, or null to have it found.
  template <class Packing>
  [[gnu::noinline]] void update(const ScoreTile<Scalar>& tile, const Scalar* known_max,
                                Scalar* rescale) {
    const int stride = tile.panel.line_size;
    const int size = tile.keys * tile.panel.width;
    for (int lane = 0; lane < stride; lane += kLanes<Scalar>) {
      const Real old_max = load(max_ + lane);
      const Real max =
          spread_max(known_max != nullptr ? Math<Scalar>::max(old_max, load(known_max + lane))
                                          : lane_max(tile.scores + lane, stride, size, old_max),
                     tile.panel.width);
      store(max_ + lane, max);
      store(rescale + lane, Math<Scalar>::exp(old_max - max));
    }
    for (int lane = 0; lane < stride; lane += kLanes<Scalar>) {
      Real sum = exponentiate<Packing>(tile.scores + lane, stride, size, load(max_ + lane));
      if (tile.panel.sums_by_key) {
        sum = sum_by_key(tile);
      }
      store(sum_ + lane, load(sum_ + lane) * load(rescale + lane) + sum);
    }
  }

  [[nodiscard]] Statistics<Scalar> row(const Panel<Scalar>& panel, int index) const {
    Scalar sum = 0;
    for (int lane = index; lane < panel.line_size; lane += panel.width) {
      sum += sum_[lane];
    }
    return {max_[index], sum};
  }

 private:
  using Real = Vector<Scalar>;

  // A narrow panel's weights, added up in a wide one's order, in the first lane of each row. Its
  // loads reach up to a vector past the tile.
  TILEWISE_INLINE static Real sum_by_key(const ScoreTile<Scalar>& tile) {
    const int width = tile.panel.width;
    const auto is_first = lane_numbers<Scalar>() < static_cast<Scalar>(width);
    const auto weights = [&](int key) TILEWISE_INLINE_LAMBDA {
      return is_first ? load(tile.scores + key * width) : Real{};
    };
    Real sum{};
    for (int key = 0; key < tile.keys; key += kLineStep) {
      sum += (weights(key) + weights(key + 1)) + (weights(key + 2) + weights(key + 3));
    }
    return sum;
  }

  TILEWISE_INLINE static Real lane_max(const Scalar* scores, int stride, int size, Real floor) {
    Real max[kLineStep] = {floor, floor, floor, floor};
    for (int at = 0; at < size; at += kLineStep * stride) {
      TILEWISE_UNROLL
      for (int i = 0; i < kLineStep; ++i) {
        max[i] = Math<Scalar>::max(max[i], load(scores + at + i * stride));
      }
    }
    return Math<Scalar>::max(Math<Scalar>::max(max[0], max[1]), Math<Scalar>::max(max[2], max[3]));
  }

  // In a narrow panel, the lanes of one row must agree.
  template <int Distance = kLanes<Scalar> / 2>
  TILEWISE_INLINE static Real spread_max(Real max, int width) {
    if constexpr (Distance > 0) {
      if (width <= Distance) {
        return spread_max<Distance / 2>(
            Math<Scalar>::max(max, shuffle<Exchange<Distance>>(max, max)), width);
      }
    }
    return max;
  }

  // The maximum is subtracted before anything multiplies a score, so any finite score is safe.
  template <class Packing>
  TILEWISE_INLINE static Real exponentiate(Scalar* scores, int stride, int size, Real max) {
    Real sum{};
    Scalar* packed = scores;
    for (int at = 0; at < size; at += kLineStep * stride) {
      Real weights[kLineStep];
      TILEWISE_UNROLL
      for (int i = 0; i < kLineStep; ++i) {
        weights[i] = load(scores + at + i * stride) - max;
      }
      Math<Scalar>::exp(weights);
      TILEWISE_UNROLL
      for (int i = 0; i < kLineStep; i += Packing::kPerWord, packed += stride) {
        store(packed, Packing::line_of(weights + i));
      }
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    }
    return sum;
  }

  Scalar max_[kPanelRows<Scalar>];
  Scalar sum_[kPanelRows<Scalar>];
};

}  // namespace tilewise::cpu::TILEWISE_ISA
