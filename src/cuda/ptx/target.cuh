// What a whole program is compiled for. Its first lines define the macros.
#pragma once

namespace tilewise::ptx {

// Whose instructions may be used: 80 for sm_80. It is older than the GPU's when that is forced.
inline constexpr int kArchitecture = TILEWISE_ARCHITECTURE;

// 1208 for NVRTC 12.8.
inline constexpr int kCompiler = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__;

// Results must be as accurate as FP32, so the shortcuts that 16 bits would hide are not taken.
inline constexpr bool kFullPrecision = TILEWISE_FULL_PRECISION;

// Blocks run in clusters of two.
inline constexpr bool kHasTwins = TILEWISE_HAS_TWINS;

}  // namespace tilewise::ptx
