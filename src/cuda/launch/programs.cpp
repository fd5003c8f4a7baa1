#include "cuda/launch/programs.hpp"

#include <algorithm>
#include <array>
#include <type_traits>

#include "cuda/driver/device_headers.hpp"
#include "cuda/kernels/backward_parameters.hpp"
#include "jit/digest.hpp"
#include "problem/argument.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::cuda {
namespace {

using kernels::OutputPath;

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
std::string source_of(const kernels::ForwardShape& shape) {
  const auto& [type, kv_type, out_type, head_dim, value_dim, tile_columns, q_granule, kv_granule,
               output, packs_heads, scales_first, full_precision, paged, takes_tiles, takes_shares,
               listed] = shape;
  return aggregate("ForwardShape", type, kv_type, out_type, head_dim, value_dim, tile_columns,
                   q_granule, kv_granule, Enumerator{"OutputPath", static_cast<int>(output)},
                   packs_heads, scales_first, full_precision, paged, takes_tiles, takes_shares,
                   listed);
}

std::string source_of(const kernels::BackwardShape& shape) {
  const auto& [type, head_dim, value_dim, key_major, differentiates, writes_rows, writes_dv,
               adds_dq, tile_columns, granule, stores_vectors, scales_first, full_precision, listed,
               writes_shares] = shape;
  return aggregate("BackwardShape", type, head_dim, value_dim, key_major, differentiates,
                   writes_rows, writes_dv, adds_dq, tile_columns, granule, stores_vectors,
                   scales_first, full_precision, listed, writes_shares);
}

std::string source_of(const kernels::sm80::WarpGrid& grid) {
  const auto& [row_tiles, groups, parts, rows_stay_global] = grid;
  return aggregate("sm80::WarpGrid", row_tiles, groups, parts, rows_stay_global);
}

std::string source_of(const kernels::DecodeConfig& config) {
  const auto& [type, query_type, page_type, head_dim, value_dim, warps, tile_columns, stages,
               granule, whole_vectors, plain, scales_first, is_crew, is_latent,
               least_shared_bytes] = config;
  return aggregate("DecodeConfig", type, query_type, page_type, head_dim, value_dim, warps,
                   tile_columns, stages, granule, whole_vectors, plain, scales_first, is_crew,
                   is_latent, least_shared_bytes);
}

std::string source_of(const tile::PartConfig& config) {
  const auto& [operand, type, one_query, transposed, gradient, gradient_in_vectors] = config;
  return aggregate("PartConfig", Enumerator{"OperandPath", static_cast<int>(operand)}, type,
                   one_query, transposed, Enumerator{"GradientPath", static_cast<int>(gradient)},
                   gradient_in_vectors);
}

std::string variant_source(const std::vector<PartChoice>& parts, int tile_columns) {
  std::string list;
  for (const auto& [name, config, acts_on_whole_rows, code] : parts) {
    list += join(when(!list.empty(), ", "),
                 code != nullptr ? "UserPart<tilewise::user::Hooks" : join("AppliedPart<", name),
                 ", ", source_of(config), ", ", tile_columns, ">");
  }
  return join("Variant<", list, ">");
}

std::string variant_name(const std::vector<PartChoice>& parts) {
  constexpr std::array kOperands = {"", "_direct", "_staged", "_aligned"};
  constexpr std::array kGradients = {"", "_dsums", "_dstore", "_dadd"};
  std::string words;
  for (const auto& [name, config, acts_on_whole_rows, code] : parts) {
    words += join("_", name, code != nullptr ? join("_", jit::Digest().add(code->text).hex()) : "",
                  when(config.operand != tile::OperandPath::None, "_", word_for(config.type)),
                  kOperands.at(static_cast<int>(config.operand)), when(config.one_query, "_row"),
                  kGradients.at(static_cast<int>(config.gradient)),
                  when(config.gradient_in_vectors, "2"));
  }
  return words;
}

std::string user_source(const std::vector<PartChoice>& parts) {
  const auto user =
      std::ranges::find_if(parts, [](const PartChoice& part) { return part.code != nullptr; });
  return user == parts.end() ? "" : "#include \"cuda/tile/user_part.cuh\"\n" + user->code->text;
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

template <class Shape>
std::string precision_name(const Shape& shape) {
  return join(when(shape.type == core::Element::Float32 && !shape.full_precision, "_tf32"),
              when(shape.scales_first && !shape.full_precision, "_prescale"));
}

// What is particular to a schedule: the end of a kernel's name, and how it is instantiated.
struct ScheduleText {
  std::string schedule;
  std::string config;
};

std::string tiles_name(const kernels::sm80::WarpGrid& grid) {
  return join("_warps", grid.row_tiles, "x", grid.groups, "x", grid.parts,
              when(grid.rows_stay_global, "_global"));
}

std::string schedule_name(const kernels::sm80::ForwardConfig& config) { return tiles_name(config); }

std::string schedule_name(const kernels::sm80::BackwardConfig& config) {
  return join(tiles_name(config), "_p", config.score_parts, "_s", config.stages);
}

std::string schedule_name(const kernels::sm90::ForwardConfig& config) {
  return join("x", config.stages, when(config.piece_rows > 0, "_pieces", config.piece_rows),
              when(config.chunk_columns > 0, "_chunks", config.chunk_columns),
              when(config.q_in_registers, "_qreg"), when(config.takes_turns, "_turns"),
              when(config.staged_panels > 0, "_staged", config.staged_panels));
}

std::string schedule_name(const kernels::sm90::BackwardConfig& config) {
  return join("_s", config.row_stages, config.row_value_stages, config.column_stages,
              config.column_value_stages,
              when(config.held_columns > 0, "_held", config.held_columns),
              when(config.is_paired, "_paired"), when(config.is_ordered, "_ordered"),
              when(config.stores_with_tma, "_staged",
                   when(config.staged_panels > 0, config.staged_panels)));
}

ScheduleText text_of(const kernels::sm80::ForwardConfig& config, const std::string& shape) {
  return {"sm80", aggregate("sm80::ForwardConfig", shape,
                            source_of(static_cast<const kernels::sm80::WarpGrid&>(config)))};
}

ScheduleText text_of(const kernels::sm80::BackwardConfig& config, const std::string& shape) {
  return {"sm80", aggregate("sm80::BackwardConfig", shape,
                            source_of(static_cast<const kernels::sm80::WarpGrid&>(config)),
                            config.score_parts, config.stages)};
}

ScheduleText text_of(const kernels::sm90::ForwardConfig& config, const std::string& shape) {
  return {"sm90", aggregate("sm90::ForwardConfig", shape, config.warpgroups, config.stages,
                            config.piece_rows, config.chunk_columns, config.q_in_registers,
                            config.takes_turns, config.staged_panels)};
}

ScheduleText text_of(const kernels::sm90::BackwardConfig& config, const std::string& shape) {
  return {"sm90", aggregate("sm90::BackwardConfig", shape, config.row_stages,
                            config.row_value_stages, config.column_stages,
                            config.column_value_stages, config.held_columns, config.is_paired,
                            config.is_ordered, config.stores_with_tma, config.staged_panels)};
}

template <class Kernel>
std::string schedule_name_of(const Kernel& kernel) {
  return kernel.visit([](const auto& choice) { return schedule_name(choice.config); });
}

template <class Kernel>
Entry scheduled_entry(const Kernel& kernel, const char* pass, const char* parameters,
                      std::size_t parameter_bytes) {
  return kernel.visit([&](const auto& choice) {
    const auto [schedule, config] = text_of(choice.config, source_of(kernel.shape()));
    return Entry{name_of(kernel),
                 join(schedule, "/", pass, ".cuh"),
                 choice.config.threads(),
                 parameters,
                 parameter_bytes,
                 join(schedule, "::", pass, "<", config, ", ",
                      variant_source(choice.parts, choice.config.score_columns()), ">"),
                 choice.config.full_precision,
                 1,
                 user_source(choice.parts)};
  });
}

}  // namespace

jit::Program program_of(const Entry& entry, const Hardware& hardware) {
  const std::string source = join(
      "#define TILEWISE_ARCHITECTURE ", hardware.instructions, "\n",
      "#define TILEWISE_FULL_PRECISION ", entry.full_precision, "\n", "#define TILEWISE_HAS_TWINS ",
      entry.has_twins, "\n", "#include \"cuda/kernels/", entry.header, "\"\n", entry.user_source,
      "using namespace tilewise::core;\n", "using namespace tilewise::tile;\n",
      "using namespace tilewise::kernels;\n", "static_assert(sizeof(", entry.parameters,
      ") == ", entry.parameter_bytes, ");\n", "extern \"C\" __global__ void __launch_bounds__(",
      entry.threads, ", ", entry.blocks, ")\n", when(entry.has_twins, "__cluster_dims__(2)\n"),
      entry.name, "(const __grid_constant__ ", entry.parameters, " parameters) {\n  ",
      entry.function, "(parameters);\n}\n");
  return {entry.name, source, device_headers(),
          join("sm_", hardware.architecture, when(hardware.architecture == kHopper, "a"))};
}

std::string name_of(const ForwardKernel& kernel) {
  const kernels::ForwardShape& shape = kernel.shape();
  const int usual_granule = kernel.on_hopper() != nullptr ? tile::kByTma : 16;
  return join("tilewise_forward_", shape_name(shape), precision_name(shape), "_",
              kernel.tile_rows(), "x", shape.tile_columns, schedule_name_of(kernel),
              when(shape.q_granule != usual_granule, "_gatherq", shape.q_granule),
              when(shape.kv_granule != usual_granule, "_gatherkv", shape.kv_granule),
              when(shape.out_type != shape.type, "_to_", word_for(shape.out_type)),
              when(shape.output == OutputPath::Elements, "_scatter"),
              when(shape.output == OutputPath::Splits, "_split"), when(shape.packs_heads, "_pack"),
              when(shape.paged, "_paged"),
              when(shape.kv_type != shape.type, "_", word_for(shape.kv_type)),
              when(shape.takes_shares, "_shares", when(!shape.takes_tiles, "_only")),
              when(shape.listed, "_listed"), variant_name(kernel.parts()));
}

Entry entry_of(const ForwardKernel& kernel) {
  return scheduled_entry(kernel, "forward", "ForwardParameters",
                         sizeof(kernels::ForwardParameters));
}

std::string name_of(const DecodeKernel& kernel) {
  const kernels::DecodeConfig& config = kernel.config;
  return join("tilewise_decode_", shape_name(config),
              when(config.query_type != config.type, "_", word_for(config.query_type)),
              when(config.page_type != config.type, "_", word_for(config.page_type)), "_",
              config.warps, "x", config.tile_columns, "x", config.stages,
              when(config.is_crew, "_crew"), when(config.is_latent, "_latent"),
              when(config.granule != 16, "_gather", config.granule),
              when(!config.whole_vectors, "_scatter"), when(config.plain, "_plain"),
              when(config.scales_first, "_prescale"), variant_name(kernel.parts));
}

Entry entry_of(const DecodeKernel& kernel) {
  return {name_of(kernel),
          "decode.cuh",
          kernel.config.threads(),
          "DecodeParameters",
          sizeof(kernels::DecodeParameters),
          join("decode<", source_of(kernel.config), ", ",
               variant_source(kernel.parts, kernel.config.tile_columns), ">")};
}

std::string name_of(const BackwardKernel& kernel) {
  const kernels::BackwardShape& shape = kernel.shape();
  const int usual_granule = kernel.on_hopper() != nullptr ? tile::kByTma : 16;
  return join("tilewise_backward_", shape_name(shape), precision_name(shape),
              shape.key_major ? "_keys" : "_queries", when(shape.differentiates, "_ds"),
              when(shape.writes_rows, shape.key_major ? "_dk" : "_dq"),
              when(shape.writes_dv, "_dv"), when(shape.adds_dq, "_dq"), "_x", shape.tile_columns,
              schedule_name_of(kernel),
              when(shape.granule != usual_granule, "_gather", shape.granule),
              when(!shape.stores_vectors, "_scatter"), when(shape.listed, "_listed"),
              when(shape.writes_shares, "_shares"), variant_name(kernel.parts()));
}

Entry entry_of(const BackwardKernel& kernel) {
  Entry entry = scheduled_entry(kernel, "backward", "BackwardParameters",
                                sizeof(kernels::BackwardParameters));
  entry.has_twins = blocks_per_item(kernel) == 2;
  return entry;
}

Entry quantize_entry(const kernels::QuantizeConfig& config) {
  const auto& [type, head_dim, value_dim, reads_vectors] = config;
  return {
      join("tilewise_quantize_", shape_name(config), when(!reads_vectors, "_gather")),
      "quantize.cuh",
      config.threads(),
      "QuantizeParameters",
      sizeof(kernels::QuantizeParameters),
      join("quantize<", aggregate("QuantizeConfig", type, head_dim, value_dim, reads_vectors), ">"),
      false,
      std::max(512 / config.threads(), 1)};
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
  const std::vector<PartChoice> parts = acting_on_whole_rows(forward.parts());
  const core::Element type = forward.shape().out_type;
  return {join("tilewise_combine_", word_for(type), variant_name(parts)),
          "merge.cuh",
          kernels::kRowKernelThreads,
          "CombineParameters",
          sizeof(kernels::CombineParameters),
          join("combine_splits<", type, ", ", variant_source(parts, 16), ">"),
          type == core::Element::Float32};
}

Entry join_entry(const core::AttentionProblem& problem) {
  const std::vector<PartChoice> parts = acting_on_whole_rows(choose_parts(problem, true, false));
  return {join("tilewise_join_", word_for(problem.out.type), variant_name(parts)),
          "join_parts.cuh",
          5 * kernels::kRowKernelThreads,  // limits the registers, so that five blocks fit
          "JoinParameters",
          sizeof(kernels::JoinParameters),
          join("join_parts<", problem.out.type, ", ", variant_source(parts, 16), ">"),
          problem.out.type == core::Element::Float32};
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

Entry prepare_queries_entry(const core::AttentionProblem& problem, const BackwardChoice& choice) {
  const kernels::PrepareConfig config = {problem.q.type,
                                         core::round_up(choice.query_tile_rows, 64),
                                         core::round_up(problem.value_dim, 64),
                                         choice.reads_vectors,
                                         problem.has_guard_bits,
                                         choice.is_relayed()};
  const auto& [type, rows, value_dim, reads_vectors, has_guard_bits, is_relayed] = config;
  return {join("tilewise_prepare_", word_for(type), "_", rows, "x", value_dim,
               when(problem.allows_tf32, "_tf32"), when(!reads_vectors, "_gather"),
               when(has_guard_bits, "_guarded"), when(is_relayed, "_relayed")),
          "prepare.cuh",
          config.threads(),
          "QueryTileParameters",
          sizeof(kernels::QueryTileParameters),
          join("prepare_queries<",
               aggregate("PrepareConfig", type, rows, value_dim, reads_vectors, has_guard_bits,
                         is_relayed),
               ">"),
          needs_full_precision(problem),
          config.resident_blocks()};
}

Entry finish_entry(core::Element type, bool stores_vectors) {
  return {join("tilewise_finish_", word_for(type), when(!stores_vectors, "_scatter")),
          "finish.cuh",
          kernels::kQueryTileThreads,
          "FinishParameters",
          sizeof(kernels::FinishParameters),
          join("finish<", type, ", ", stores_vectors, ">"),
          false,
          4};
}

Entry clear_counter_entry() {
  return {"tilewise_clear_counter",           "clear_counter.cuh", 1, "CounterParameters",
          sizeof(kernels::CounterParameters), "clear_counter"};
}

Entry summarize_mask_entry() {
  return {"tilewise_summarize_mask", "list_tiles.cuh", kernels::kRowKernelThreads, "MaskSummary",
          sizeof(core::MaskSummary), "summarize_mask"};
}

Entry list_tiles_entry(kernels::Side side) {
  return {join("tilewise_list_tiles_of_", side == kernels::Side::Keys ? "keys" : "queries"),
          "list_tiles.cuh",
          kernels::kRowKernelThreads,
          "ListParameters",
          sizeof(kernels::ListParameters),
          join("list_tiles<", Enumerator{"Side", static_cast<int>(side)}, ">")};
}

Entry order_items_entry() {
  return {"tilewise_order_items",          "list_tiles.cuh",
          kernels::kOrderThreads,          "ListParameters",
          sizeof(kernels::ListParameters), "order_items"};
}

Entry sum_shares_entry() {
  return {"tilewise_sum_shares",          "reduce.cuh", kernels::kRowKernelThreads, "SumParameters",
          sizeof(kernels::SumParameters), "sum_shares"};
}

Entry round_slices_entry(core::Element type, bool stores_vectors) {
  return {join("tilewise_round_slices_", word_for(type), when(!stores_vectors, "_scatter")),
          "reduce.cuh",
          kernels::kRowKernelThreads,
          "RoundParameters",
          sizeof(kernels::RoundParameters),
          join("round_slices<", type, ", ", stores_vectors, ">")};
}

Entry round_values_entry() {
  return {"tilewise_round_values",          "reduce.cuh",
          kernels::kRowKernelThreads,       "RoundParameters",
          sizeof(kernels::RoundParameters), "round_values"};
}

}  // namespace tilewise::cuda
