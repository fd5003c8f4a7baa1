#pragma once

#include <algorithm>
#include <random>

#include "tensor.hpp"

namespace tilewise::cpu_test {

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  DType floating_type() {
    return pick({DType::Float16, DType::BFloat16, DType::Float32, DType::Float64});
  }

  Shape broadcast_of(Shape shape) {
    for (std::int64_t& size : shape) {
      size = one_in(3) ? 1 : size;
    }
    return shape;
  }

  // Cuts [0, total) into pieces, some of which may be empty.
  std::vector<double> offsets(int pieces, int total) {
    std::vector<double> cuts{0, static_cast<double>(total)};
    while (std::ssize(cuts) <= pieces) {
      cuts.push_back(one_in(5) ? cuts.back() : between(0, total));
    }
    std::ranges::sort(cuts);
    return cuts;
  }

 private:
  std::mt19937 random_;
};

}  // namespace tilewise::cpu_test
