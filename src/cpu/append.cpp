#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "cpu/backend.hpp"
#include "cpu/instruction_set.hpp"
#include "cpu/threads.hpp"

namespace tilewise::cpu {
namespace {

using core::Element;
using core::i64;
using core::Strided;
using core::u8;

constexpr i64 kTokensPerItem = 8;

// The heads of one token in one tensor.
struct Token {
  const Strided& tensor;
  i64 batch;
  i64 row;

  [[nodiscard]] i64 index(int head) const { return tensor.index(batch, head, row); }
  [[nodiscard]] u8* address(int head) const {
    return static_cast<u8*>(tensor.data) + index(head) * core::size_of(tensor.type);
  }
};

// Moves one token at a time. Rows that are rotated or converted pass through Scalar.
template <class Scalar>
class Appender {
 public:
  Appender(const core::AppendProblem& problem, const BackwardKernels& kernels)
      : problem_(problem), convert_row_(kernels.convert_row) {}

  void append(int slab, int row) {
    const core::AppendProblem& p = problem_;
    const bool rotates = p.rotary.pairs > 0;
    const core::Slot slot = row < p.batch.q_rows ? p.slot(slab, row) : core::Slot{};
    if (slot.exists()) {
      if (rotates) {
        read_angles(p.position(slab, row, false));
      }
      move({p.k, slab, row}, {p.k_pages, slot.page, slot.offset}, p.kv_heads, p.head_dim, p.k_scale,
           rotates);
      if (p.value_dim > 0) {
        move({p.v, slab, row}, {p.v_pages, slot.page, slot.offset}, p.kv_heads, p.value_dim,
             p.v_scale, false);
      }
    }
    if (row < p.query_rows) {
      read_angles(p.position(slab, row, true));
      move({p.q, slab, row}, {p.q_out, slab, row}, p.heads, p.head_dim, {}, true);
    }
  }

 private:
  static Strided row_at(Scalar* values) {
    return {.data = values,
            .column_stride = 1,
            .type = std::is_same_v<Scalar, double> ? Element::Float64 : Element::Float32};
  }

  void read_angles(i64 position) {
    const core::Rotary& rotary = problem_.rotary;
    convert_row_(rotary.cos, rotary.cos.index(0, 0, position), row_at(cos_.data()), 0,
                 rotary.pairs);
    convert_row_(rotary.sin, rotary.sin.index(0, 0, position), row_at(sin_.data()), 0,
                 rotary.pairs);
  }

  void move(const Token& from, const Token& to, int heads, int columns, const Strided& scales,
            bool rotates) {
    const bool is_copy = !rotates && from.tensor.type == to.tensor.type &&
                         from.tensor.column_stride == 1 && to.tensor.column_stride == 1;
    for (int head = 0; head < heads; ++head) {
      if (is_copy) {
        std::memmove(to.address(head), from.address(head), columns * core::size_of(to.tensor.type));
        continue;
      }
      convert_row_(from.tensor, from.index(head), row_at(values_.data()), 0, columns);
      if (rotates) {
        problem_.rotary.interleaved ? rotate<true>() : rotate<false>();
      }
      if (scales.data != nullptr) {
        divide(columns, scales, head);
      }
      convert_row_(row_at(values_.data()), 0, to.tensor, to.index(head), columns);
    }
  }

  // The layout is a constant so that the loop is vectorised.
  template <bool kInterleaved>
  void rotate() {
    core::Rotary rotary = problem_.rotary;
    rotary.interleaved = kInterleaved;
    for (int pair = 0; pair < rotary.pairs; ++pair) {
      const Scalar x = values_[rotary.first_of(pair)];
      const Scalar y = values_[rotary.second_of(pair)];
      values_[rotary.first_of(pair)] = x * cos_[pair] - y * sin_[pair];
      values_[rotary.second_of(pair)] = y * cos_[pair] + x * sin_[pair];
    }
  }

  void divide(int columns, const Strided& scales, int head) {
    Scalar scale = 1;
    convert_row_(scales, scales.index(0, head), row_at(&scale), 0, 1);
    const Scalar divisor = scale;  // a copy that nothing aliases, so that the loop is vectorised
    for (int column = 0; column < columns; ++column) {
      values_[column] /= divisor;
    }
  }

  const core::AppendProblem& problem_;
  decltype(BackwardKernels::convert_row) convert_row_;
  std::array<Scalar, core::kMaxPagedHeadDim> values_ = {};
  std::array<Scalar, core::kMaxPagedHeadDim / 2> cos_ = {};
  std::array<Scalar, core::kMaxPagedHeadDim / 2> sin_ = {};
};

template <class Scalar>
void append_as(const core::AppendProblem& problem, const Execution& execution) {
  const BackwardKernels& kernels = *select_kernels(problem.k.type).backward;
  const int rows = std::max(problem.batch.q_rows, problem.query_rows);
  const i64 tokens = i64{problem.batch.slabs()} * rows;
  const i64 items = core::ceil_div(tokens, kTokensPerItem);
  const double elements =
      static_cast<double>(tokens) * (2.0 * problem.kv_heads + problem.heads) * problem.head_dim;
  const auto workers = std::clamp<i64>(items, 1, useful_threads(execution, elements));
  share_items(execution, static_cast<int>(workers), items, [&](int /*worker*/, i64 item) {
    Appender<Scalar> appender(problem, kernels);
    const i64 end = std::min(tokens, (item + 1) * kTokensPerItem);
    for (i64 token = item * kTokensPerItem; token < end; ++token) {
      appender.append(static_cast<int>(token / rows), static_cast<int>(token % rows));
    }
  });
}

}  // namespace

void append(const core::AppendProblem& problem, const Execution& execution) {
  if (problem.k.type == Element::Float64) {
    append_as<double>(problem, execution);
  } else {
    append_as<float>(problem, execution);
  }
}

}  // namespace tilewise::cpu
