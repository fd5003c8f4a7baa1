#include "cpu/kernel/rows.hpp"

#include "cpu/kernel/codecs.hpp"

namespace tilewise::cpu::TILEWISE_ISA {
namespace {

using core::Element;

template <class Codec, class T>
TILEWISE_INLINE void decode(Address from, T* to) {
  if constexpr (std::is_same_v<typename Codec::Stored, T>) {
    __builtin_memcpy(to, from, kColumnStep * sizeof(T));
  } else {
    const Vector<T, kColumnStep> values =
        __builtin_convertvector(Codec::widen(from), Vector<T, kColumnStep>);
    store(to, values);
  }
}

template <class Codec, class Scalar>
TILEWISE_INLINE void encode(const Scalar* from, void* to) {
  if constexpr (std::is_same_v<typename Codec::Stored, Scalar>) {
    __builtin_memcpy(to, from, kColumnStep * sizeof(Scalar));
  } else {
    Codec::narrow(load(from), to);
  }
}

// Whether a row can be moved in whole vectors, of which the last may overlap the one before.
TILEWISE_INLINE bool has_vectors(int columns, i64 column_stride) {
  return column_stride == 1 && columns >= kColumnStep;
}

template <class Codec, class T>
TILEWISE_INLINE void gather_row(Address from, int columns, i64 column_stride, T* to) {
  using Stored = typename Codec::Stored;
  const i64 step = column_stride * i64{sizeof(Stored)};
  for (int column = 0; column < columns; column += kColumnStep) {
    std::byte gathered[kColumnStep * sizeof(Stored)] = {};
    for (int lane = 0; lane < lesser(kColumnStep, columns - column); ++lane) {
      store(gathered + lane * sizeof(Stored), load_as<Stored>(from + (column + lane) * step));
    }
    decode<Codec>(gathered, to + column);
  }
}

template <class Codec, class T>
void read_rows_as(const RowList& rows, T* to, i64 to_stride) {
  constexpr i64 kSize = sizeof(typename Codec::Stored);
  const int columns = rows.columns;
  const i64 last = columns - kColumnStep;
  const bool by_vectors = has_vectors(columns, rows.tensor.column_stride);
  for (int row = 0; row < rows.count; ++row, to += to_stride) {
    const Address from = rows.addresses[row];
    if (from == nullptr) {
      fill_zero(to, padded(columns));
    } else if (by_vectors) {
      for (i64 column = 0; column < last; column += kColumnStep) {
        decode<Codec>(from + column * kSize, to + column);
      }
      if (columns % kColumnStep != 0) {
        store(to + padded(columns) - kColumnStep, Vector<T, kColumnStep>{});
      }
      decode<Codec>(from + last * kSize, to + last);
    } else {
      gather_row<Codec>(from, columns, rows.tensor.column_stride, to);
    }
  }
}

template <class Codec, class Scalar>
void write_row_as(const Scalar* from, int columns, std::byte* to, i64 column_stride) {
  using Stored = typename Codec::Stored;
  constexpr i64 kSize = sizeof(Stored);
  if (has_vectors(columns, column_stride)) {
    const i64 last = columns - kColumnStep;
    for (i64 column = 0; column < last; column += kColumnStep) {
      encode<Codec>(from + column, to + column * kSize);
    }
    return encode<Codec>(from + last, to + last * kSize);
  }
  for (int column = 0; column < columns; column += kColumnStep) {
    Stored encoded[kColumnStep];
    encode<Codec>(from + column, encoded);
    for (int lane = 0; lane < lesser(kColumnStep, columns - column); ++lane) {
      store(to + (column + lane) * column_stride * kSize, encoded[lane]);
    }
  }
}

}  // namespace

template <class T>
void read_rows(const RowList& rows, T* to, i64 to_stride) {
  if constexpr (std::is_same_v<T, u16>) {
    read_rows_as<BFloat16>(rows, to, to_stride);
  } else {
    switch (rows.tensor.type) {
      case Element::Float16:
        return read_rows_as<Float16>(rows, to, to_stride);
      case Element::BFloat16:
        return read_rows_as<BFloat16>(rows, to, to_stride);
      case Element::Float32:
        return read_rows_as<Float32>(rows, to, to_stride);
      case Element::Float64:
        return read_rows_as<Float64>(rows, to, to_stride);
      case Element::Float8E4M3:
        return read_rows_as<Float8E4M3>(rows, to, to_stride);
      default:
        return read_rows_as<Bool>(rows, to, to_stride);
    }
  }
}

template <class Scalar>
void write_row(const Scalar* from, int columns, const core::Strided& tensor, i64 index) {
  std::byte* to = address_of(tensor, index);
  if constexpr (std::is_same_v<Scalar, double>) {
    write_row_as<Float64>(from, columns, to, tensor.column_stride);
  } else if (tensor.type == Element::Float16) {
    write_row_as<Float16>(from, columns, to, tensor.column_stride);
  } else if (tensor.type == Element::BFloat16) {
    write_row_as<BFloat16>(from, columns, to, tensor.column_stride);
  } else if (tensor.type == Element::Float8E4M3) {
    write_row_as<Float8E4M3>(from, columns, to, tensor.column_stride);
  } else {
    write_row_as<Float32>(from, columns, to, tensor.column_stride);
  }
}

template <class Scalar>
Scalar read_element(const core::Strided& tensor, i64 index) {
  const Address address = address_of(tensor, index);
  if (tensor.type == Element::Float32) {
    return load_as<float>(address);
  }
  Scalar row[kColumnStep];
  read_rows({tensor, &address, 1, 1}, row, 0);
  return row[0];
}

template void read_rows(const RowList&, float*, i64);
template void read_rows(const RowList&, double*, i64);
#ifdef TILEWISE_BF16_DOT
template void read_rows(const RowList&, u16*, i64);
#endif
template void write_row(const float*, int, const core::Strided&, i64);
template void write_row(const double*, int, const core::Strided&, i64);
template float read_element(const core::Strided&, i64);
template double read_element(const core::Strided&, i64);

}  // namespace tilewise::cpu::TILEWISE_ISA
