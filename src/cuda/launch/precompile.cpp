// Finds the kernels for a kind of call by planning a spread of such calls.
#include <algorithm>
#include <map>

#include "cuda/backend.hpp"
#include "cuda/launch/programs.hpp"
#include "problem/argument.hpp"

namespace tilewise::cuda {
namespace {

constexpr Hardware kH100 = {.multiprocessors = 132, .l2_bytes = 50 << 20};

// Planning looks at an address only for its alignment.
core::Strided aligned_tensor(core::Element type, core::i64 row_stride) {
  alignas(16) static char anywhere = 0;
  return {.data = &anywhere, .row_stride = row_stride, .column_stride = 1, .type = type};
}

core::Features features_of(const KernelRequest& request, core::i64 operand_row_stride) {
  core::Features features;
  for (const std::string& name : request.features) {
    if (name == "softcap") {
      features.get<core::Softcap>().cap = core::Constant::of(1);
    } else if (name == "alibi") {
      features.get<core::Alibi>().slopes = aligned_tensor(core::Element::Float32, 0);
    } else if (name == "bias") {
      features.get<core::Bias>().operand = aligned_tensor(request.type, operand_row_stride);
    } else if (name == "mask") {
      features.get<core::Mask>().operand = aligned_tensor(core::Element::Bool, operand_row_stride);
    } else if (name == "sinks") {
      features.get<core::Sinks>().logits = aligned_tensor(core::Element::Float32, 0);
    } else if (name == "dropout") {
      features.get<core::Dropout>().seed = aligned_tensor(core::Element::Int64, 0).data;
    } else if (name != "backward") {
      problem::fail(
          "feature '", name,
          "' is unknown; expected softcap, alibi, bias, mask, sinks, dropout or backward");
    }
  }
  return features;
}

// Each length lies just past or before one of the planner's thresholds.
std::vector<core::AttentionProblem> sample_problems(const KernelRequest& request) {
  core::AttentionProblem problem;
  problem.kv_heads = 1;
  problem.head_dim = request.head_dim;
  problem.value_dim = request.value_dim;
  problem.scale = core::Constant::of(1);
  problem.q = problem.k = aligned_tensor(request.type, request.head_dim);
  problem.v = problem.out = aligned_tensor(request.type, request.value_dim);

  std::vector<core::AttentionProblem> problems = {problem};
  const auto vary = [&](std::initializer_list<int> values, const auto& set) {
    std::vector<core::AttentionProblem> varied;
    for (core::AttentionProblem each : problems) {
      for (const int value : values) {
        set(each, value);
        varied.push_back(each);
      }
    }
    problems = std::move(varied);
  };
  vary({1, 1024}, [](auto& each, int sequences) { each.batch.sequences = sequences; });
  vary({1, 2, 3, 4}, [](auto& each, int group) { each.heads = group; });
  vary({1, 48, 128, 192, 1024, 3072, 16384},
       [](auto& each, int rows) { each.batch.q_rows = rows; });
  vary({0, 16384}, [](auto& each, int cached) { each.batch.k_rows = each.batch.q_rows + cached; });
  vary({0, core::kMaxLength}, [](auto& each, int right) { each.band.right = right; });
  // Operands with one row for all queries, aligned rows, and unaligned ones.
  vary({0, 16, 1}, [&](auto& each, int stride) {
    each.features = features_of(request, each.batch.q_rows == 1 ? 0 : stride);
  });
  return problems;
}

// With the gradients of Q, K and V, in either mode.
template <class Add>
void add_backward(const core::AttentionProblem& forward, const problem::Overrides& forced,
                  const Add& add) {
  for (const bool deterministic : {false, true}) {
    const BackwardChoice choice = choose_backward(
        {forward, forward.out, {}, forward.q, forward.k, forward.v, {}, deterministic}, kH100,
        forced);
    add(prepare_queries_entry(forward, choice.reads_vectors));
    for (const BackwardPass& pass : choice.passes) {
      add(pass.kernel);
    }
    if (choice.adds_dq) {
      add(finish_dq_entry(forward.q.type, choice.stores_vectors));
    }
  }
}

}  // namespace

std::vector<jit::Program> programs_for(const KernelRequest& request) {
  if (request.architecture != "sm_90" && request.architecture != "sm_90a") {
    problem::fail("architecture is '", request.architecture, "'; there are kernels only for sm_90");
  }
  std::map<std::string, jit::Program> named;
  const auto add = [&](const auto& kernel) {
    if (const std::string name = name_of(kernel); !named.contains(name)) {
      named.emplace(name, program_of(kernel));
    }
  };
  const bool trains = std::ranges::count(request.features, "backward") > 0;
  const auto forced = problem::Overrides::from_environment();
  for (const core::AttentionProblem& problem : sample_problems(request)) {
    const ForwardChoice choice = choose_forward(problem, kH100, forced);
    add(choice.kernel);
    if (choice.grid.schedule.splits > 1) {
      add(combine_entry(choice.kernel));
    }
    if (trains) {
      add_backward(problem, forced, add);
    }
  }
  add(merge_entry(request.type, kFewMergedParts));
  if (trains) {
    add(merge_backward_entry(request.type));
    add(sum_shares_entry());
    add(round_values_entry());
  }

  std::vector<jit::Program> programs;
  programs.reserve(named.size());
  for (auto& [name, program] : named) {
    programs.push_back(std::move(program));
  }
  return programs;
}

}  // namespace tilewise::cuda
