#pragma once

#include <cstddef>
#include <functional>

namespace tilewise {

/// Calls `task(i)` once for each i in [0, count), on any threads, and returns when all are done.
/// Tasks do not throw and never wait for one that has not started, so a plain loop is valid.
using ParallelFor = std::function<void(int count, const std::function<void(int)>& task)>;

/// Where and with what a call runs.
struct Execution {
  /// Scratch memory on the tensors' device, aligned to 16 bytes. Its contents do not matter.
  /// Calls that may overlap in time each need their own.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;

  /// GPU: a `cudaStream_t` or `CUstream` of the device's primary context; null is the default one.
  void* stream = nullptr;

  /// CPU: how many threads to use; 0 takes OpenMP's count.
  int threads = 0;
  /// CPU: replaces OpenMP when set.
  ParallelFor parallel_for = {};
};

}  // namespace tilewise
