#pragma once

#include "cpu/kernels.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Defined for float and double.
template <class Scalar>
struct Backward {
  static const BackwardKernels kKernels;
};

extern template struct Backward<float>;
extern template struct Backward<double>;

}  // namespace tilewise::cpu::TILEWISE_ISA
