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
    } else if (name == "tree_mask") {
      features.get<core::TreeMask>().operand = aligned_tensor(core::Element::Bool, 0);
    } else if (name == "float8") {
      features.get<core::KeyScale>().scales = features.get<core::ValueScale>().scales =
          aligned_tensor(core::Element::Float32, 0);
    } else if (name != "backward") {
      problem::fail("feature '", name,
                    "' is unknown; expected softcap, alibi, bias, mask, sinks, dropout, tree_mask, "
                    "float8 or backward");
    }
  }
  return features;
}

// Calls of one kind, in every combination of the values that have been varied.
class Samples {
 public:
  explicit Samples(const KernelRequest& request) : problems_(1) {
    core::AttentionProblem& problem = problems_.front();
    problem.kv_heads = 1;
    problem.head_dim = request.head_dim;
    problem.value_dim = request.value_dim;
    problem.scale = core::Constant::of(1);
    problem.q = problem.k = aligned_tensor(request.type, request.head_dim);
    problem.v = problem.out = aligned_tensor(request.type, request.value_dim);

    // Each length lies just past or before one of the planner's thresholds.
    vary({1, 1024}, [](auto& each, int sequences) { each.batch.sequences = sequences; });
    vary({1, 2, 3, 4}, [](auto& each, int group) { each.heads = group; });
    vary({1, 48, 128, 192, 1024, 3072, 16384},
         [](auto& each, int rows) { each.batch.q_rows = rows; });
    vary({0, core::kMaxLength}, [](auto& each, int right) { each.band.right = right; });
  }

  template <class Set>
  Samples& vary(std::initializer_list<int> values, const Set& set) {
    std::vector<core::AttentionProblem> varied;
    for (core::AttentionProblem each : problems_) {
      for (const int value : values) {
        set(each, value);
        varied.push_back(each);
      }
    }
    problems_ = std::move(varied);
    return *this;
  }

  [[nodiscard]] std::vector<core::AttentionProblem> problems() const { return problems_; }

 private:
  std::vector<core::AttentionProblem> problems_;
};

std::vector<core::AttentionProblem> dense_problems(const KernelRequest& request) {
  return Samples(request)
      .vary({0, 16384},
            [](auto& each, int cached) { each.batch.k_rows = each.batch.q_rows + cached; })
      // Operands with one row for all queries, aligned rows, and unaligned ones.
      .vary({0, 16, 1},
            [&](auto& each, int stride) {
              each.features = features_of(request, each.batch.q_rows == 1 ? 0 : stride);
            })
      .problems();
}

std::vector<core::AttentionProblem> paged_problems(const KernelRequest& request) {
  const auto indices_if = [](int given) {
    return core::IndexArray{given != 0 ? aligned_tensor(core::Element::Int32, 0).data : nullptr, 1};
  };
  return Samples(request)
      .vary({request.page_size},
            [&](auto& each, int size) {
              each.batch.k_rows = core::kMaxLength;
              each.pages = {{indices_if(1)}, size, 1};
              each.features = features_of(request, 0);
              if (std::ranges::count(request.features, "float8") > 0) {
                each.k.type = each.v.type = core::Element::Float8E4M3;
              }
            })
      .vary({0, 1}, [&](auto& each, int ragged) { each.batch.q_offsets = indices_if(ragged); })
      .vary({0, 1},
            [&](auto& each, int shared) {
              const bool may_decode = each.batch.packed() || each.batch.q_rows == 1;
              each.shared_prefixes.table.entries = indices_if(may_decode ? shared : 0);
            })
      .problems();
}

template <class Add>
void add_paged(const core::AttentionProblem& problem, const problem::Overrides& forced,
               const Add& add) {
  const PagedChoice choice = choose_paged(problem, kH100, forced);
  if (choice.forward) {
    add(choice.forward->kernel);
  }
  if (choice.decode) {
    add(*choice.decode);
    add(join_entry(problem));
    // Rotary tables come in FP32 or in the keys' type.
    for (const core::Element angles : {core::Element::Float32, problem.q.type}) {
      add(append_entry({problem.q.type, problem.k.type, angles, angles, 8}));
    }
  }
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

template <class Add>
void add_dense(const KernelRequest& request, const problem::Overrides& forced, const Add& add) {
  const bool trains = std::ranges::count(request.features, "backward") > 0;
  for (const core::AttentionProblem& problem : dense_problems(request)) {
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
  if (request.page_size > 0) {
    for (const core::AttentionProblem& problem : paged_problems(request)) {
      add_paged(problem, forced, add);
    }
  } else {
    add_dense(request, forced, add);
  }

  std::vector<jit::Program> programs;
  programs.reserve(named.size());
  for (auto& [name, program] : named) {
    programs.push_back(std::move(program));
  }
  return programs;
}

}  // namespace tilewise::cuda
