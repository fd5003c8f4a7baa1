#pragma once

namespace tilewise::kernels::sm90 {

inline constexpr int kSharedMemoryBytes = 227 * 1024;
inline constexpr int kWorkSlots = 4;
inline constexpr int kBookkeepingBytes = 640;  // barriers and work slots

}  // namespace tilewise::kernels::sm90
