#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include <tilewise/error.hpp>
#include <tilewise/tensor.hpp>

#include "core/pages.hpp"
#include "core/strided.hpp"

namespace tilewise::problem {

template <class Exception = InvalidArgument, class... Pieces>
[[noreturn]] void fail(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  throw Exception(text.str());
}

bool has_elements(const TensorView& view);

// For a member that is not a std::optional: whether it was changed from `{}`.
inline bool is_given(const TensorView& view) { return view.rank != 0 || view.data != nullptr; }

std::string_view name_of(DType dtype);
std::string name_of(Device device);
std::string list_of(std::span<const std::int64_t> values);

inline std::span<const std::int64_t> shape_of(const TensorView& view) {
  return std::span(view.shape).first(view.rank);
}

inline std::span<const std::int64_t> strides_of(const TensorView& view) {
  return std::span(view.strides).first(view.rank);
}

// A dimension counted from the last, which is 1. Dimensions that the view lacks have size 1.
inline std::int64_t size_from_end(const TensorView& view, int position) {
  return position <= view.rank ? view.shape.at(view.rank - position) : 1;
}

// 0 where the size is 1, which makes the dimension broadcast.
inline std::int64_t stride_from_end(const TensorView& view, int position) {
  return size_from_end(view, position) == 1 ? 0 : view.strides.at(view.rank - position);
}

// The shape that a tensor must have, and the words for it. `packed` drops the batch from both.
struct ExpectedShape {
  std::span<const std::int64_t> sizes;
  std::string_view names;  // without the batch: "queries, heads, dim"
  bool packed = false;
};

// One named tensor, and the checks that any tensor may need. Each throws an error naming it.
class Argument {
 public:
  // Checks that the view is well formed and on `device`.
  Argument(std::string_view name, const TensorView& view, Device device);

  const Argument& has_type(std::initializer_list<DType> accepted) const;
  const Argument& is_floating() const;
  const Argument& is_integer() const;
  // Of a type that the device's kernels compute with.
  const Argument& is_computable() const;
  const Argument& is_computable_or_float8() const;
  // One dimension of (sequences + 1) integers.
  const Argument& is_offsets() const;
  const Argument& has_type_of(std::string_view other_name, const TensorView& other) const;
  const Argument& has_shape(const ExpectedShape& expected) const;
  // For a tensor with no batch dimension.
  const Argument& has_sizes(std::initializer_list<std::int64_t> sizes,
                            std::string_view names) const;
  const Argument& has_rank(int rank, std::string_view names) const;
  const Argument& has_usable_head_dim(int most = core::kMaxHeadDim) const;
  const Argument& is_like(std::string_view other_name, const TensorView& other) const;
  const Argument& broadcasts_to(const ExpectedShape& expected) const;
  const Argument& is_writable() const;

 private:
  std::string_view name_;
  const TensorView& view_;
};

// Checks that a tensor given to `run` differs from the planned one only in its address.
void check_layout(std::string_view name, const std::optional<TensorView>& given,
                  const std::optional<TensorView>& planned, Device device);

// The layouts of the public API, as kernels see them.
core::Strided rows_then_heads(const TensorView& view);  // (batch, rows, heads, dim)
core::Strided heads_then_rows(const TensorView& view);  // (batch, heads, rows)
core::Strided score_shaped(const TensorView& view);     // (batch, heads, queries, keys)
core::Strided per_head(const TensorView& view);         // (batch, heads)
core::Strided by_query(const TensorView& view);         // (batch, queries, columns)

// Each is null when the view is not given.
core::IndexArray index_array(const std::optional<TensorView>& view);
core::IndexTable index_table(const std::optional<TensorView>& view);

inline DType lse_type(DType input) {
  return input == DType::Float64 ? DType::Float64 : DType::Float32;
}

}  // namespace tilewise::problem
