#include <algorithm>
#include <utility>

#include "api/cache_state.hpp"
#include "problem/argument.hpp"

namespace tilewise {
namespace {

using problem::Argument;
using problem::fail;
using problem::size_from_end;

constexpr std::size_t kMostPlans = 8;

bool same_layout(const std::optional<TensorView>& first, const std::optional<TensorView>& second) {
  if (!first || !second) {
    return !first && !second;
  }
  return first->dtype == second->dtype && first->rank == second->rank &&
         first->shape == second->shape && first->strides == second->strides;
}

// The step's own tensors never differ.
bool same_layouts(const PagedAttentionTensors& first, const PagedAttentionTensors& second) {
  return same_layout(first.q, second.q) && same_layout(first.out, second.out) &&
         same_layout(first.lse, second.lse) && same_layout(first.sinks, second.sinks) &&
         same_layout(first.alibi_slopes, second.alibi_slopes) &&
         same_layout(first.tree_mask, second.tree_mask) &&
         same_layout(first.q_scale, second.q_scale);
}

// Rotated queries lie at the start of the workspace.
std::size_t rotated_bytes(const StepTensors& tensors) {
  constexpr core::i64 kAlignment = 256;
  const TensorView& q = tensors.q;
  const core::i64 bytes =
      q.shape[0] * q.shape[1] * q.shape[2] * core::size_of(static_cast<core::Element>(q.dtype));
  return tensors.rotary_cos ? core::round_up(bytes, kAlignment) : 0;
}

TensorView rotated_queries(const TensorView& q, const void* address) {
  return TensorView::contiguous(address, q.dtype, {q.shape[0], q.shape[1], q.shape[2]}, q.device);
}

}  // namespace

PagedStep::State::State(std::shared_ptr<PagedKVCache::State> cache,
                        const paging::StepLayout& layout,
                        const std::optional<StepCapacity>& capacity, std::span<std::byte> buffer)
    : cache_(std::move(cache)),
      layout_(layout),
      capacity_(capacity),
      buffer_(reinterpret_cast<std::int32_t*>(buffer.data())) {
  check_memory("the step's buffer", buffer, layout.bytes(layout.sequences));
}

TensorView PagedStep::State::positions() const {
  return table(paging::StepLayout::positions(), {layout_.rows});
}

void PagedStep::State::fill(std::span<const NewTokens> batch, const paging::StepLayout& used,
                            const Execution& execution) {
  paging::Ledger& ledger = cache_->ledger;
  if (!finished_at_ && !reservation_.entries.empty() && ledger.is_current(reservation_)) {
    fail("the step is unfinished; commit it, or truncate its sequences, before it is refilled");
  }
  const PagedCacheOptions& options = cache_->memory.options();
  const bool may_share =
      !options.window && !options.batch_invariant && (!capacity_ || capacity_->shared_prefixes);
  const auto reserve = [&](const paging::StepLayout& layout, std::int32_t* tables) {
    reservation_ = ledger.append(batch);
    written_.assign(options.layers, false);
    current_at_ = ledger.changes();
    finished_at_.reset();
    const paging::SharedGroups shared =
        may_share ? paging::find_shared_groups(reservation_.entries, options.page_size)
                  : paging::SharedGroups{};
    has_shared_prefixes_ = capacity_ ? may_share : !shared.groups.empty();
    layout.write(reservation_.entries, shared, options.page_size, tables);
    return std::span<const core::PageCopy>(reservation_.copies);
  };
  cache_->memory.prepare(layout_, used, buffer_, execution, reserve);
}

std::size_t PagedStep::State::workspace_bytes(const StepTensors& tensors,
                                              const StepOptions& options) {
  const std::size_t planned = plan_for(call_for(0, tensors), options).workspace_bytes();
  return rotated_bytes(tensors) + planned;
}

void PagedStep::State::attention(int layer, const StepTensors& tensors, const StepOptions& options,
                                 const Execution& execution) {
  PagedAttentionTensors call = call_for(layer, tensors);
  const PagedAttentionPlan& plan = plan_for(call, options);
  const std::span workspace(static_cast<std::byte*>(execution.workspace),
                            execution.workspace_bytes);
  check_memory("the workspace", workspace, rotated_bytes(tensors) + plan.workspace_bytes());

  Execution rest = execution;
  if (tensors.k) {
    AppendTensors rows = {.k = *tensors.k,
                          .v = tensors.v.value_or(TensorView{}),
                          .rotary_cos = tensors.rotary_cos,
                          .rotary_sin = tensors.rotary_sin,
                          .positions = tensors.positions};
    if (tensors.rotary_cos) {
      rows.positions = tensors.positions.value_or(positions());
      rows.q = tensors.q;
      rows.q_out = rotated_queries(tensors.q, workspace.data());
      call.q.data = workspace.data();
      rest.workspace = workspace.data() + rotated_bytes(tensors);
      rest.workspace_bytes -= rotated_bytes(tensors);
    }
    write(layer, rows, {.rotary_interleaved = options.rotary_interleaved}, execution);
  } else {
    check_is_current();
    if (!written_[layer] && !finished_at_ && !reservation_.entries.empty() &&
        !cache_->memory.is_capturing(execution)) {
      fail("k and v were not given, and this step has not written layer ", layer, " yet");
    }
  }
  plan.run(call, rest);
}

void PagedStep::State::write(int layer, const AppendTensors& rows, const AppendOptions& options,
                             const Execution& execution) {
  const auto pool = cache_->memory.layer<AppendTensors>(layer);
  const Argument k("k", rows.k, pool.k_pages.device);
  k.has_sizes({layout_.rows, pool.k_pages.shape[2], pool.k_pages.shape[3]},
              "the step's rows, kv_heads, head_dim");
  if (pool.k_pages.dtype != DType::Float8E4M3) {
    k.has_type({pool.k_pages.dtype});
  }
  const bool latent = cache_->memory.options().latent;
  if (problem::is_given(rows.v) == latent) {
    fail(latent ? "v was given to a latent cache, whose values are the first columns of k"
                : "k was given alone; only a latent cache takes no v");
  }
  check_is_current();
  if (finished_at_ && *finished_at_ != cache_->ledger.changes() && !reservation_.entries.empty()) {
    fail("the step is finished and the cache has changed since, so its slots may be shared; ",
         "it cannot write them again");
  }
  AppendTensors call = rows;
  call.k_pages = pool.k_pages;
  call.k_scale = pool.k_scale;
  if (!latent) {
    call.v_pages = pool.v_pages;
    call.v_scale = pool.v_scale;
  }
  call.slots = table(layout_.slots(), {layout_.rows});
  // A captured write has not happened.
  const bool counts = !finished_at_ && !cache_->memory.is_capturing(execution);
  append(call, options, execution);
  if (counts) {
    written_[layer] = true;
    if (std::ranges::count(written_, false) == 0) {
      commit();
    }
  }
}

void PagedStep::State::commit() {
  if (finished_at_) {
    return;
  }
  // Going out of date stopped its writes, so the tokens of its other sequences must not be found.
  const auto seen = std::ranges::count(written_, true);
  if (seen > 0 && seen < std::ssize(written_) && !cache_->ledger.is_current(reservation_)) {
    fail("the step was abandoned after ", seen, " of ", written_.size(),
         " layers; free its other sequences, or truncate them to their earlier lengths");
  }
  cache_->ledger.commit(reservation_);
  finished_at_ = cache_->ledger.changes();
}

TensorView PagedStep::State::table(std::int64_t start,
                                   std::initializer_list<std::int64_t> shape) const {
  return TensorView::contiguous(buffer_ + start, DType::Int32, shape,
                                cache_->memory.options().device);
}

// Sequences with equal numbers of rows go unpacked, which tells the planner how many each has.
TensorView PagedStep::State::by_sequence(const TensorView& rows) const {
  if (layout_.tokens == 0) {
    return rows;
  }
  TensorView view = rows;
  view.rank = rows.rank + 1;
  view.shape = {layout_.sequences, layout_.tokens, rows.shape[1], rows.shape[2]};
  view.strides = {layout_.tokens * rows.strides[0], rows.strides[0], rows.strides[1],
                  rows.strides[2]};
  return view;
}

// Those that `call_for` relies on, in the caller's terms. Planning and appending check the rest.
void PagedStep::State::check_shapes(const StepTensors& tensors) const {
  const PagedCacheOptions& options = cache_->memory.options();
  const std::int64_t heads = size_from_end(tensors.q, 2);
  const Argument q("q", tensors.q, options.device);
  q.has_sizes({layout_.rows, heads, options.head_dim}, "the step's rows, heads, head_dim");
  if (options.dtype != DType::Float8E4M3) {
    q.has_type({options.dtype});
  }
  Argument("out", tensors.out, options.device)
      .has_sizes({layout_.rows, heads, options.value_dim.value_or(options.head_dim)},
                 "the step's rows, heads, value_dim");
  if (tensors.lse) {
    Argument("lse", *tensors.lse, options.device)
        .has_sizes({heads, layout_.rows}, "heads, the step's rows");
  }
  if (tensors.tree_mask) {
    Argument("tree_mask", *tensors.tree_mask, options.device)
        .has_sizes({layout_.rows, size_from_end(*tensors.tree_mask, 1)}, "the step's rows, width");
  }
}

void PagedStep::State::check_new_rows(const StepTensors& tensors) const {
  const PagedCacheOptions& options = cache_->memory.options();
  if (tensors.v && !tensors.k) {
    fail("v was given alone; expected both k and v, or neither");
  }
  const bool rotates = tensors.rotary_cos || tensors.rotary_sin || tensors.positions;
  if (rotates && !tensors.k) {
    fail("rotary_cos, rotary_sin and positions need k and v: rows are rotated as they are written");
  }
  if (rotates && options.latent) {
    fail("a latent cache cannot rotate: rotary_cos turns the first columns of k, which are its ",
         "values; rotate q and k beforehand");
  }
  if (tensors.q.dtype == DType::Float8E4M3) {
    if (rotates) {
      fail("a q of float8_e4m3fn cannot be rotated; rotate q and k before q is quantised");
    }
  } else if (tensors.k) {
    Argument("k", *tensors.k, options.device).has_type_of("q", tensors.q);
  }
}

void PagedStep::State::check_is_current() {
  const paging::Ledger& ledger = cache_->ledger;
  if (current_at_ != ledger.changes() && !ledger.is_current(reservation_)) {
    fail("the step is out of date: one of its sequences was freed, truncated or appended to");
  }
  current_at_ = ledger.changes();
}

PagedAttentionTensors PagedStep::State::call_for(int layer, const StepTensors& tensors) const {
  auto call = cache_->memory.layer<PagedAttentionTensors>(layer);
  check_shapes(tensors);
  check_new_rows(tensors);
  // Until the workspace is known, any address that is aligned like it will do.
  call.q = by_sequence(tensors.rotary_cos ? rotated_queries(tensors.q, buffer_) : tensors.q);
  call.out = by_sequence(tensors.out);
  call.lse = tensors.lse;
  if (tensors.lse && layout_.tokens > 0) {
    const auto& strides = tensors.lse->strides;
    call.lse->rank = 3;
    call.lse->shape = {layout_.sequences, tensors.lse->shape[0], layout_.tokens};
    call.lse->strides = {layout_.tokens * strides[1], strides[0], strides[1]};
  }
  if (tensors.tree_mask) {
    call.tree_mask = by_sequence(*tensors.tree_mask);
  }
  call.alibi_slopes = tensors.alibi_slopes;
  call.sinks = tensors.sinks;
  call.q_scale = tensors.q_scale;

  call.block_table = table(layout_.block_table(), {layout_.sequences, layout_.columns});
  call.key_lengths = table(layout_.lengths(), {layout_.sequences});
  if (layout_.tokens == 0) {
    call.q_offsets = table(layout_.offsets(), {layout_.sequences + 1});
  }
  if (has_shared_prefixes_) {
    call.shared_prefixes =
        table(layout_.shared_prefixes(), {layout_.sequences, core::SharedPrefixes::kColumns});
  }
  return call;
}

const PagedAttentionPlan& PagedStep::State::plan_for(const PagedAttentionTensors& call,
                                                     const StepOptions& options) {
  for (const Planned& planned : plans_) {
    if (planned.options == options && same_layouts(planned.tensors, call)) {
      return planned.plan;
    }
  }
  const PagedCacheOptions& cache = cache_->memory.options();
  if (options.window && cache.window && *options.window > *cache.window) {
    fail("window is ", *options.window, "; expected at most ", *cache.window, ", the cache's");
  }
  const PagedAttentionPlan plan(call,
                                {.scale = options.scale,
                                 .causal = true,
                                 .window_left = options.window ? options.window : cache.window,
                                 .softcap = options.softcap,
                                 .batch_invariant = cache.batch_invariant,
                                 .allow_tf32 = options.allow_tf32});
  if (plans_.size() == kMostPlans) {
    plans_.clear();
  }
  plans_.push_back({call, options, plan});
  return plans_.back().plan;
}

PagedStep::PagedStep(std::shared_ptr<State> state) : state_(std::move(state)) {}

TensorView PagedStep::positions() const { return state_->positions(); }

std::size_t PagedStep::workspace_bytes(const StepTensors& tensors,
                                       const StepOptions& options) const {
  const std::scoped_lock lock(state_->cache().mutex);
  return state_->workspace_bytes(tensors, options);
}

void PagedStep::attention(int layer, const StepTensors& tensors, const StepOptions& options,
                          const Execution& execution) {
  const std::scoped_lock lock(state_->cache().mutex);
  state_->attention(layer, tensors, options, execution);
}

void PagedStep::write(int layer, const TensorView& k, const TensorView& v,
                      const Execution& execution) {
  const std::scoped_lock lock(state_->cache().mutex);
  state_->write(layer, {.k = k, .v = v}, {}, execution);
}

void PagedStep::commit() {
  const std::scoped_lock lock(state_->cache().mutex);
  state_->commit();
}

}  // namespace tilewise
