// Copies to a device that never wait for it.
#pragma once

#include <cstddef>

#include "cuda/driver/api.hpp"
#include "cuda/driver/gpu.hpp"

namespace tilewise::cuda {

// Borrows pinned host memory, which is not lent again until the stream has made the copies. The
// process keeps it, since freeing it would wait for the device. Lives inside a ContextScope.
class Upload {
 public:
  Upload(const Gpu& gpu, std::size_t bytes, void* stream);
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  ~Upload();

  [[nodiscard]] void* host() const { return block_.host; }

  void copy(void* device, std::size_t bytes) const;
  // Spreads rows that follow each other from `offset` on the host to `pitch` bytes apart.
  void copy_rows(void* device, std::size_t pitch, std::size_t offset, std::size_t row_bytes,
                 std::size_t rows) const;

 private:
  struct Block {
    void* host = nullptr;
    void* last_use = nullptr;  // an event
  };
  struct Shelf;

  static Shelf& shelf_for(const Gpu& gpu, std::size_t bytes);

  const api::Functions& driver_;
  Shelf& shelf_;
  Block block_;
  void* stream_;
};

}  // namespace tilewise::cuda
