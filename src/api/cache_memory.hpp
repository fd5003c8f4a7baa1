// A cache's memory on its device: the pool's layout, and what an append must copy.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include <tilewise/paged_cache.hpp>

#include "core/page_copy.hpp"
#include "cuda/launch/copy_pages.hpp"
#include "paging/step_layout.hpp"

namespace tilewise {

// Checks that the caller's memory is aligned and has at least `needed` bytes.
void check_memory(std::string_view name, std::span<const std::byte> memory, std::size_t needed);

class CacheMemory {
 public:
  // Writes a step's tables into host memory, and returns its copies on write.
  using Fill = std::function<std::span<const core::PageCopy>(const paging::StepLayout& layout,
                                                             std::int32_t* tables)>;

  // Both check the options.
  [[nodiscard]] static std::size_t page_bytes(const PagedCacheOptions& options);
  CacheMemory(const PagedCacheOptions& options, std::span<std::byte> pool);

  [[nodiscard]] const PagedCacheOptions& options() const { return options_; }
  [[nodiscard]] int pages() const { return keys_.pages; }

  // The pages and scales of a layer, in an AppendTensors or a PagedAttentionTensors.
  template <class Tensors>
  [[nodiscard]] Tensors layer(int index) const {
    check_layer(index);
    return {.k_pages = pages_of(keys_, index, options_.head_dim),
            .v_pages = value_pages(index),
            .k_scale = scale_of(options_.k_scale, index),
            .v_scale = scale_of(options_.latent ? options_.k_scale : options_.v_scale, index)};
  }

  [[nodiscard]] bool is_capturing(const Execution& execution) const;

  // Brings a step to the device. `used` is the part of the block table that its batch fills.
  // Whatever can be refused is refused before `fill` is called.
  void prepare(const paging::StepLayout& layout, const paging::StepLayout& used,
               std::int32_t* buffer, const Execution& execution, const Fill& fill) const;

 private:
  void check_layer(int index) const;
  [[nodiscard]] TensorView pages_of(const core::PoolHalf& half, int layer, int dim) const;
  [[nodiscard]] TensorView value_pages(int layer) const;
  [[nodiscard]] static std::optional<TensorView> scale_of(const std::optional<TensorView>& scales,
                                                          int layer);

  PagedCacheOptions options_;
  core::PoolHalf keys_;
  core::PoolHalf values_;
  std::optional<cuda::PageCopier> gpu_copier_;
};

}  // namespace tilewise
