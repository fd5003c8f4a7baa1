#include <tilewise/paged_cache.hpp>

#include <algorithm>

#include "api/cache_internals.hpp"
#include "api/cache_state.hpp"
#include "problem/argument.hpp"

namespace tilewise {
namespace {

using problem::fail;

std::int64_t count_of(const NewTokens& entry) { return std::ssize(entry.tokens) + entry.anonymous; }

int at_most_a_length(std::string_view name, std::int64_t count) {
  if (count > core::kMaxLength) {
    fail("the step has ", count, " ", name, "; at most ", core::kMaxLength, " are accepted");
  }
  return static_cast<int>(count);
}

// The ledger checks the batch when it appends. Until then a negative count is taken as 0.
paging::StepLayout layout_of(std::span<const NewTokens> batch, const paging::Ledger& ledger) {
  std::int64_t rows = 0;
  std::int64_t longest = 1;
  bool only_decodes = true;
  for (const NewTokens& entry : batch) {
    const std::int64_t count = std::max<std::int64_t>(count_of(entry), 0);
    rows += count;
    longest = std::max(longest, ledger.length(entry.sequence) + count);
    only_decodes = only_decodes && count == 1;
  }
  return {.sequences = at_most_a_length("sequences", std::ssize(batch)),
          .rows = at_most_a_length("new tokens", rows),
          .tokens = only_decodes ? 1 : 0,
          .columns = core::ceil_div(at_most_a_length("tokens in one sequence", longest),
                                    ledger.settings().page_size)};
}

paging::StepLayout layout_of(const StepCapacity& capacity, int page_size) {
  if (capacity.sequences < 1 || capacity.tokens < 1 || capacity.max_length < capacity.tokens) {
    fail("a fixed step has sequences = ", capacity.sequences, ", tokens = ", capacity.tokens,
         " and max_length = ", capacity.max_length,
         "; each must be at least 1, and max_length at least tokens");
  }
  return {.sequences = capacity.sequences,
          .rows = at_most_a_length("rows", std::int64_t{capacity.sequences} * capacity.tokens),
          .tokens = capacity.tokens,
          .columns = core::ceil_div(at_most_a_length("tokens in one sequence", capacity.max_length),
                                    page_size)};
}

void check_fits(std::span<const NewTokens> batch, const StepCapacity& capacity,
                const paging::Ledger& ledger) {
  if (std::ssize(batch) > capacity.sequences) {
    fail("the batch has ", batch.size(), " sequences; this step holds at most ",
         capacity.sequences);
  }
  for (const NewTokens& entry : batch) {
    const auto number = static_cast<std::uint64_t>(entry.sequence);
    const std::int64_t length = ledger.length(entry.sequence) + count_of(entry);
    if (count_of(entry) != capacity.tokens) {
      fail("sequence ", number, " gets ", count_of(entry), " new tokens; this step takes exactly ",
           capacity.tokens, " for each");
    }
    if (length > capacity.max_length) {
      fail("sequence ", number, " would have ", length, " tokens; this step's max_length is ",
           capacity.max_length);
    }
  }
}

}  // namespace

paging::Ledger& CacheInternals::ledger(const PagedKVCache& cache) { return cache.state_->ledger; }

std::size_t PagedKVCache::page_bytes(const PagedCacheOptions& options) {
  return CacheMemory::page_bytes(options);
}

PagedKVCache::PagedKVCache(const PagedCacheOptions& options, std::span<std::byte> pool)
    : state_(std::make_shared<State>(options, pool)) {}

SequenceId PagedKVCache::add(std::span<const Token> tokens, std::string_view name_space) {
  const std::scoped_lock lock(state_->mutex);
  return state_->ledger.add(tokens, name_space);
}

SequenceId PagedKVCache::fork(SequenceId sequence) {
  const std::scoped_lock lock(state_->mutex);
  return state_->ledger.fork(sequence);
}

void PagedKVCache::truncate(SequenceId sequence, int length) {
  const std::scoped_lock lock(state_->mutex);
  state_->ledger.truncate(sequence, length);
}

void PagedKVCache::free(SequenceId sequence) {
  const std::scoped_lock lock(state_->mutex);
  state_->ledger.free(sequence);
}

bool PagedKVCache::fits(std::span<const NewTokens> batch) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->ledger.fits(batch);
}

PagedStep PagedKVCache::append(std::span<const NewTokens> batch, std::span<std::byte> buffer,
                               const Execution& execution) {
  const std::scoped_lock lock(state_->mutex);
  const paging::StepLayout layout = layout_of(batch, state_->ledger);
  auto step = std::make_shared<PagedStep::State>(state_, layout, std::nullopt, buffer);
  step->fill(batch, layout, execution);
  return PagedStep(std::move(step));
}

// So that nobody allocates a buffer for a batch far larger than the pool, this is where it fails.
std::size_t PagedKVCache::step_bytes(std::span<const NewTokens> batch) const {
  const std::scoped_lock lock(state_->mutex);
  const paging::StepLayout layout = layout_of(batch, state_->ledger);
  if (layout.rows / state_->ledger.settings().page_size > state_->memory.pages()) {
    fail<PoolFull>("the pool is too small: the step has ", layout.rows,
                   " new tokens, and the pool ", state_->memory.pages(), " pages of ",
                   state_->ledger.settings().page_size);
  }
  return layout.bytes(layout.sequences);
}

PagedStep PagedKVCache::fixed_step(const StepCapacity& capacity, std::span<std::byte> buffer,
                                   const Execution& execution) {
  const std::scoped_lock lock(state_->mutex);
  auto step = std::make_shared<PagedStep::State>(
      state_, layout_of(capacity, state_->memory.options().page_size), capacity, buffer);
  step->fill({}, layout_of({}, state_->ledger), execution);
  return PagedStep(std::move(step));
}

std::size_t PagedKVCache::step_bytes(const StepCapacity& capacity) const {
  return layout_of(capacity, state_->memory.options().page_size).bytes(capacity.sequences);
}

void PagedKVCache::append(std::span<const NewTokens> batch, PagedStep& step,
                          const Execution& execution) {
  const std::optional<StepCapacity>& capacity = step.state_->capacity();
  if (&step.state_->cache() != state_.get() || !capacity) {
    fail("step cannot be refilled; expected one that this cache's fixed_step made");
  }
  const std::scoped_lock lock(state_->mutex);
  check_fits(batch, *capacity, state_->ledger);
  step.state_->fill(batch, layout_of(batch, state_->ledger), execution);
}

int PagedKVCache::length(SequenceId sequence) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->ledger.length(sequence);
}

std::vector<std::int32_t> PagedKVCache::block_table(SequenceId sequence) const {
  const std::scoped_lock lock(state_->mutex);
  const std::span<const int> pages = state_->ledger.block_table(sequence);
  return {pages.begin(), pages.end()};
}

CacheStats PagedKVCache::stats() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->ledger.stats();
}

TensorView PagedKVCache::k_pages(int layer) const {
  return state_->memory.layer<AppendTensors>(layer).k_pages;
}

TensorView PagedKVCache::v_pages(int layer) const {
  return state_->memory.layer<AppendTensors>(layer).v_pages;
}

}  // namespace tilewise
