// What `tilewise explain` shows of a call that is given only by its shapes. Not installed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tilewise/tensor.hpp>

#include "cuda/accounts.hpp"

namespace tilewise::diagnostics {

// Its tensors are contiguous and aligned.
struct CallSketch {
  DType dtype = DType::BFloat16;
  int batch = 0;
  int queries = 0;
  int keys = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  bool causal = false;
  std::optional<std::int64_t> window_left;
  std::optional<std::int64_t> window_right;
  // As in a KernelSet, and "deterministic". All sequences share a bias, and all heads a mask too.
  std::vector<std::string> features;
  int page_size = 0;  // 0 for no pages
};

struct Explanation {
  cuda::Hardware hardware;
  double visible_pairs = 0;  // of a query and a key inside the band, in all sequences and heads
  std::vector<cuda::KernelAccount> forward;
  std::vector<cuda::KernelAccount> backward;
};

// Checks and plans as a real call does. An empty `architecture` stands for the first GPU.
Explanation explain(const CallSketch& call, const std::string& architecture);

}  // namespace tilewise::diagnostics
