#include <algorithm>

#include <tilewise/tensor.hpp>

#include "problem/argument.hpp"

namespace tilewise {

TensorView TensorView::contiguous(const void* data, DType dtype,
                                  std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) {
    problem::fail("a view was given ", shape.size(), " dimensions; expected at most ", kMaxRank);
  }
  TensorView view = {const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  std::int64_t stride = 1;
  for (int dimension = view.rank - 1; dimension >= 0; --dimension) {
    view.strides.at(dimension) = stride;
    stride *= view.shape.at(dimension);
  }
  return view;
}

}  // namespace tilewise
