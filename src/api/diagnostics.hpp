// What the command line needs beyond the public API. Not installed.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <tilewise/tensor.hpp>

namespace tilewise::diagnostics {

struct Component {
  std::string backend;  // "cpu" or "cuda"
  std::string name;     // an instruction set, "driver", "nvrtc", or "cuda:0"
  bool available = false;
  bool selected = false;  // the instruction set in use
  std::string detail;     // what it is, or why it is unavailable
};

std::vector<Component> components();

struct KernelSet {
  std::string architecture;  // "sm_90"
  DType dtype = DType::BFloat16;
  int head_dim = 0;
  int value_dim = 0;
  // Used together in each call: any of "softcap", "alibi", "bias", "mask", "sinks" and
  // "dropout". "backward" adds the kernels of the backward pass.
  std::vector<std::string> features;
  // Above 0, the calls are paged, and "float8" and "tree_mask" are features too.
  int page_size = 0;
};

struct CompiledKernel {
  std::string name;
  std::string log;
  bool from_cache = false;
};

// The names of the set's kernels; different sets may share some.
std::vector<std::string> kernel_names(const KernelSet& set);

// Puts one of them into the cache. Needs NVRTC but no GPU; safe from many threads at once.
CompiledKernel precompile(const KernelSet& set, const std::string& name);

std::filesystem::path cache_folder();

void add_nvrtc_folder(const std::filesystem::path& folder);

}  // namespace tilewise::diagnostics
