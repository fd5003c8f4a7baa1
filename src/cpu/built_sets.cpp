// Alone in its file, so that a test can link a list of emulated sets in its place.
#include <array>

#include "cpu/instruction_set.hpp"

namespace tilewise::cpu {

namespace avx512_bf16 {
extern const KernelTable kTable;
}
namespace avx512 {
extern const KernelTable kTable;
}
namespace avx2 {
extern const KernelTable kTable;
}
namespace neon {
extern const KernelTable kTable;
}
namespace portable {
extern const KernelTable kTable;
}

namespace {

auto detect_sets() {
  const InstructionSet anywhere{"portable", "", true, &portable::kTable};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these two has F16C, which not all compilers can ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  const char* avx512_flags =
      "-mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512";
  return std::array{
      InstructionSet{"avx512_bf16", "AVX-512 with BF16", has_bf16, &avx512_bf16::kTable, 64,
                     avx512_flags},
      InstructionSet{"avx512", "AVX-512 F, BW, DQ and VL", has_avx512, &avx512::kTable, 64,
                     avx512_flags},
      InstructionSet{"avx2", "AVX2 and FMA", has_avx2, &avx2::kTable, 32, "-mavx2 -mfma"},
      anywhere};
#elif defined(__aarch64__)
  return std::array{InstructionSet{"neon", "", true, &neon::kTable}, anywhere};
#else
  return std::array{anywhere};
#endif
}

}  // namespace

std::span<const InstructionSet> built_sets() {
  static const auto sets = detect_sets();
  return sets;
}

}  // namespace tilewise::cpu
