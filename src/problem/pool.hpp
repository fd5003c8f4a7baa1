// What paged attention and append have in common: the pool of pages, and the table into it.
#pragma once

#include <optional>
#include <string_view>

#include <tilewise/tensor.hpp>

#include "core/pages.hpp"

namespace tilewise::problem {

struct Pool {
  const TensorView& k_pages;
  const TensorView& v_pages;
  const std::optional<TensorView>& block_table;
  const std::optional<TensorView>& k_scale;
  const std::optional<TensorView>& v_scale;

  template <class Tensors>
  static Pool of(const Tensors& tensors) {
    return {tensors.k_pages, tensors.v_pages, tensors.block_table, tensors.k_scale,
            tensors.v_scale};
  }

  // `rows` are the checked queries or new keys, which set the device, type and head dimension.
  void check_keys(std::string_view rows_name, const TensorView& rows) const;
  void check_values() const;
  void check_table(std::int64_t sequences) const;

  [[nodiscard]] core::Pages pages() const;
  // How many slots one sequence can have.
  [[nodiscard]] int room() const;
};

}  // namespace tilewise::problem
