#include "cuda/launch/programs.hpp"

#include <array>
#include <sstream>

#include "cuda/driver/device_headers.hpp"
#include "cuda/kernels/parameters.hpp"
#include "problem/argument.hpp"

namespace tilewise::cuda {
namespace {

using kernels::sm90::ForwardConfig;
using std::to_string;

std::string type_name(core::Element type) {
  return std::string(problem::name_of(static_cast<DType>(type)));
}

template <class Enum>
std::string enumerator(const char* type, Enum value) {
  return std::string(type) + "{" + to_string(static_cast<int>(value)) + "}";
}

std::string source_of(const ForwardConfig& config) {
  std::ostringstream text;
  text << std::boolalpha << "sm90::ForwardConfig{.type = " << enumerator("Element", config.type)
       << ", .head_dim = " << to_string(config.head_dim)
       << ", .value_dim = " << to_string(config.value_dim)
       << ", .warpgroups = " << config.warpgroups << ", .tile_keys = " << config.tile_keys
       << ", .stages = " << config.stages << ", .q_granule = " << config.q_granule
       << ", .kv_granule = " << config.kv_granule
       << ", .output = " << enumerator("sm90::OutputPath", config.output)
       << ", .packs_heads = " << config.packs_heads << ", .scales_first = " << config.scales_first
       << ", .q_in_registers = " << config.q_in_registers
       << ", .takes_turns = " << config.takes_turns
       << ", .skips_rescale = " << config.skips_rescale << "}";
  return text.str();
}

std::string variant_source(const std::vector<PartChoice>& parts, int tile_keys) {
  std::string list;
  for (const auto& [name, operand] : parts) {
    list += std::string(list.empty() ? "" : ", ") + "AppliedPart<" + name + ", OperandConfig{" +
            enumerator("OperandPath", operand.path) + ", " + enumerator("Element", operand.type) +
            (operand.one_row ? ", true}, " : ", false}, ") + to_string(tile_keys) + ">";
  }
  return "Variant<" + list + ">";
}

std::string variant_name(const std::vector<PartChoice>& parts) {
  constexpr std::array kPaths = {"", "_direct", "_staged", "_aligned"};
  std::string text;
  for (const auto& [name, operand] : parts) {
    text += std::string("_") + name;
    if (operand.path != tile::OperandPath::None) {
      text += std::string("_") + type_name(operand.type) + kPaths.at(static_cast<int>(operand.path)) +
              (operand.one_row ? "_row" : "");
    }
  }
  return text;
}

// Splits are joined with no tile at hand, so only parts without an operand can matter.
std::vector<PartChoice> row_parts(const CombineKernel& kernel) {
  std::vector<PartChoice> parts = kernel.forward.parts;
  std::erase_if(parts,
                [](const PartChoice& part) { return part.operand.path != tile::OperandPath::None; });
  return parts;
}

struct Entry {
  std::string name;
  const char* header;
  int threads;
  std::string parameters;
  std::size_t parameter_bytes;
  std::string function;
};

jit::Program program_of(const Entry& entry) {
  const std::string source =
      std::string("#include \"cuda/kernels/") + entry.header + "\"\n" +
      "using namespace tilewise::core;\n"
      "using namespace tilewise::tile;\n"
      "using namespace tilewise::kernels;\n"
      "static_assert(sizeof(" + entry.parameters + ") == " + to_string(entry.parameter_bytes) + ");\n" +
      "extern \"C\" __global__ void __launch_bounds__(" + to_string(entry.threads) + ", 1)\n" +
      entry.name + "(const __grid_constant__ " + entry.parameters + " parameters) {\n  " +
      entry.function + "(parameters);\n}\n";
  return {entry.name, source, device_headers(), "sm_90a"};
}

}  // namespace

std::string name_of(const ForwardKernel& kernel) {
  const ForwardConfig& config = kernel.config;
  std::string name = "tilewise_forward_" + type_name(config.type);
  const auto add = [&](bool applies, const char* word, int number = 0) {
    if (applies) {
      name += word;
      name += number == 0 ? "" : to_string(number);
    }
  };
  add(true, "_d", config.head_dim);
  add(config.value_dim != config.head_dim, "_v", config.value_dim);
  add(true, "_", config.tile_rows());
  add(true, "x", config.tile_keys);
  add(true, "x", config.stages);
  add(config.q_granule != kernels::sm90::kByTma, "_gatherq", config.q_granule);
  add(config.kv_granule != kernels::sm90::kByTma, "_gatherkv", config.kv_granule);
  add(config.output == kernels::sm90::OutputPath::Elements, "_scatter");
  add(config.output == kernels::sm90::OutputPath::Splits, "_split");
  add(config.packs_heads, "_pack");
  add(config.scales_first, "_prescale");
  add(config.q_in_registers, "_qreg");
  add(config.takes_turns, "_turns");
  add(config.skips_rescale, "_skip");
  return name + variant_name(kernel.parts);
}

std::string name_of(const CombineKernel& kernel) {
  return "tilewise_combine_" + type_name(kernel.forward.config.type) +
         variant_name(row_parts(kernel));
}

std::string name_of(const MergeKernel& kernel) {
  return "tilewise_merge_" + type_name(kernel.type) + "_" + to_string(kernel.capacity);
}

jit::Program program_of(const ForwardKernel& kernel) {
  return program_of(Entry{name_of(kernel), "sm90/forward.cuh", kernel.config.threads(),
                          "ForwardParameters", sizeof(kernels::ForwardParameters),
                          "sm90::forward<" + source_of(kernel.config) + ", " +
                              variant_source(kernel.parts, kernel.config.tile_keys) + ">"});
}

jit::Program program_of(const CombineKernel& kernel) {
  return program_of(Entry{name_of(kernel), "merge.cuh", kernels::kMergeThreads, "CombineParameters",
                          sizeof(kernels::CombineParameters),
                          "combine_splits<" + enumerator("Element", kernel.forward.config.type) +
                              ", " + variant_source(row_parts(kernel), 16) + ">"});
}

jit::Program program_of(const MergeKernel& kernel) {
  const std::size_t bytes =
      sizeof(kernels::MergeParameters<1>) + (kernel.capacity - 1) * sizeof(core::Partial);
  return program_of(
      Entry{name_of(kernel), "merge.cuh", kernels::kMergeThreads,
            "MergeParameters<" + to_string(kernel.capacity) + ">", bytes,
            "merge_parts<" + enumerator("Element", kernel.type) +
                (kernel.type == core::Element::Float64 ? ", DoubleMath>" : ", FloatMath>")});
}

}  // namespace tilewise::cuda
