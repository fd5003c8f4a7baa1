// Devices, contexts, launches and copies, over the CUDA driver. A failing driver call throws Error.
#pragma once

#include <atomic>
#include <cstddef>
#include <string>
#include <string_view>

namespace tilewise::cuda {

// 13000 for CUDA 13.0. Needs no GPU. Throws Unavailable when the driver is missing or too old.
int driver_version();

// At least 1. Throws Unavailable, naming the cause, when no GPU can be used.
int device_count();

class Gpu {
 public:
  // Creates no context. Throws InvalidArgument when there is no such device.
  static const Gpu& get(int index);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int architecture() const { return architecture_; }  // 90 for sm_90
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  // The most that a kernel may ask for.
  [[nodiscard]] int shared_bytes_per_block() const { return shared_bytes_per_block_; }
  [[nodiscard]] long long l2_bytes() const { return l2_bytes_; }

 private:
  friend class ContextScope;

  explicit Gpu(int index);
  void* primary_context() const;

  int device_ = 0;
  std::string name_;
  int architecture_ = 0;
  int multiprocessors_ = 0;
  int shared_bytes_per_block_ = 0;
  long long l2_bytes_ = 0;
  mutable std::atomic<void*> context_ = nullptr;
};

// Makes the device's primary context current on this thread, and later restores the previous one.
// Everything below needs one.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

struct Launch {
  unsigned blocks = 0;
  unsigned threads = 0;
  void* stream = nullptr;
  bool overlaps_previous = false;  // programmatic dependent launch
};

// A kernel that takes one struct by value. Its code stays loaded for the life of the process,
// since a captured graph may outlive every plan.
class Kernel {
 public:
  // May be called while a stream is being captured. Only code that waits for the previous kernel
  // by itself, which takes sm_90, may overlap it.
  Kernel(const Gpu& gpu, std::string_view cubin, const char* entry, int shared_bytes,
         bool may_overlap = true);

  // The driver copies the parameters before this returns. A launch of no blocks does nothing.
  void launch(const Launch& launch, const void* parameter_block) const;

 private:
  std::string entry_;
  void* function_ = nullptr;
  int shared_bytes_;
  bool may_overlap_;
};

// Sets `count` 32-bit words, in stream order.
void fill_words(void* address, unsigned value, std::size_t count, void* stream);

// Whether work given to the stream is recorded in a graph, and not run.
bool is_capturing(void* stream);

// Waits for the stream.
void copy_to_host(void* host, const void* device, std::size_t bytes, void* stream);

}  // namespace tilewise::cuda
