#include "tensor.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace tilewise::cpu_test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Format {
  int fraction_bits;
  int bias;
};

Format format_of(DType type) {
  switch (type) {
    case DType::Float16:
      return {10, 15};
    case DType::BFloat16:
      return {7, 127};
    case DType::Float32:
      return {23, 127};
    case DType::Float8E4M3:
      return {3, 7};
    default:
      return {52, 1023};
  }
}

int bytes_of(DType type) {
  constexpr std::array kBytes{2, 2, 4, 8, 4, 8, 1, 1};
  return kBytes.at(static_cast<int>(type));
}

int exponent_of(double value, Format format) {
  return std::max(std::ilogb(value), 1 - format.bias);
}

std::uint16_t encode_half(double value, DType type) {
  const Format format = format_of(type);
  const int infinity = (2 * format.bias + 1) << format.fraction_bits;
  const double size = std::abs(rounded(value, type));
  int bits = std::isnan(size) ? 0x7fff : infinity;
  if (std::isfinite(size)) {
    const int exponent = exponent_of(size, format);
    bits = ((exponent + format.bias - 1) << format.fraction_bits) +
           static_cast<int>(std::ldexp(size, format.fraction_bits - exponent));
  }
  return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

double decode_half(std::uint16_t bits, DType type) {
  const Format format = format_of(type);
  const int one = 1 << format.fraction_bits;
  const int exponent = (bits & 0x7fff) / one;
  const int fraction = bits % one;
  double size = std::ldexp(fraction + (exponent > 0 ? one : 0),
                           std::max(exponent, 1) - format.bias - format.fraction_bits);
  if (exponent == 2 * format.bias + 1) {
    size = fraction == 0 ? kInfinity : std::nan("");
  }
  return bits >= 0x8000 ? -size : size;
}

double decode_float8(int bits) {
  const int exponent = (bits & 0x7f) / 8;
  const double size = std::ldexp(bits % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
  return (bits & 0x7f) == 0x7f ? std::nan("") : (bits < 0x80 ? size : -size);
}

// What is too large is NaN.
std::uint8_t encode_float8(double value) {
  const double size = std::abs(rounded(value, DType::Float8E4M3));
  int bits = 0x7f;
  if (std::isfinite(size)) {
    const int exponent = exponent_of(size, format_of(DType::Float8E4M3));
    bits = (exponent + 6) * 8 + static_cast<int>(std::ldexp(size, 3 - exponent));
  }
  return static_cast<std::uint8_t>(bits | (std::signbit(value) ? 0x80 : 0));
}

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void write(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

}  // namespace

double epsilon(DType type) { return std::ldexp(1.0, -format_of(type).fraction_bits); }

double largest(DType type) {
  return type == DType::Float8E4M3 ? 448 : std::ldexp(2 - epsilon(type), format_of(type).bias);
}

double rounded(double value, DType type) {
  if (!std::isfinite(value) || type == DType::Float64) {
    return value;
  }
  const Format format = format_of(type);
  const double spacing = std::ldexp(1.0, exponent_of(value, format) - format.fraction_bits);
  const double result = std::nearbyint(value / spacing) * spacing;
  return std::abs(result) > largest(type) ? std::copysign(kInfinity, value) : result;
}

Tensor::Tensor(DType type, const Shape& shape, Storage storage)
    : layout_{.dtype = type, .rank = static_cast<int>(shape.size())} {
  const bool scattered = storage == Storage::Scattered;
  std::ranges::copy(shape, layout_.shape.begin());
  std::int64_t stride = scattered ? 2 : 1;
  std::int64_t last = 0;
  for (int step = 0; step < rank(); ++step) {
    const int dimension = scattered ? step : rank() - 1 - step;
    const std::int64_t reach = std::max<std::int64_t>(size(dimension) - 1, 0) * stride;
    const bool backwards = scattered && dimension % 2 == 1;
    layout_.strides.at(dimension) = backwards ? -stride : stride;
    origin_ += backwards ? reach * bytes_of(type) : 0;
    last += reach;
    stride += reach;
  }
  const int shift = storage == Storage::Unaligned ? 1 : 0;
  origin_ += shift;
  bytes_.assign(shift + (last + 1) * bytes_of(type), std::byte{0xff});
}

std::int64_t Tensor::byte_offset(const Index& index) const {
  std::int64_t elements = 0;
  for (int dimension = 0; dimension < layout_.rank; ++dimension) {
    elements += layout_.shape[dimension] == 1 ? 0 : index[dimension] * layout_.strides[dimension];
  }
  return origin_ + elements * bytes_of(type());
}

double Tensor::get(const Index& index) const {
  const std::byte* from = bytes_.data() + byte_offset(index);
  switch (type()) {
    case DType::Float32:
      return read<float>(from);
    case DType::Float64:
      return read<double>(from);
    case DType::Int32:
      return read<std::int32_t>(from);
    case DType::Int64:
      return static_cast<double>(read<std::int64_t>(from));
    case DType::Bool:
      return read<std::uint8_t>(from);
    case DType::Float8E4M3:
      return decode_float8(read<std::uint8_t>(from));
    default:
      return decode_half(read<std::uint16_t>(from), type());
  }
}

void Tensor::set(const Index& index, double value) {
  std::byte* to = bytes_.data() + byte_offset(index);
  switch (type()) {
    case DType::Float32:
      return write(to, static_cast<float>(value));
    case DType::Float64:
      return write(to, value);
    case DType::Int32:
      return write(to, static_cast<std::int32_t>(value));
    case DType::Int64:
      return write(to, static_cast<std::int64_t>(value));
    case DType::Bool:
      return write(to, value != 0);
    case DType::Float8E4M3:
      return write(to, encode_float8(value));
    default:
      return write(to, encode_half(value, type()));
  }
}

void Tensor::for_each_index(const std::function<void(const Index&)>& visit) const {
  Index end{1, 1, 1, 1};
  std::copy_n(layout_.shape.begin(), rank(), end.begin());
  for (std::int64_t a = 0; a < end[0]; ++a) {
    for (std::int64_t b = 0; b < end[1]; ++b) {
      for (std::int64_t c = 0; c < end[2]; ++c) {
        for (std::int64_t d = 0; d < end[3]; ++d) {
          visit({a, b, c, d});
        }
      }
    }
  }
}

Tensor& Tensor::fill(const std::function<double(const Index&)>& value_at) {
  for_each_index([&](const Index& index) { set(index, value_at(index)); });
  return *this;
}

Tensor& Tensor::fill(double value) {
  return fill([=](const Index& /*index*/) { return value; });
}

std::vector<double> Tensor::values() const {
  std::vector<double> values;
  for_each_index([&](const Index& index) { values.push_back(get(index)); });
  return values;
}

TensorView Tensor::view() const {
  TensorView view = layout_;
  view.data = const_cast<std::byte*>(bytes_.data()) + origin_;
  return view;
}

TensorView Tensor::view_without_batch() const {
  TensorView result = view();
  std::copy_n(layout_.shape.begin() + 1, rank() - 1, result.shape.begin());
  std::copy_n(layout_.strides.begin() + 1, rank() - 1, result.strides.begin());
  --result.rank;
  return result;
}

}  // namespace tilewise::cpu_test
