// What the rest of the library may ask of the CUDA back end.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <tilewise/execution.hpp>

#include "core/append.hpp"
#include "core/problem.hpp"
#include "jit/compiler.hpp"

namespace tilewise::cuda {

struct DeviceStatus {
  std::string name;
  int architecture = 0;  // 90 for sm_90
  std::string missing;   // why no kernel can run on it; empty when they can
};

// Throws Unavailable, naming the cause, when there is no driver or no GPU.
std::vector<DeviceStatus> devices();

// The compiler that kernels for this machine's driver are built with. Throws Unavailable.
const jit::Compiler& compiler();

class ForwardPlan {
 public:
  ForwardPlan(const core::AttentionProblem& problem, int device);

  [[nodiscard]] std::size_t workspace_bytes() const;

  // `problem` differs from the planned one only in its addresses.
  void run(const core::AttentionProblem& problem, const Execution& execution) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

class PagedPlan {
 public:
  PagedPlan(const core::AttentionProblem& problem, int device);

  [[nodiscard]] std::size_t workspace_bytes() const;

  // `problem` differs from the planned one only in its addresses.
  void run(core::AttentionProblem problem, const Execution& execution) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

class BackwardPlan {
 public:
  BackwardPlan(const core::BackwardProblem& problem, int device);

  [[nodiscard]] std::size_t workspace_bytes() const;

  // `problem` differs from the planned one only in its addresses.
  void run(const core::BackwardProblem& problem, const Execution& execution) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

void merge_backward(const core::MergeBackwardProblem& problem, int device,
                    const Execution& execution);

void merge(const core::MergeProblem& problem, std::span<const core::Partial> parts, int device,
           const Execution& execution);

void append(const core::AppendProblem& problem, int device, const Execution& execution);

// Waits for the stream. Only the checking mode uses it.
std::vector<core::i64> read_back(const core::IndexArray& array, int count, int device,
                                 void* stream);

// A set of calls to have kernels for.
struct KernelRequest {
  std::string architecture;  // "sm_90"
  core::Element type = core::Element::BFloat16;
  int head_dim = 0;
  int value_dim = 0;
  // Used together in each call: any of "softcap", "alibi", "bias", "mask", "sinks" and
  // "dropout", "tf32" and "quantize". "backward" adds the kernels of the backward pass.
  std::vector<std::string> features;
  // Above 0, the calls are paged, and "float8", "tree_mask" and "latent" are features too.
  int page_size = 0;
};

// The kernels that such calls use on 16-byte-aligned tensors of any length. Needs no GPU.
std::vector<jit::Program> programs_for(const KernelRequest& request);

}  // namespace tilewise::cuda
