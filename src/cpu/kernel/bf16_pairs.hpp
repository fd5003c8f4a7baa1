#pragma once

#include "cpu/kernel/bf16_dot.hpp"
#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// A packing for WideLayout: a word holds two BF16 numbers that are neighbours along a product's
// sum.
struct Bf16Pairs {
  using Scalar = float;
  using Word = u32;
  static constexpr int kPerWord = 2;

  TILEWISE_INLINE static Vector<float> step(Vector<float> sum, Vector<u32> a, Vector<u32> b) {
    return dot_bf16_pairs(sum, a, b);
  }

  static void read_words(const RowList& rows, float* to, int stride) {
    read_rows(rows, reinterpret_cast<u16*>(to), i64{stride} * kPerWord);
  }

  static const u32* as_words(const float* scalars) { return reinterpret_cast<const u32*>(scalars); }

  // Packs two lines into one. Q and V were BF16, so only weights are rounded; a NaN that this may
  // lose among them has already reached the row's sum.
  TILEWISE_INLINE static Vector<u32> line_of(const Vector<float>* lines) {
    return rounded(lines[0]) >> 16 | (rounded(lines[1]) & 0xffff0000);
  }

  // Packs the neighbours in two vectors into one.
  TILEWISE_INLINE static Vector<u16> neighbours_of(const Vector<float>* vectors) {
    return shuffle<Unzip<1>>(bit_cast<Vector<u16>>(rounded(vectors[0])),
                             bit_cast<Vector<u16>>(rounded(vectors[1])));
  }

  static void scale_words(float* words, int count, float factor) {
    for (int at = 0; at < count; at += kLanes<u32>) {
      const Vector<u32> pairs = load(as_words(words) + at);
      const Vector<float> halves[] = {bit_cast<Vector<float>>(pairs << 16) * factor,
                                      bit_cast<Vector<float>>(pairs & 0xffff0000) * factor};
      store(words + at, line_of(halves));
    }
  }

  // Pairs some columns of a row, as read_words left it, with those of the next.
  TILEWISE_INLINE static void copy_line(const float* row, int stride, int column, float* to) {
    const auto even = load_as<Vector<u16, kColumnStep>>(row + column / kPerWord);
    const auto odd = load_as<Vector<u16, kColumnStep>>(row + stride + column / kPerWord);
    store(to, interleave(even, odd, std::make_integer_sequence<int, 2 * kColumnStep>{}));
  }

  // Packs lines 2i and 2i + 1 into line i of `to`.
  static void pack_lines(const float* lines, int count, int size, int stride, float* to) {
    for (int line = 0; line < count / 2; ++line) {
      const float* even = lines + 2 * line * stride;
      for (int at = 0; at < size; at += kLanes<u32>) {
        const Vector<float> pair[] = {load(even + at), load(even + stride + at)};
        store(to + line * stride + at, line_of(pair));
      }
    }
  }

  // Packs scalars 2i and 2i + 1 into word i of `to`.
  static void pack_neighbours(const float* scalars, int count, float* to) {
    for (int at = 0; at < count; at += 2 * kLanes<u32>) {
      const Vector<float> pair[] = {load(scalars + at), load(scalars + at + kLanes<u32>)};
      store(to + at / 2, neighbours_of(pair));
    }
  }

 private:
  template <class V, int... Lane>
  TILEWISE_INLINE static Vector<u16, sizeof...(Lane)> interleave(
      V a, V b, std::integer_sequence<int, Lane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, Zip<0>::lane(Lane, kLanesOf<V>)...);
  }

  // In the upper half of each word.
  TILEWISE_INLINE static Vector<u32> rounded(Vector<float> values) {
    return bit_cast<Vector<u32>>(values) + 0x8000;
  }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
