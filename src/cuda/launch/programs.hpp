// The few lines of source that instantiate each kernel. A name and an architecture determine a
// program. The name is also the entry point's, so profilers show it.
#pragma once

#include <string>

#include "cuda/kernels/append_config.hpp"
#include "cuda/launch/backward_choice.hpp"
#include "cuda/launch/paged_choice.hpp"
#include "jit/compiler.hpp"

namespace tilewise::cuda {

// A kernel that passes its one parameter block to a function.
struct Entry {
  std::string name;
  std::string header;
  int threads;
  std::string parameters;
  std::size_t parameter_bytes;
  std::string function;
  bool full_precision = false;
  int blocks = 1;                // that must fit in one multiprocessor's registers
  std::string user_source = {};  // what the function needs of a user's variant
  bool has_twins = false;        // blocks run in clusters of two

  [[nodiscard]] static int shared_bytes() { return 0; }
};

// A parameter block is copied whole, so few parts get a small one.
inline constexpr int kFewMergedParts = 8;

Entry append_entry(const kernels::AppendConfig& config);
Entry combine_entry(const ForwardKernel& forward);
Entry join_entry(const core::AttentionProblem& problem);
Entry merge_entry(core::Element type, int capacity);
Entry merge_backward_entry(core::Element type);
Entry prepare_queries_entry(const core::AttentionProblem& problem, const BackwardChoice& choice);
Entry finish_entry(core::Element type, bool stores_vectors);
Entry quantize_entry(const kernels::QuantizeConfig& config);
Entry clear_counter_entry();
Entry summarize_mask_entry();
Entry list_tiles_entry(kernels::Side side);
Entry order_items_entry();
Entry sum_shares_entry();
Entry round_values_entry();
Entry round_slices_entry(core::Element type, bool stores_vectors);

inline const std::string& name_of(const Entry& entry) { return entry.name; }
std::string name_of(const ForwardKernel& kernel);
std::string name_of(const DecodeKernel& kernel);
std::string name_of(const BackwardKernel& kernel);

inline Entry entry_of(const Entry& entry) { return entry; }
Entry entry_of(const ForwardKernel& kernel);
Entry entry_of(const DecodeKernel& kernel);
Entry entry_of(const BackwardKernel& kernel);

jit::Program program_of(const Entry& entry, const Hardware& hardware);

}  // namespace tilewise::cuda
