// What a cache and its steps hold. The cache's mutex guards its steps too.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <tilewise/append.hpp>
#include <tilewise/paged_attention.hpp>
#include <tilewise/paged_cache.hpp>

#include "api/cache_memory.hpp"
#include "paging/ledger.hpp"
#include "paging/step_layout.hpp"

namespace tilewise {

struct PagedKVCache::State {
  State(const PagedCacheOptions& options, std::span<std::byte> pool)
      : memory(options, pool), ledger({memory.pages(), options.page_size, options.window}) {}

  const CacheMemory memory;
  paging::Ledger ledger;
  std::mutex mutex;
};

class PagedStep::State {
 public:
  // Without a capacity, `layout` is that of its one batch.
  State(std::shared_ptr<PagedKVCache::State> cache, const paging::StepLayout& layout,
        const std::optional<StepCapacity>& capacity, std::span<std::byte> buffer);

  [[nodiscard]] PagedKVCache::State& cache() const { return *cache_; }
  [[nodiscard]] const std::optional<StepCapacity>& capacity() const { return capacity_; }
  [[nodiscard]] TensorView positions() const;

  // `used` is the layout that the batch would have by itself.
  void fill(std::span<const NewTokens> batch, const paging::StepLayout& used,
            const Execution& execution);
  [[nodiscard]] std::size_t workspace_bytes(const StepTensors& tensors, const StepOptions& options);
  void attention(int layer, const StepTensors& tensors, const StepOptions& options,
                 const Execution& execution);
  void write(int layer, const AppendTensors& rows, const AppendOptions& options,
             const Execution& execution);
  void commit();

 private:
  struct Planned {
    PagedAttentionTensors tensors;
    StepOptions options;
    PagedAttentionPlan plan;
  };

  [[nodiscard]] TensorView table(std::int64_t start,
                                 std::initializer_list<std::int64_t> shape) const;
  [[nodiscard]] TensorView by_sequence(const TensorView& rows) const;
  void check_shapes(const StepTensors& tensors) const;
  void check_new_rows(const StepTensors& tensors) const;
  void check_is_current();
  [[nodiscard]] PagedAttentionTensors call_for(int layer, const StepTensors& tensors) const;
  const PagedAttentionPlan& plan_for(const PagedAttentionTensors& call, const StepOptions& options);

  std::shared_ptr<PagedKVCache::State> cache_;
  paging::StepLayout layout_;
  std::optional<StepCapacity> capacity_;
  std::int32_t* buffer_;
  std::vector<Planned> plans_;

  paging::Reservation reservation_;
  bool has_shared_prefixes_ = false;
  std::vector<bool> written_;  // by layer
  // Values of Ledger::changes.
  std::uint64_t current_at_ = 0;
  std::optional<std::uint64_t> finished_at_;
};

}  // namespace tilewise
