#pragma once

#include <array>
#include <cstdint>

#include <tilewise/attention.hpp>

namespace tilewise::test {

// A valid call on a GPU, for tests in which no kernel runs. Its addresses are the host's.
inline AttentionTensors call_on_gpu(int index) {
  alignas(128) static std::array<std::uint16_t, std::size_t{128} * 64> memory;
  const TensorView view = TensorView::contiguous(memory.data(), DType::BFloat16, {1, 128, 1, 64},
                                                 {DeviceKind::Cuda, index});
  return {.q = view, .k = view, .v = view, .out = view};
}

}  // namespace tilewise::test
