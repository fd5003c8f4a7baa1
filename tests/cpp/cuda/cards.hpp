#pragma once

#include <gtest/gtest.h>

#include "cuda/launch/hardware.hpp"

namespace tilewise::cuda {

inline constexpr Hardware kH100 = {132, 50 << 20};

// Calls visit(head_dim, value_dim) with the dimensions on either side of the planners' thresholds.
template <class Visitor>
void for_each_shape(int widest, const Visitor& visit) {
  const auto next = [](int dim) { return dim + (dim < 272 ? 16 : 80); };
  for (int head_dim = 16; head_dim <= widest; head_dim = next(head_dim)) {
    for (int value_dim = 16; value_dim <= widest; value_dim = next(value_dim)) {
      visit(head_dim, value_dim);
    }
  }
}

// Calls visit(hardware, type, head_dim, value_dim) for each size of shared memory and schedule.
template <class Visitor>
void for_each_card_and_shape(int widest_keys, const Visitor& visit) {
  using core::Element;
  for (const int architecture : {80, 86, 90, 100}) {
    for (const Element type : {Element::BFloat16, Element::Float32, Element::Float8E4M3}) {
      const int widest = type != Element::Float8E4M3 ? 512 : architecture == kHopper ? 256 : 0;
      for_each_shape(widest, [&](int head_dim, int value_dim) {
        const int key_dim = head_dim == 512 ? widest_keys : head_dim;
        SCOPED_TRACE(testing::Message()
                     << "sm_" << architecture << ", type " << static_cast<int>(type) << ", "
                     << key_dim << ", " << value_dim);
        visit(Hardware::of_architecture(architecture), type, key_dim, value_dim);
      });
    }
  }
}

inline void set_type(core::AttentionProblem& problem, core::Element type) {
  problem.q.type = problem.k.type = problem.v.type = type;
  problem.out.type = type == core::Element::Float8E4M3 ? core::Element::BFloat16 : type;
}

}  // namespace tilewise::cuda
