// Finds the kernels for a kind of call by planning a spread of such calls.
#include <algorithm>
#include <map>

#include "cuda/backend.hpp"
#include "cuda/launch/programs.hpp"
#include "cuda/launch/quantize.hpp"
#include "problem/argument.hpp"

namespace tilewise::cuda {
namespace {

bool has_feature(const KernelRequest& request, std::string_view name) {
  return std::ranges::count(request.features, name) > 0;
}

// Planning looks at an address only for its alignment.
core::Strided aligned_tensor(core::Element type, core::i64 row_stride) {
  alignas(16) static char anywhere = 0;
  return {.data = &anywhere, .row_stride = row_stride, .column_stride = 1, .type = type};
}

core::Element output_type(const KernelRequest& request) {
  return request.type == core::Element::Float8E4M3 ? core::Element::BFloat16 : request.type;
}

core::Features features_of(const KernelRequest& request, core::i64 operand_row_stride) {
  core::Features features;
  for (const std::string& name : request.features) {
    if (name == "softcap") {
      features.get<core::Softcap>().cap = core::Constant::of(1);
    } else if (name == "alibi") {
      features.get<core::Alibi>().slopes = aligned_tensor(core::Element::Float32, 0);
    } else if (name == "bias") {
      features.get<core::Bias>().operand = aligned_tensor(output_type(request), operand_row_stride);
    } else if (name == "mask") {
      features.get<core::Mask>().operand = aligned_tensor(core::Element::Bool, operand_row_stride);
    } else if (name == "sinks") {
      features.get<core::Sinks>().logits = aligned_tensor(core::Element::Float32, 0);
    } else if (name == "dropout") {
      features.get<core::Dropout>().seed = aligned_tensor(core::Element::Int64, 0).data;
    } else if (name == "tree_mask") {
      features.get<core::TreeMask>().operand = aligned_tensor(core::Element::Bool, 0);
    } else if (name == "float8") {
      if (request.type == core::Element::Float8E4M3) {
        features.get<core::QueryScale>().scales = aligned_tensor(core::Element::Float32, 0);
      }
      features.get<core::KeyScale>().scales = features.get<core::ValueScale>().scales =
          aligned_tensor(core::Element::Float32, 0);
    } else if (name != "backward" && name != "tf32" && name != "quantize" && name != "latent" &&
               name != "block_mask") {
      problem::fail("feature '", name,
                    "' is unknown; expected softcap, alibi, bias, mask, block_mask, sinks, "
                    "dropout, tree_mask, float8, tf32, quantize, latent or backward");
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
    problem.v = problem.k;
    if (!has_feature(request, "latent")) {
      problem.v.row_stride = request.value_dim;
      problem.v.batch_stride = 16;  // so that it does not lie in K
    }
    problem.out = aligned_tensor(output_type(request), request.value_dim);
    problem.allows_tf32 = has_feature(request, "tf32");
    problem.quantizes = has_feature(request, "quantize");

    // Each length lies just past or before one of the planner's thresholds.
    vary({1, 64, 1024}, [](auto& each, int sequences) { each.batch.sequences = sequences; });
    vary({1, 2, 3, 4}, [](auto& each, int group) { each.heads = group; });
    vary({1, 48, 128, 160, 192, 320, 416, 768, 1024, 3072, 16384},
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
      .vary({64, 128},
            [&](auto& each, int size) {
              each.blocks.block_queries = each.blocks.block_keys =
                  has_feature(request, "block_mask") ? size : 0;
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
              if (has_feature(request, "float8")) {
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
void add_forward(const ForwardChoice& choice, const Add& add) {
  add(choice.kernel);
  if (choice.grid.claims_work) {
    add(clear_counter_entry());
  }
}

template <class Add>
void add_paged(const core::AttentionProblem& problem, const Hardware& hardware,
               const problem::Overrides& forced, const Add& add) {
  const PagedChoice choice = choose_paged(problem, hardware, forced);
  if (choice.forward) {
    add_forward(*choice.forward, add);
  }
  if (choice.decode) {
    add(*choice.decode);
  }
  if (choice.partials.slots > 0) {
    add(join_entry(problem));
    // Rotary tables come in FP32 or in the keys' type.
    for (const core::Element angles : {core::Element::Float32, problem.out.type}) {
      add(append_entry({problem.out.type, problem.k.type, angles, angles, 8}));
    }
  }
}

template <class Add>
void add_preparing(core::AttentionProblem forward, BackwardChoice choice, const Hardware& hardware,
                   const Add& add) {
  const bool may_relay = hardware.takes_hopper_schedule(forward);
  for (const bool guarded : {false, core::size_of(forward.out.type) == 2}) {
    for (const bool relayed : {false, may_relay}) {
      forward.has_guard_bits = guarded;
      choice.relay.spare_blocks = relayed ? 1 : 0;
      add(prepare_queries_entry(forward, choice));
    }
  }
}

// With the gradients of Q, K and V, in either mode.
template <class Add>
void add_backward(const core::AttentionProblem& forward, const Hardware& hardware,
                  const problem::Overrides& forced, const Add& add) {
  for (const bool deterministic : {false, true}) {
    const BackwardChoice choice = choose_backward(
        {forward, forward.out, {}, forward.q, forward.k, forward.v, {}, deterministic}, hardware,
        forced);
    add_preparing(forward, choice, hardware, add);
    for (const BackwardPass& pass : choice.passes) {
      add(pass.kernel);
      if (is_listed(forward)) {
        add(list_tiles_entry(pass.kernel.shape().side()));
      }
    }
    if (choice.needs_finishing()) {
      add(finish_entry(forward.q.type, choice.stores_vectors));
    }
  }
}

template <class Add>
void add_dense(const KernelRequest& request, const Hardware& hardware,
               const problem::Overrides& forced, const Add& add) {
  const bool trains = has_feature(request, "backward");
  for (core::AttentionProblem problem : dense_problems(request)) {
    hardware.check_products(problem);
    if (problem.quantizes) {
      const Quantization quantization(problem);
      add(quantize_entry(quantization.config()));
      problem = quantized(quantization.parameters(problem));
    }
    const ForwardChoice choice = choose_forward(problem, hardware, forced);
    add_forward(choice, add);
    if (choice.grid.schedule.splits > 1) {
      add(combine_entry(choice.kernel));
    }
    if (summarizes_mask(problem)) {
      add(summarize_mask_entry());
    }
    if (is_listed(problem)) {
      add(list_tiles_entry(kernels::Side::Queries));
      add(order_items_entry());
    }
    if (trains) {
      add_backward(problem, hardware, forced, add);
    }
  }
  add(merge_entry(output_type(request), kFewMergedParts));
  if (trains) {
    add(merge_backward_entry(request.type));
    add(sum_shares_entry());
    add(round_values_entry());
  }
}

}  // namespace

std::vector<jit::Program> programs_for(const KernelRequest& request) {
  const auto forced = problem::Overrides::from_environment();
  const Hardware hardware = Hardware::named(request.architecture).as_forced(forced);
  std::map<std::string, jit::Program> named;
  const auto add = [&](const auto& kernel) {
    if (const std::string name = name_of(kernel); !named.contains(name)) {
      named.emplace(name, program_of(entry_of(kernel), hardware));
    }
  };
  if (request.page_size > 0) {
    for (const core::AttentionProblem& problem : paged_problems(request)) {
      add_paged(problem, hardware, forced, add);
    }
  } else {
    add_dense(request, hardware, forced, add);
  }

  std::vector<jit::Program> programs;
  programs.reserve(named.size());
  for (auto& [name, program] : named) {
    programs.push_back(std::move(program));
  }
  return programs;
}

}  // namespace tilewise::cuda
