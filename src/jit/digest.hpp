// A 128-bit FNV-1a hash, for cache keys and checksums. It guards against accidents only: the
// cache folder's permissions keep other people out.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tilewise::jit {

class Digest {
 public:
  static constexpr std::size_t kHexDigits = 32;

  // The length goes in too, so that ("ab", "c") and ("a", "bc") differ.
  Digest& add(std::string_view field) {
    mix(std::to_string(field.size()) + ":");
    mix(field);
    return *this;
  }

  [[nodiscard]] std::string hex() const {
    std::string digits;
    for (std::size_t place = kHexDigits; place-- > 0;) {
      digits += "0123456789abcdef"[static_cast<unsigned>(state_ >> (4 * place)) & 0xfU];
    }
    return digits;
  }

 private:
  using Word = __uint128_t;
  static constexpr Word kPrime = (Word{1} << 88) | 0x13b;

  void mix(std::string_view bytes) {
    for (const char byte : bytes) {
      state_ = (state_ ^ static_cast<unsigned char>(byte)) * kPrime;
    }
  }

  Word state_ = (Word{0x6c62272e07bb0142} << 64) | 0x62b821756295c58d;
};

}  // namespace tilewise::jit
