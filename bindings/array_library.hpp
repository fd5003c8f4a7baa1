#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include <nanobind/nanobind.h>

#include <tilewise/tilewise.hpp>

#include "dlpack.hpp"

namespace tilewise::bindings {

namespace nb = nanobind;

// A new array, and the view through which the library fills it.
struct Output {
  nb::object array = nb::none();
  TensorView view = {};
};

// PyTorch or NumPy, as described by a tilewise._call.ArrayLibrary, for the length of one call.
class ArrayLibrary {
 public:
  explicit ArrayLibrary(const nb::tuple& description);

  // Views stay valid for as long as the caller keeps the array. Errors call it `name`.
  [[nodiscard]] TensorView view(nb::handle array, const char* name) const;
  [[nodiscard]] std::optional<TensorView> optional_view(nb::handle array, const char* name) const;

  // All are contiguous and on the device of `neighbour`, whose type `out` has too, unless `shape`
  // is of BF16.
  [[nodiscard]] Output new_out(nb::handle neighbour, const TensorView& shape) const;
  [[nodiscard]] Output new_lse(nb::handle neighbour, const TensorView& out) const;
  [[nodiscard]] Output new_state(nb::handle neighbour, const TensorView& out) const;
  [[nodiscard]] Output new_workspace(nb::handle neighbour, std::size_t bytes) const;

  // The library's current stream on a GPU, or its thread count on the CPU.
  [[nodiscard]] Execution execution(Device device) const;

 private:
  [[nodiscard]] TensorView view_through_dlpack(nb::handle array, const char* name) const;
  [[nodiscard]] Output allocate(nb::handle neighbour, nb::handle shape, nb::handle dtype) const;

  nb::handle array_type_;
  nb::handle empty_;
  nb::handle thread_count_;
  const dlpack::ExchangeApi* exchange_ = nullptr;  // null: arrays offer the buffer protocol
};

inline nb::handle field(const nb::tuple& fields, std::size_t index) { return fields[index].ptr(); }

// "torch.Tensor" or "list", for error messages.
std::string type_name_of(nb::handle object);

}  // namespace tilewise::bindings
