// Linked in place of src/cpu/built_sets.cpp. The AVX2 width is for machines without AVX-512.
#include <array>

#include "cpu/instruction_set.hpp"

namespace tilewise::cpu {

namespace emulated_avx512_bf16 {
extern const KernelTable kTable;
}
namespace emulated_avx2_bf16 {
extern const KernelTable kTable;
}

std::span<const InstructionSet> built_sets() {
  static const std::array sets{
      InstructionSet{"emulated_avx512_bf16", "AVX-512", __builtin_cpu_supports("avx512vl") != 0,
                     &emulated_avx512_bf16::kTable},
      InstructionSet{"emulated_avx2_bf16", "AVX2", __builtin_cpu_supports("avx2") != 0,
                     &emulated_avx2_bf16::kTable}};
  return sets;
}

}  // namespace tilewise::cpu
