#include "cuda/driver/tensor_map.hpp"

#include <sstream>
#include <string>

#include <tilewise/error.hpp>

#include "cuda/driver/driver.hpp"

namespace tilewise::cuda {
namespace {

api::TensorElement element_of_size(int bytes) {
  switch (bytes) {
    case 1:
      return api::TensorElement::U8;
    case 2:
      return api::TensorElement::U16;
    case 4:
      return api::TensorElement::U32;
    case 8:
      return api::TensorElement::U64;
    default:
      throw Error("a tensor map's elements have 1, 2, 4 or 8 bytes, not " + std::to_string(bytes));
  }
}

// The driver says only "invalid argument", so the error shows every argument.
std::string to_text(const TensorMapShape& shape) {
  std::ostringstream text;
  text << "address " << shape.address;
  for (int dim = 0; dim < shape.rank; ++dim) {
    text << ", (size " << shape.sizes[dim] << ", box " << shape.box[dim] << ", stride ";
    text << (dim == 0 ? shape.element_bytes : shape.stride_bytes[dim - 1]) << " bytes)";
  }
  return text.str();
}

}  // namespace

void encode_tensor_map(void* map, const TensorMapShape& shape) {
  static constexpr std::array<std::uint32_t, 5> kEveryElement = {1, 1, 1, 1, 1};
  const api::Result result = driver().cuTensorMapEncodeTiled(
      map, element_of_size(shape.element_bytes), shape.rank, const_cast<void*>(shape.address),
      shape.sizes.data(), shape.stride_bytes.data(), shape.box.data(), kEveryElement.data(),
      api::TensorInterleave::None, api::TensorSwizzle::Bytes128, api::TensorL2Promotion::Bytes128,
      api::TensorFill::Zero);
  if (result != api::kSuccess) {
    throw_failure(result, "cuTensorMapEncodeTiled for " + to_text(shape));
  }
}

}  // namespace tilewise::cuda
