#include "api/diagnostics.hpp"

#include <limits>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "problem/argument.hpp"

namespace tilewise::diagnostics {
namespace {

// A machine that fills a cache for others may have no driver to hold the compiler's version down.
const jit::Compiler& any_compiler() {
  try {
    cuda::devices();
  } catch (const Unavailable&) {
    return jit::Compiler::find(std::numeric_limits<int>::max());
  }
  return cuda::compiler();
}

std::vector<jit::Program> programs_of(const KernelSet& set) {
  const auto check = [](int dim, int widest) {
    if (dim < 1 || dim > widest) {
      problem::fail("head dimension is ", dim, "; expected 1 to ", widest);
    }
  };
  check(set.head_dim, set.page_size > 0 ? core::kMaxPagedHeadDim : core::kMaxHeadDim);
  check(set.value_dim, core::kMaxHeadDim);
  return cuda::programs_for({set.architecture, static_cast<core::Element>(set.dtype), set.head_dim,
                             set.value_dim, set.features, set.page_size});
}

void add_gpus(std::vector<Component>& found) {
  try {
    int index = 0;
    for (const cuda::DeviceStatus& device : cuda::devices()) {
      const std::string what = device.name + ", sm_" + std::to_string(device.architecture);
      found.push_back({"cuda", "cuda:" + std::to_string(index++), device.missing.empty(), false,
                       device.missing.empty() ? what : device.missing});
    }
  } catch (const Error& error) {
    found.push_back({"cuda", "driver", false, false, error.what()});
  }
}

void add_compiler(std::vector<Component>& found) {
  try {
    const jit::Compiler& compiler = any_compiler();
    found.push_back(
        {"cuda", "nvrtc", true, false, compiler.version() + " at " + compiler.path().string()});
  } catch (const Error& error) {
    found.push_back({"cuda", "nvrtc", false, false, error.what()});
  }
}

}  // namespace

std::vector<Component> components() {
  std::vector<Component> found;
  for (const cpu::InstructionSetStatus& set : cpu::instruction_sets()) {
    found.push_back({"cpu", set.name, set.missing.empty(), set.selected, set.missing});
  }
  add_gpus(found);
  add_compiler(found);
  return found;
}

std::vector<std::string> kernel_names(const KernelSet& set) {
  std::vector<std::string> names;
  for (const jit::Program& program : programs_of(set)) {
    names.push_back(program.name);
  }
  return names;
}

CompiledKernel precompile(const KernelSet& set, const std::string& name) {
  for (const jit::Program& program : programs_of(set)) {
    if (program.name == name) {
      const jit::Binary binary = any_compiler().build(program);
      if (!binary.cache_failure.empty()) {
        throw Error("the kernel cache did not keep " + name + ": " + binary.cache_failure);
      }
      return {name, binary.log, binary.from_cache};
    }
  }
  problem::fail("the set has no kernel named '", name, "'");
}

std::filesystem::path cache_folder() { return jit::cache_folder(); }

void add_nvrtc_folder(const std::filesystem::path& folder) {
  jit::Compiler::add_search_folder(folder);
}

}  // namespace tilewise::diagnostics
