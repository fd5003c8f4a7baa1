#pragma once

#include <cstddef>
#include <memory>

#include "cpu/kernels.hpp"

namespace tilewise::cpu {

// Uninitialised memory that starts on a cache line. Aligned by hand, because the C library does
// not reuse large aligned allocations well, and fresh pages cost a fault each.
class AlignedBuffer {
 public:
  explicit AlignedBuffer(std::size_t bytes) : storage_(::operator new(bytes + kCacheLine)) {
    void* start = storage_.get();
    std::size_t space = bytes + kCacheLine;
    data_ = static_cast<std::byte*>(std::align(kCacheLine, bytes, start, space));
  }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  struct Free {
    void operator()(void* storage) const { ::operator delete(storage); }
  };

  std::unique_ptr<void, Free> storage_;
  std::byte* data_;
};

}  // namespace tilewise::cpu
