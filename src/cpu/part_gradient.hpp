#pragma once

#include <cstdlib>
#include <memory>

#include <tilewise/execution.hpp>

#include "cpu/kernels.hpp"

namespace tilewise::cpu {

// The gradient of one part's tensor, from zeroed sums to the caller's memory.
class PartGradient {
 public:
  PartGradient(const core::AttentionProblem& problem, const core::Strided& destination);

  // As BackwardCall::part_sums describes them.
  [[nodiscard]] const core::Strided& sums() const { return sums_.tensor; }

  void write(const BackwardKernels& kernels, const Execution& execution) const;

 private:
  struct Extents {
    int batches;
    int heads;
    int rows;
    int columns;
  };

  struct Zeros {
    Zeros(const Extents& extents, core::Element type);

    struct Free {
      void operator()(void* memory) const { std::free(memory); }
    };

    std::unique_ptr<void, Free> memory;
    core::Strided tensor;
  };

  [[nodiscard]] bool by_key() const { return destination_.column_stride != 0; }
  [[nodiscard]] Zeros blank_sums() const;
  [[nodiscard]] Zeros join_rows() const;
  void convert(const core::Strided& totals, const BackwardKernels& kernels,
               const Execution& execution) const;

  const core::AttentionProblem& problem_;
  core::Strided destination_;
  Extents extents_;  // of the destination
  Zeros sums_;
};

}  // namespace tilewise::cpu
