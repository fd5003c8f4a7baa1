#include "cuda/launch/programs.hpp"

#include <array>
#include <type_traits>

#include "cuda/driver/device_headers.hpp"
#include "cuda/kernels/backward_parameters.hpp"
#include "problem/argument.hpp"

namespace tilewise::cuda {
namespace {

using kernels::sm90::BackwardConfig;
using kernels::sm90::ForwardConfig;
using kernels::sm90::OutputPath;

// A constant as source text.
struct Enumerator {
  const char* type;
  int value;
};

std::string text(const std::string& words) { return words; }
std::string text(const char* words) { return words; }
std::string text(int number) { return std::to_string(number); }
std::string text(std::size_t number) { return std::to_string(number); }
std::string text(bool flag) { return flag ? "true" : "false"; }
std::string text(const Enumerator& constant) {
  return std::string(constant.type).append("{").append(text(constant.value)).append("}");
}
std::string text(core::Element type) { return text(Enumerator{"Element", static_cast<int>(type)}); }

template <class... Pieces>
std::string join(const Pieces&... pieces) {
  std::string whole;
  ((whole += text(pieces)), ...);
  return whole;
}

// An aggregate, given all of its fields in order.
template <class First, class... Fields>
std::string aggregate(const char* type, const First& first, const Fields&... fields) {
  return join(type, "{", first, join(", ", fields)..., "}");
}

std::string word_for(core::Element type) {
  return std::string(problem::name_of(static_cast<DType>(type)));
}

template <class... Pieces>
std::string when(bool applies, const Pieces&... pieces) {
  return applies ? join(pieces...) : std::string();
}

// Binding every field by name fails to compile when one is added and forgotten here.
std::string source_of(const ForwardConfig& config) {
  const auto& [type, head_dim, value_dim, warpgroups, tile_columns, stages, q_granule, kv_granule,
               output, packs_heads, scales_first, q_in_registers, takes_turns, skips_rescale, paged,
               page_type, piece_rows, takes_tiles, takes_shares] = config;
  return aggregate("sm90::ForwardConfig", type, head_dim, value_dim, warpgroups, tile_columns,
                   stages, q_granule, kv_granule,
                   Enumerator{"sm90::OutputPath", static_cast<int>(output)}, packs_heads,
                   scales_first, q_in_registers, takes_turns, skips_rescale, paged, page_type,
                   piece_rows, takes_tiles, takes_shares);
}

std::string source_of(const kernels::DecodeConfig& config) {
  const auto& [type, page_type, head_dim, value_dim, warps, tile_columns, stages, granule,
               whole_vectors, plain, scales_first] = config;
  return aggregate("DecodeConfig", type, page_type, head_dim, value_dim, warps, tile_columns,
                   stages, granule, whole_vectors, plain, scales_first);
}

std::string source_of(const BackwardConfig& config) {
  const auto& [type, head_dim, value_dim, key_major, differentiates, writes_rows, writes_dv,
               adds_dq, tile_columns, row_stages, row_value_stages, column_stages,
               column_value_stages, granule, stores_vectors, scales_first] = config;
  return aggregate("sm90::BackwardConfig", type, head_dim, value_dim, key_major, differentiates,
                   writes_rows, writes_dv, adds_dq, tile_columns, row_stages, row_value_stages,
                   column_stages, column_value_stages, granule, stores_vectors, scales_first);
}

std::string source_of(const tile::PartConfig& config) {
  const auto& [operand, type, one_query, transposed, gradient, gradient_in_pairs] = config;
  return aggregate("PartConfig", Enumerator{"OperandPath", static_cast<int>(operand)}, type,
                   one_query, transposed, Enumerator{"GradientPath", static_cast<int>(gradient)},
                   gradient_in_pairs);
}

std::string variant_source(const std::vector<PartChoice>& parts, int tile_columns) {
  std::string list;
  for (const auto& [name, config, acts_on_whole_rows] : parts) {
    list += join(when(!list.empty(), ", "), "AppliedPart<", name, ", ", source_of(config), ", ",
                 tile_columns, ">");
  }
  return join("Variant<", list, ">");
}

std::string variant_name(const std::vector<PartChoice>& parts) {
  constexpr std::array kOperands = {"", "_direct", "_staged", "_aligned"};
  constexpr std::array kGradients = {"", "_dsums", "_dstore", "_dadd"};
  std::string words;
  for (const auto& [name, config, acts_on_whole_rows] : parts) {
    words +=
        join("_", name, when(config.operand != tile::OperandPath::None, "_", word_for(config.type)),
             kOperands.at(static_cast<int>(config.operand)), when(config.one_query, "_row"),
             kGradients.at(static_cast<int>(config.gradient)), when(config.gradient_in_pairs, "2"));
  }
  return words;
}

std::vector<PartChoice> acting_on_whole_rows(std::vector<PartChoice> parts) {
  std::erase_if(parts, [](const PartChoice& part) { return !part.acts_on_whole_rows; });
  return parts;
}

template <class Config>
std::string shape_name(const Config& config) {
  return join(word_for(config.type), "_d", config.head_dim,
              when(config.value_dim != config.head_dim, "_v", config.value_dim));
}

const char* math_for(core::Element type) {
  return type == core::Element::Float64 ? "DoubleMath" : "FloatMath";
}

}  // namespace

jit::Program program_of(const Entry& entry) {
  const std::string source =
      join("#include \"cuda/kernels/", entry.header, "\"\n", "using namespace tilewise::core;\n",
           "using namespace tilewise::tile;\n", "using namespace tilewise::kernels;\n",
           "static_assert(sizeof(", entry.parameters, ") == ", entry.parameter_bytes, ");\n",
           "extern \"C\" __global__ void __launch_bounds__(", entry.threads, ", 1)\n", entry.name,
           "(const __grid_constant__ ", entry.parameters, " parameters) {\n  ", entry.function,
           "(parameters);\n}\n");
  return {entry.name, source, device_headers(), "sm_90a"};
}

std::string name_of(const ForwardKernel& kernel) {
  const ForwardConfig& config = kernel.config;
  return join("tilewise_forward_", shape_name(config), "_", config.tile_rows(), "x",
              config.tile_columns, "x", config.stages,
              when(config.q_granule != tile::kByTma, "_gatherq", config.q_granule),
              when(config.kv_granule != tile::kByTma, "_gatherkv", config.kv_granule),
              when(config.output == OutputPath::Elements, "_scatter"),
              when(config.output == OutputPath::Splits, "_split"),
              when(config.packs_heads, "_pack"), when(config.scales_first, "_prescale"),
              when(config.q_in_registers, "_qreg"), when(config.takes_turns, "_turns"),
              when(config.skips_rescale, "_skip"), when(config.paged, "_paged", config.piece_rows),
              when(config.page_type != config.type, "_", word_for(config.page_type)),
              when(config.takes_shares, "_shares", when(!config.takes_tiles, "_only")),
              variant_name(kernel.parts));
}

jit::Program program_of(const ForwardKernel& kernel) {
  return program_of(Entry{name_of(kernel), "sm90/forward.cuh", kernel.config.threads(),
                          "ForwardParameters", sizeof(kernels::ForwardParameters),
                          join("sm90::forward<", source_of(kernel.config), ", ",
                               variant_source(kernel.parts, kernel.config.tile_columns), ">")});
}

std::string name_of(const DecodeKernel& kernel) {
  const kernels::DecodeConfig& config = kernel.config;
  return join("tilewise_decode_", shape_name(config),
              when(config.page_type != config.type, "_", word_for(config.page_type)), "_",
              config.warps, "x", config.tile_columns, "x", config.stages,
              when(config.granule != 16, "_gather", config.granule),
              when(!config.whole_vectors, "_scatter"), when(config.plain, "_plain"),
              when(config.scales_first, "_prescale"), variant_name(kernel.parts));
}

jit::Program program_of(const DecodeKernel& kernel) {
  return program_of(Entry{name_of(kernel), "decode.cuh", kernel.config.threads(),
                          "DecodeParameters", sizeof(kernels::DecodeParameters),
                          join("decode<", source_of(kernel.config), ", ",
                               variant_source(kernel.parts, kernel.config.tile_columns), ">")});
}

std::string name_of(const BackwardKernel& kernel) {
  const BackwardConfig& config = kernel.config;
  return join("tilewise_backward_", shape_name(config), config.key_major ? "_keys" : "_queries",
              when(config.differentiates, "_ds"),
              when(config.writes_rows, config.key_major ? "_dk" : "_dq"),
              when(config.writes_dv, "_dv"), when(config.adds_dq, "_dq"), "_x", config.tile_columns,
              "_s", config.row_stages, config.row_value_stages, config.column_stages,
              config.column_value_stages,
              when(config.granule != tile::kByTma, "_gather", config.granule),
              when(!config.stores_vectors, "_scatter"), when(config.scales_first, "_prescale"),
              variant_name(kernel.parts));
}

jit::Program program_of(const BackwardKernel& kernel) {
  return program_of(Entry{name_of(kernel), "sm90/backward.cuh", BackwardConfig::kThreads,
                          "BackwardParameters", sizeof(kernels::BackwardParameters),
                          join("sm90::backward<", source_of(kernel.config), ", ",
                               variant_source(kernel.parts, kernel.config.tile_columns), ">")});
}

Entry append_entry(const kernels::AppendConfig& config) {
  const auto& [type, page_type, cos_type, sin_type, width, interleaved] = config;
  return {join("tilewise_append_", word_for(type), "_to_", word_for(page_type), "_x", width, "_by_",
               word_for(cos_type), "_", word_for(sin_type), when(interleaved, "_interleaved")),
          "append.cuh",
          kernels::kRowKernelThreads,
          "AppendProblem",
          sizeof(core::AppendProblem),
          join("append_rows<",
               aggregate("AppendConfig", type, page_type, cos_type, sin_type, width, interleaved),
               ">")};
}

Entry combine_entry(const ForwardKernel& forward) {
  const std::vector<PartChoice> parts = acting_on_whole_rows(forward.parts);
  const core::Element type = forward.config.type;
  return {join("tilewise_combine_", word_for(type), variant_name(parts)),
          "merge.cuh",
          kernels::kRowKernelThreads,
          "CombineParameters",
          sizeof(kernels::CombineParameters),
          join("combine_splits<", type, ", ", variant_source(parts, 16), ">")};
}

Entry join_entry(const core::AttentionProblem& problem) {
  const std::vector<PartChoice> parts = acting_on_whole_rows(choose_parts(problem, true, false));
  return {join("tilewise_join_", word_for(problem.q.type), variant_name(parts)),
          "join_parts.cuh",
          5 * kernels::kRowKernelThreads,  // limits the registers, so that five blocks fit
          "JoinParameters",
          sizeof(kernels::JoinParameters),
          join("join_parts<", problem.q.type, ", ", variant_source(parts, 16), ">")};
}

Entry merge_entry(core::Element type, int capacity) {
  return {join("tilewise_merge_", word_for(type), "_", capacity),
          "merge.cuh",
          kernels::kRowKernelThreads,
          join("MergeParameters<", capacity, ">"),
          sizeof(kernels::MergeParameters<1>) + (capacity - 1) * sizeof(core::Partial),
          join("merge_parts<", type, ", ", math_for(type), ">")};
}

Entry merge_backward_entry(core::Element type) {
  return {join("tilewise_merge_backward_", word_for(type)),
          "merge.cuh",
          kernels::kRowKernelThreads,
          "MergeBackwardProblem",
          sizeof(core::MergeBackwardProblem),
          join("merge_backward<", type, ", ", math_for(type), ">")};
}

Entry prepare_queries_entry(const core::AttentionProblem& problem, bool reads_vectors) {
  const int value_dim = core::round_up(problem.value_dim, 64);
  return {join("tilewise_prepare_", word_for(problem.q.type), "_v", value_dim,
               when(!reads_vectors, "_gather")),
          "query_tiles.cuh",
          kernels::kQueryTileThreads,
          "QueryTileParameters",
          sizeof(kernels::QueryTileParameters),
          join("prepare_queries<", problem.q.type, ", ", reads_vectors, ", ", value_dim, ">")};
}

Entry finish_dq_entry(core::Element type, bool stores_vectors) {
  return {join("tilewise_finish_dq_", word_for(type), when(!stores_vectors, "_scatter")),
          "query_tiles.cuh",
          kernels::kQueryTileThreads,
          "QueryTileParameters",
          sizeof(kernels::QueryTileParameters),
          join("finish_dq<", type, ", ", stores_vectors, ">")};
}

Entry sum_shares_entry() {
  return {"tilewise_sum_shares",          "reduce.cuh", kernels::kRowKernelThreads, "SumParameters",
          sizeof(kernels::SumParameters), "sum_shares"};
}

Entry round_values_entry() {
  return {"tilewise_round_values",          "reduce.cuh",
          kernels::kRowKernelThreads,       "RoundParameters",
          sizeof(kernels::RoundParameters), "round_values"};
}

}  // namespace tilewise::cuda
