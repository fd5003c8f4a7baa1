// From recomputed scores to softmax weights, and from their gradients back to the scores'.
#pragma once

#include "cpu/kernel/softmax.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
struct alignas(kCacheLine) SavedSoftmax {
  // By row. A row that sees no key, or a lane without a row, has weights of 0 by a max of +inf.
  Scalar max[kPanelRows<Scalar>];
  Scalar inverse_sum[kPanelRows<Scalar>];
  Scalar delta[kPanelRows<Scalar>];  // dO · O - dLSE

  [[nodiscard]] bool is_blind(int row) const { return inverse_sum[row] == 0; }

  // Turns scores into weights, and the weights' gradients, unless null, into the scores'. The
  // maximum is subtracted before anything multiplies a score, so any finite score is safe.
  [[gnu::noinline]] void differentiate(const ScoreTile<Scalar>& tile, Scalar* gradients) const {
    using Real = Vector<Scalar>;
    const int stride = tile.panel.width;
    const int size = tile.keys * stride;
    Scalar* const scores = tile.scores;
    for (int lane = 0; lane < stride; lane += kLanes<Scalar>) {
      const Real row_max = load(max + lane);
      const Real row_factor = load(inverse_sum + lane);
      const Real row_delta = load(delta + lane);
      for (int at = lane; at < size; at += kLineStep * stride) {
        Real weights[kLineStep];
        TILEWISE_UNROLL
        for (int i = 0; i < kLineStep; ++i) {
          weights[i] = load(scores + at + i * stride) - row_max;
        }
        Math<Scalar>::exp(weights);
        TILEWISE_UNROLL
        for (int i = 0; i < kLineStep; ++i) {
          weights[i] *= row_factor;
          store(scores + at + i * stride, weights[i]);
        }
        if (gradients != nullptr) {
          TILEWISE_UNROLL
          for (int i = 0; i < kLineStep; ++i) {
            Scalar* const gradient = gradients + at + i * stride;
            store(gradient, weights[i] * (load(gradient) - row_delta));
          }
        }
      }
    }
  }

  // The same, with the results packed as BackwardLayout::pack leaves them.
  template <class Packing, int Vectors>
  [[gnu::noinline]] void differentiate_and_pack(const ScoreTile<Scalar>& tile, Scalar* gradients,
                                                Scalar* spare) const {
    using Real = Vector<Scalar>;
    constexpr int kCount = 2 * Vectors;  // of two keys
    Scalar* const scores = tile.scores;
    for (int at = 0, size = tile.keys * tile.panel.width; at < size;
         at += kCount * kLanes<Scalar>) {
      Real weights[kCount];
      Real d_scores[kCount];
      TILEWISE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        weights[i] =
            load(scores + at + i * kLanes<Scalar>) - load(max + i % Vectors * kLanes<Scalar>);
      }
      Math<Scalar>::exp(weights);
      TILEWISE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int lane = i % Vectors * kLanes<Scalar>;
        weights[i] *= load(inverse_sum + lane);
        d_scores[i] = weights[i] * (load(gradients + at + i * kLanes<Scalar>) - load(delta + lane));
      }
      TILEWISE_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        const int to = at / 2 + i * kLanes<Scalar>;
        const Real of_both_keys[] = {d_scores[i], d_scores[Vectors + i]};
        store(scores + to, Packing::neighbours_of(weights + 2 * i));
        store(spare + to, Packing::neighbours_of(d_scores + 2 * i));
        store(gradients + to, Packing::line_of(of_both_keys));
      }
    }
  }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
