// Test tensors, with conversions that share no code with the library's.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include <tilewise/tensor.hpp>

namespace tilewise::cpu_test {

using Index = std::array<std::int64_t, TensorView::kMaxRank>;
using Shape = std::vector<std::int64_t>;

enum class Storage : std::uint8_t {
  Contiguous,
  Unaligned,  // contiguous from an odd address
  Scattered,  // dimensions in reverse order, with gaps, every other one running backwards
};

// To the nearest value of a floating type, ties to even.
double rounded(double value, DType type);
double epsilon(DType type);
double largest(DType type);

// Every floating element starts as NaN, and so does every gap. The allocation ends with the last
// element, so AddressSanitizer sees any access past it.
class Tensor {
 public:
  Tensor(DType type, const Shape& shape, Storage storage = Storage::Contiguous);

  // Dimensions of size 1 broadcast.
  [[nodiscard]] double get(const Index& index) const;
  void set(const Index& index, double value);

  Tensor& fill(const std::function<double(const Index&)>& value_at);
  Tensor& fill(double value);

  // In row-major order.
  [[nodiscard]] std::vector<double> values() const;

  [[nodiscard]] DType type() const { return layout_.dtype; }
  [[nodiscard]] int rank() const { return layout_.rank; }
  [[nodiscard]] std::int64_t size(int dimension) const { return layout_.shape.at(dimension); }

  [[nodiscard]] Shape shape() const {
    return {layout_.shape.begin(), layout_.shape.begin() + rank()};
  }

  [[nodiscard]] TensorView view() const;
  [[nodiscard]] TensorView view_without_batch() const;

 private:
  [[nodiscard]] std::int64_t byte_offset(const Index& index) const;
  void for_each_index(const std::function<void(const Index&)>& visit) const;

  TensorView layout_;
  std::int64_t origin_ = 0;
  std::vector<std::byte> bytes_;
};

}  // namespace tilewise::cpu_test
