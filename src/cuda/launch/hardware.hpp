// What the planners know of a GPU.
#pragma once

#include <string_view>

#include "core/problem.hpp"
#include "problem/overrides.hpp"

namespace tilewise::cuda {

inline constexpr int kOldestArchitecture = 80;
inline constexpr int kHopper = 90;

struct Hardware {
  int multiprocessors = 0;
  core::i64 l2_bytes = 0;
  int architecture = kHopper;     // 90 for sm_90
  int instructions = kHopper;     // the architecture whose instructions and schedule kernels use
  int shared_bytes = 227 * 1024;  // the most that a block may have

  // A typical card, for compiling with no GPU at hand.
  static Hardware of_architecture(int architecture);

  // The same for a name such as "sm_80"; Hopper's "sm_90a" is taken too.
  static Hardware named(std::string_view name);

  // Tests make a GPU stand in for an older or a smaller one.
  [[nodiscard]] Hardware as_forced(const problem::Overrides& forced) const;

  // The other schedule, FlashAttention-2's, serves every GPU, FP32 and the widest heads.
  [[nodiscard]] bool takes_hopper_schedule(const core::AttentionProblem& problem) const;

  // Throws InvalidArgument for FP8 products, unless Hopper's schedule can take them.
  void check_products(const core::AttentionProblem& problem) const;

  // How many blocks of this size fit in one multiprocessor's shared memory.
  [[nodiscard]] int blocks_fitting(int block_bytes) const {
    constexpr int kReservedBytes = 1024;
    return (shared_bytes + kReservedBytes) / (block_bytes + kReservedBytes);
  }
};

}  // namespace tilewise::cuda
