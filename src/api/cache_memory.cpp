#include "api/cache_memory.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/driver/upload.hpp"
#include "problem/argument.hpp"

namespace tilewise {
namespace {

using problem::fail;

constexpr std::size_t kAlignment = 16;
// Up to here, uploading unused columns of a block table costs less than a second copy.
constexpr std::size_t kMostIdleBytes = 128 << 10;

core::i64 element_bytes(DType dtype) { return core::size_of(static_cast<core::Element>(dtype)); }

core::i64 slot_bytes(const PagedCacheOptions& options, int dim) {
  return element_bytes(options.dtype) * options.kv_heads * dim;
}

int value_dim(const PagedCacheOptions& options) {
  return options.value_dim.value_or(options.head_dim);
}

int stored_value_dim(const PagedCacheOptions& options) {
  return options.latent ? 0 : value_dim(options);
}

void check_size(std::string_view name, int size, int most) {
  if (size < 1 || size > most) {
    fail(name, " is ", size, "; expected 1 to ", most);
  }
}

void check_scales(std::string_view name, const std::optional<TensorView>& scales,
                  const PagedCacheOptions& options) {
  if (!scales) {
    return;
  }
  if (options.dtype != DType::Float8E4M3) {
    fail(name, " was given with dtype ", problem::name_of(options.dtype), "; only pages of ",
         problem::name_of(DType::Float8E4M3), " have scales");
  }
  problem::Argument(name, *scales, options.device)
      .is_floating()
      .has_sizes({options.layers, options.kv_heads}, "layers, kv_heads");
}

void check_latent(const PagedCacheOptions& options) {
  if (value_dim(options) > options.head_dim) {
    fail("value_dim is ", value_dim(options), "; in a latent cache, whose values are the first ",
         "columns of its keys, expected at most head_dim, ", options.head_dim);
  }
  if (options.v_scale) {
    fail("v_scale was given for a latent cache, whose values lie in its keys and share k_scale");
  }
}

void check(const PagedCacheOptions& options) {
  // Far beyond any model, and small enough that a page's bytes fit in 64 bits.
  constexpr int kMostLayersOrHeads = 1 << 12;
  constexpr int kMostSlots = 1 << 24;
  check_size("layers", options.layers, kMostLayersOrHeads);
  check_size("kv_heads", options.kv_heads, kMostLayersOrHeads);
  check_size("head_dim", options.head_dim, core::kMaxPagedHeadDim);
  check_size("value_dim", value_dim(options), core::kMaxHeadDim);
  check_size("page_size", options.page_size, kMostSlots);
  const TensorView no_pages = {.dtype = options.dtype, .device = options.device, .rank = 1};
  problem::Argument("the pool", no_pages, options.device).is_computable_or_float8();
  if (options.latent) {
    check_latent(options);
  }
  check_scales("k_scale", options.k_scale, options);
  check_scales("v_scale", options.v_scale, options);
}

void copy_on_host(const core::PoolHalf& half, std::span<const core::PageCopy> copies) {
  for (const core::PageCopy& copy : copies) {
    for (int layer = 0; layer < half.layers; ++layer) {
      std::memcpy(half.page(layer, copy.to), half.page(layer, copy.from),
                  copy.slots * half.slot_bytes);
    }
  }
}

}  // namespace

void check_memory(std::string_view name, std::span<const std::byte> memory, std::size_t needed) {
  const std::size_t given = memory.data() == nullptr ? 0 : memory.size();
  if (given < needed) {
    fail(name, " has ", given, " bytes; it needs at least ", needed);
  }
  if (needed > 0 && reinterpret_cast<std::uintptr_t>(memory.data()) % kAlignment != 0) {
    fail(name, " has address ", memory.data(), "; expected a multiple of ", kAlignment);
  }
}

std::size_t CacheMemory::page_bytes(const PagedCacheOptions& options) {
  check(options);
  const int dims = options.head_dim + stored_value_dim(options);
  return slot_bytes(options, dims) * options.page_size * options.layers;
}

CacheMemory::CacheMemory(const PagedCacheOptions& options, std::span<std::byte> pool)
    : options_(options) {
  const std::size_t bytes = page_bytes(options);
  check_memory("the pool", pool, bytes);
  const auto pages = static_cast<int>(std::min<std::size_t>(pool.size() / bytes, core::kMaxLength));
  keys_ = {reinterpret_cast<core::u8*>(pool.data()), slot_bytes(options, options.head_dim),
           options.layers, pages, options.page_size};
  values_ = keys_;
  values_.data = keys_.page(options.layers, 0);
  values_.slot_bytes = slot_bytes(options, stored_value_dim(options));
  if (options.device.kind == DeviceKind::Cuda) {
    gpu_copier_.emplace(options.device.index);
  }
}

bool CacheMemory::is_capturing(const Execution& execution) const {
  if (!gpu_copier_) {
    return false;
  }
  const cuda::ContextScope context(cuda::Gpu::get(options_.device.index));
  return cuda::is_capturing(execution.stream);
}

void CacheMemory::prepare(const paging::StepLayout& layout, const paging::StepLayout& used,
                          std::int32_t* buffer, const Execution& execution,
                          const Fill& fill) const {
  if (!gpu_copier_) {
    const std::span<const core::PageCopy> copies = fill(layout, buffer);
    copy_on_host(keys_, copies);
    copy_on_host(values_, copies);
    return;
  }
  const cuda::Gpu& gpu = cuda::Gpu::get(options_.device.index);
  const cuda::ContextScope context(gpu);
  if (cuda::is_capturing(execution.stream)) {
    fail("a step cannot be made or refilled while a graph is being captured; capture only a ",
         "fixed step's attention, and append before each replay");
  }
  paging::StepLayout staged = layout;
  staged.columns = used.columns;
  if (layout.bytes(used.sequences) - staged.bytes(used.sequences) <= kMostIdleBytes) {
    staged = layout;
  }
  const cuda::Upload upload(gpu, staged.bytes(used.sequences), execution.stream);
  gpu_copier_->run(keys_, values_, fill(staged, static_cast<std::int32_t*>(upload.host())),
                   execution.stream);
  if (staged.columns == layout.columns) {
    upload.copy(buffer, layout.bytes(used.sequences));
    return;
  }
  upload.copy(buffer, layout.bytes(0));
  upload.copy_rows(buffer + layout.block_table(), layout.columns * sizeof(std::int32_t),
                   layout.bytes(0), staged.columns * sizeof(std::int32_t), used.sequences);
}

void CacheMemory::check_layer(int index) const {
  if (index < 0 || index >= options_.layers) {
    fail("layer is ", index, "; expected 0 to ", options_.layers - 1);
  }
}

TensorView CacheMemory::pages_of(const core::PoolHalf& half, int layer, int dim) const {
  return TensorView::contiguous(half.page(layer, 0), options_.dtype,
                                {half.pages, half.page_size, options_.kv_heads, dim},
                                options_.device);
}

TensorView CacheMemory::value_pages(int layer) const {
  if (!options_.latent) {
    return pages_of(values_, layer, value_dim(options_));
  }
  TensorView first_columns = pages_of(keys_, layer, options_.head_dim);
  first_columns.shape[3] = value_dim(options_);
  return first_columns;
}

std::optional<TensorView> CacheMemory::scale_of(const std::optional<TensorView>& scales,
                                                int layer) {
  if (!scales) {
    return std::nullopt;
  }
  const core::i64 offset = layer * scales->strides[0] * element_bytes(scales->dtype);
  return TensorView{.data = static_cast<std::byte*>(scales->data) + offset,
                    .dtype = scales->dtype,
                    .device = scales->device,
                    .rank = 1,
                    .shape = {scales->shape[1]},
                    .strides = {scales->strides[1]}};
}

}  // namespace tilewise
