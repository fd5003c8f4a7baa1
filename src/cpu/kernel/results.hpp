// From unnormalised rows to the caller's output and LSE.
#pragma once

#include "cpu/kernel/guard_bits.hpp"
#include "cpu/kernel/variant.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// A weighted sum of padded rows.
template <class Scalar>
class RowSum {
 public:
  explicit RowSum(int columns) : columns_(columns) {}

  void add(const Scalar* row, Scalar weight) {
    const int columns = padded(columns_);
    const bool first = empty_;
    for (int at = 0; at < columns; at += kLanes<Scalar>) {
      store(sum_ + at, load(row + at) * weight + (first ? Vector<Scalar>{} : load(sum_ + at)));
    }
    empty_ = false;
  }

  void write(const core::Strided& tensor, i64 index) {
    if (empty_) {
      fill_zero(sum_, padded(columns_));
    }
    write_row(sum_, columns_, tensor, index);
  }

  // Once it has been written.
  [[nodiscard]] const Scalar* unrounded() const { return sum_; }

 private:
  alignas(kCacheLine) Scalar sum_[core::kMaxHeadDim];
  int columns_;
  bool empty_ = true;
};

// One row's result over some keys, before division by the sum.
template <class Scalar>
struct PartialRow {
  Statistics<Scalar> statistics;
  const Scalar* output;
};

template <class Scalar>
class Results {
 public:
  Results(const ForwardCall& call, const Variant<Scalar>& variant)
      : call_(call), variant_(variant) {}

  // A part's record holds the padded output, then the maximum and the sum.
  static std::size_t record_bytes(const core::AttentionProblem& problem) {
    return (padded(problem.value_dim) + 2) * sizeof(Scalar);
  }

  void submit(RowPlace place, int part, const PartialRow<Scalar>& row) const {
    if (call_.parts[place.batch].count == 1) {
      finish(place, 1, [&](int /*part*/) { return row; });
      return;
    }
    const int columns = padded(call_.problem.value_dim);
    Scalar* to = record(place, part);
    __builtin_memcpy(to, row.output, columns * sizeof(Scalar));
    to[columns] = row.statistics.max;
    to[columns + 1] = row.statistics.sum;
  }

  // Once all parts of the row have been submitted.
  void join_parts(RowPlace place) const {
    const int columns = padded(call_.problem.value_dim);
    finish(place, call_.parts[place.batch].count, [&](int part) {
      const Scalar* from = record(place, part);
      return PartialRow<Scalar>{{from[columns], from[columns + 1]}, from};
    });
  }

 private:
  [[nodiscard]] Scalar* record(RowPlace place, int part) const {
    const core::AttentionProblem& problem = call_.problem;
    const RowParts& parts = call_.parts[place.batch];
    const i64 row = i64{place.query} * problem.heads + place.head;
    return static_cast<Scalar*>(call_.records) + (parts.first_record + row * parts.count + part) *
                                                     (record_bytes(problem) / sizeof(Scalar));
  }

  template <class PartAt>
  void finish(RowPlace place, int parts, const PartAt& part_at) const {
    const core::AttentionProblem& problem = call_.problem;
    Statistics<Scalar> total = part_at(0).statistics;
    for (int index = 1; index < parts; ++index) {
      total.add(part_at(index).statistics);
    }
    variant_.add_extra_logits(place.batch, place.head, total);

    const Scalar scale = variant_.value_scale(place.batch, place.head);
    RowSum<Scalar> output(problem.value_dim);
    for (int index = 0; index < parts; ++index) {
      if (const PartialRow<Scalar> part = part_at(index); part.statistics.sum != 0) {
        output.add(part.output, total.weight(part.statistics.max) * scale);
      }
    }
    output.write(problem.out, place.index_in(problem.out));
    if (problem.lse.data != nullptr) {
      write_element(total.lse(), problem.lse, place.index_in(problem.lse));
    }
    if (const core::Strided& state = problem.state; state.data != nullptr) {
      write_element(total.max, state, place.index_in(state, 0));
      write_element(total.sum, state, place.index_in(state, 1));
      if constexpr (std::is_same_v<Scalar, float>) {
        if (problem.has_guard_bits) {
          write_guard_bits(output.unrounded(), problem, place.index_in(state));
        }
      }
    }
  }

  const ForwardCall& call_;
  const Variant<Scalar>& variant_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
