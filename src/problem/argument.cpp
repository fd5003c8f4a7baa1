#include "problem/argument.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

namespace tilewise::problem {
namespace {

std::span<const std::int64_t> sizes_of(const ExpectedShape& expected) {
  return expected.sizes.subspan(expected.packed ? 1 : 0);
}

std::string words_for(const ExpectedShape& expected) {
  return (expected.packed ? "(" : "(batch, ") + std::string(expected.names) +
         ") = " + list_of(sizes_of(expected));
}

std::string layout_of(const std::optional<TensorView>& view) {
  if (!view) {
    return "not given";
  }
  return std::string(name_of(view->dtype)) + " of shape " + list_of(shape_of(*view)) +
         " and strides " + list_of(strides_of(*view));
}

// Each position counts from the last dimension, which is 1; 0 stands for a missing one.
core::Strided strided(const TensorView& view, int batch, int head, int row, int column) {
  const auto stride = [&](int position) {
    return position == 0 ? 0 : stride_from_end(view, position);
  };
  return {.data = view.data,
          .batch_stride = stride(batch),
          .head_stride = stride(head),
          .row_stride = stride(row),
          .column_stride = stride(column),
          .type = static_cast<core::Element>(view.dtype)};
}

// A head dimension of 1 is as contiguous as any other.
core::Strided with_unit_columns(core::Strided tensor, const TensorView& view) {
  if (size_from_end(view, 1) == 1) {
    tensor.column_stride = 1;
  }
  return tensor;
}

}  // namespace

bool has_elements(const TensorView& view) {
  return std::ranges::none_of(shape_of(view), [](std::int64_t size) { return size == 0; });
}

std::string_view name_of(DType dtype) {
  constexpr std::array kNames = {"float16", "bfloat16", "float32", "float64",
                                 "int32",   "int64",    "bool",    "float8_e4m3fn"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames.at(index) : "unknown";
}

std::string name_of(Device device) {
  return device.kind == DeviceKind::Cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string list_of(std::span<const std::int64_t> values) {
  std::string text;
  for (const std::int64_t value : values) {
    text += (text.empty() ? "" : ", ") + std::to_string(value);
  }
  return "(" + text + ")";
}

Argument::Argument(std::string_view name, const TensorView& view, Device device)
    : name_(name), view_(view) {
  if (view.rank < 0 || view.rank > TensorView::kMaxRank) {
    fail(name, " has ", view.rank, " dimensions; expected at most ", TensorView::kMaxRank);
  }
  for (const std::int64_t size : shape_of(view)) {
    if (size < 0 || size > core::kMaxLength) {
      fail(name, " has shape ", list_of(shape_of(view)), "; expected sizes from 0 to ",
           core::kMaxLength);
    }
  }
  if (view.device != device) {
    fail(name, " is on device ", name_of(view.device), "; expected ", name_of(device),
         ", as all tensors of a call share one device");
  }
  if (view.data == nullptr && has_elements(view)) {
    fail(name, " has shape ", list_of(shape_of(view)), " and a null address");
  }
  const int bytes = core::size_of(static_cast<core::Element>(view.dtype));
  if (device.kind == DeviceKind::Cuda && reinterpret_cast<std::uintptr_t>(view.data) % bytes != 0) {
    fail(name, " has address ", view.data, "; on a GPU it must be a multiple of the ", bytes,
         " bytes of one element");
  }
}

const Argument& Argument::has_type(std::initializer_list<DType> accepted) const {
  if (std::ranges::find(accepted, view_.dtype) == accepted.end()) {
    std::string names;
    for (const DType* dtype = accepted.begin(); dtype != accepted.end(); ++dtype) {
      if (dtype != accepted.begin()) {
        names += dtype + 1 == accepted.end() ? " or " : ", ";
      }
      names += name_of(*dtype);
    }
    fail<InvalidType>(name_, " has dtype ", name_of(view_.dtype), "; expected ", names, " on ",
                      name_of(view_.device));
  }
  return *this;
}

const Argument& Argument::is_floating() const {
  return has_type({DType::Float16, DType::BFloat16, DType::Float32, DType::Float64});
}

const Argument& Argument::is_integer() const { return has_type({DType::Int32, DType::Int64}); }

const Argument& Argument::is_computable() const {
  using enum DType;
  return view_.device.kind == DeviceKind::Cuda ? has_type({Float16, BFloat16, Float32})
                                               : is_floating();
}

const Argument& Argument::is_computable_or_float8() const {
  using enum DType;
  return view_.device.kind == DeviceKind::Cuda
             ? has_type({Float16, BFloat16, Float32, Float8E4M3})
             : has_type({Float16, BFloat16, Float32, Float64, Float8E4M3});
}

const Argument& Argument::is_offsets() const {
  is_integer();
  if (view_.rank != 1 || view_.shape[0] == 0) {
    fail(name_, " has shape ", list_of(shape_of(view_)),
         "; expected one dimension of (sequences + 1) entries");
  }
  return *this;
}

const Argument& Argument::has_type_of(std::string_view other_name, const TensorView& other) const {
  if (view_.dtype != other.dtype) {
    fail<InvalidType>(name_, " has dtype ", name_of(view_.dtype), "; expected ",
                      name_of(other.dtype), ", the dtype of ", other_name);
  }
  return *this;
}

const Argument& Argument::has_shape(const ExpectedShape& expected) const {
  if (!std::ranges::equal(shape_of(view_), sizes_of(expected))) {
    fail(name_, " has shape ", list_of(shape_of(view_)), "; expected ", words_for(expected));
  }
  return *this;
}

const Argument& Argument::has_sizes(std::initializer_list<std::int64_t> sizes,
                                    std::string_view names) const {
  if (!std::ranges::equal(shape_of(view_), sizes)) {
    fail(name_, " has shape ", list_of(shape_of(view_)), "; expected (", names,
         ") = ", list_of({sizes.begin(), sizes.size()}));
  }
  return *this;
}

const Argument& Argument::has_rank(int rank, std::string_view names) const {
  if (view_.rank != rank) {
    fail(name_, " has shape ", list_of(shape_of(view_)), "; expected ", rank, " dimensions: (",
         names, ")");
  }
  return *this;
}

const Argument& Argument::has_usable_head_dim(int most) const {
  const std::int64_t dim = size_from_end(view_, 1);
  if (dim < 1 || dim > most) {
    fail(name_, " has head dimension ", dim, "; expected 1 to ", most);
  }
  return *this;
}

const Argument& Argument::is_like(std::string_view other_name, const TensorView& other) const {
  if (!std::ranges::equal(shape_of(view_), shape_of(other))) {
    fail(name_, " has shape ", list_of(shape_of(view_)), "; expected ", list_of(shape_of(other)),
         ", the shape of ", other_name);
  }
  return has_type_of(other_name, other);
}

const Argument& Argument::broadcasts_to(const ExpectedShape& expected) const {
  bool fits = true;
  for (int position = 1; fits && position <= view_.rank; ++position) {
    const std::int64_t size = size_from_end(view_, position);
    const bool is_expected = position <= std::ssize(sizes_of(expected));
    fits = size == 1 || (is_expected && size == expected.sizes[expected.sizes.size() - position]);
  }
  if (!fits) {
    fail(name_, " has shape ", list_of(shape_of(view_)), "; expected one that broadcasts to ",
         words_for(expected));
  }
  return *this;
}

const Argument& Argument::is_writable() const {
  for (int position = 1; position <= view_.rank; ++position) {
    if (size_from_end(view_, position) > 1 && stride_from_end(view_, position) == 0 &&
        has_elements(view_)) {
      fail(name_, " has strides ", list_of(strides_of(view_)),
           "; an output cannot be broadcast, as its elements would overlap");
    }
  }
  return *this;
}

void check_layout(std::string_view name, const std::optional<TensorView>& given,
                  const std::optional<TensorView>& planned, Device device) {
  bool same = !given && !planned;
  if (given) {
    const Argument well_formed(name, *given, device);
    same = planned && given->dtype == planned->dtype &&
           std::ranges::equal(shape_of(*given), shape_of(*planned)) &&
           std::ranges::equal(strides_of(*given), strides_of(*planned));
  }
  if (!same) {
    fail(name, " is ", layout_of(given), ", but was ", layout_of(planned), " in the plan");
  }
}

core::Strided rows_then_heads(const TensorView& view) {
  return with_unit_columns(strided(view, 4, 2, 3, 1), view);
}

core::Strided heads_then_rows(const TensorView& view) { return strided(view, 3, 2, 1, 0); }

core::Strided score_shaped(const TensorView& view) { return strided(view, 4, 3, 2, 1); }

core::Strided per_head(const TensorView& view) { return strided(view, 2, 1, 0, 0); }

core::Strided by_query(const TensorView& view) { return strided(view, 3, 0, 2, 1); }

core::IndexArray index_array(const std::optional<TensorView>& view) {
  if (!view) {
    return {};
  }
  return {view->data, stride_from_end(*view, 1), view->dtype == DType::Int64};
}

core::IndexTable index_table(const std::optional<TensorView>& view) {
  if (!view) {
    return {};
  }
  return {.entries = {view->data, 1, view->dtype == DType::Int64},
          .row_stride = stride_from_end(*view, 2),
          .column_stride = stride_from_end(*view, 1)};
}

}  // namespace tilewise::problem
