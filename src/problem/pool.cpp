#include "problem/pool.hpp"

#include <algorithm>

#include "problem/argument.hpp"

namespace tilewise::problem {
namespace {

void check_scale(std::string_view name, const std::optional<TensorView>& scale,
                 const TensorView& pages) {
  if (!scale) {
    return;
  }
  if (pages.dtype != DType::Float8E4M3) {
    fail(name, " was given with pages of ", name_of(pages.dtype), "; only pages of ",
         name_of(DType::Float8E4M3), " have scales");
  }
  Argument(name, *scale, pages.device).is_floating().has_sizes({pages.shape[2]}, "kv_heads");
}

}  // namespace

void Pool::check_keys(std::string_view rows_name, const TensorView& rows) const {
  const Argument keys("k_pages", k_pages, rows.device);
  keys.has_rank(4, "pages, page_size, kv_heads, dim");
  if (rows.dtype == DType::Float32 && k_pages.dtype == DType::Float8E4M3 &&
      rows.device.kind == DeviceKind::Cuda) {
    fail<InvalidType>(rows_name,
                      " has dtype float32 and k_pages float8_e4m3fn, which only the CPU ",
                      "accepts; on a GPU, make ", rows_name, " float16 or bfloat16");
  }
  if (rows.dtype == DType::Float64 || rows.dtype == DType::Float8E4M3) {
    keys.has_type_of(rows_name, rows);
  } else {
    keys.has_type({rows.dtype, DType::Float8E4M3});
  }
  const std::int64_t dim = k_pages.shape[3];
  if (dim != size_from_end(rows, 1)) {
    fail("k_pages has head dimension ", dim, "; expected ", size_from_end(rows, 1), ", that of ",
         rows_name);
  }
  check_scale("k_scale", k_scale, k_pages);
}

void Pool::check_values() const {
  const auto [pages, page_size, kv_heads, dim] = k_pages.shape;
  Argument("v_pages", v_pages, k_pages.device)
      .has_type_of("k_pages", k_pages)
      .has_sizes({pages, page_size, kv_heads, size_from_end(v_pages, 1)},
                 "k_pages' pages, page_size and kv_heads, value_dim")
      .has_usable_head_dim();
  check_scale("v_scale", v_scale, v_pages);
}

void Pool::check_table(std::int64_t sequences) const {
  if (block_table) {
    Argument("block_table", *block_table, k_pages.device)
        .is_integer()
        .has_rank(2, "sequences, columns")
        .has_sizes({sequences, block_table->shape[1]}, "sequences, columns");
  } else if (k_pages.shape[0] < sequences) {
    fail("k_pages has ", k_pages.shape[0], " pages for ", sequences,
         " sequences; without a block_table, expected a page for each");
  }
}

core::Pages Pool::pages() const {
  const auto size = static_cast<int>(k_pages.shape[1]);
  return {.table = index_table(block_table),
          .size = std::max(size, 1),
          .count = size == 0 ? 0 : static_cast<int>(k_pages.shape[0])};
}

int Pool::room() const {
  const std::int64_t slots = (block_table ? block_table->shape[1] : 1) * k_pages.shape[1];
  return k_pages.shape[0] == 0 ? 0
                               : static_cast<int>(std::min<std::int64_t>(slots, core::kMaxLength));
}

}  // namespace tilewise::problem
