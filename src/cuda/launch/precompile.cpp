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
    } else {
      problem::fail("feature '", name, "' is unknown; expected softcap, alibi, bias, mask or sinks");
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

  std::vector<core::AttentionProblem> problems;
  for (const int sequences : {1, 1024}) {
    for (const int group : {1, 2, 3, 4}) {
      for (const int queries : {1, 48, 128, 192, 1024, 3072, 16384}) {
        for (const int keys : {queries, 16384}) {
          for (const int right : {0, core::kMaxLength}) {
            // Operands with one row for all queries, aligned rows, and unaligned ones.
            for (const int operand_row_stride : {0, 16, 1}) {
              problem.batch.sequences = sequences;
              problem.batch.q_rows = queries;
              problem.batch.k_rows = keys;
              problem.heads = group;
              problem.band.right = right;
              problem.features = features_of(request, queries == 1 ? 0 : operand_row_stride);
              problems.push_back(problem);
            }
          }
        }
      }
    }
  }
  return problems;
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
  const auto forced = problem::Overrides::from_environment();
  for (const core::AttentionProblem& problem : sample_problems(request)) {
    const ForwardChoice choice = choose_forward(problem, kH100, forced);
    add(choice.kernel);
    if (choice.schedule.splits > 1) {
      add(CombineKernel{choice.kernel});
    }
  }
  add(MergeKernel{request.type, kFewMergedParts});

  std::vector<jit::Program> programs;
  programs.reserve(named.size());
  for (auto& [name, program] : named) {
    programs.push_back(std::move(program));
  }
  return programs;
}

}  // namespace tilewise::cuda
