#pragma once

#include "core/base.hpp"

namespace tilewise::core {

struct UserCode;

// The part whose hooks a user wrote. Unlike the others' they see positions, and are compiled apart
// from the library, so each back end has its own way to call them.
struct UserVariant {
  static constexpr const char* kName = "UserVariant";
  static constexpr int kWords = 64;

  // A tensor's words. Each dimension then has two: its size and its stride.
  enum TensorWord : u8 { kData, kGradient, kDimensions };

  const UserCode* code = nullptr;  // only the host may follow these two
  const void* cpu_hooks = nullptr;
  bool transforms = false;
  bool hides = false;
  bool adds_gradients = false;  // of its tensors
  u64 words[kWords] = {};       // its parameters, in order; a number takes one

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return transforms || hides; }
};

}  // namespace tilewise::core
