#include "array_library.hpp"

#include <algorithm>
#include <memory>
#include <string_view>

#include <tilewise/attention.hpp>

namespace tilewise::bindings {
namespace {

// The fields of tilewise._call.ArrayLibrary.
enum Field : std::size_t { kArrayType, kExchangeApi, kEmpty, kThreadCount };

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

[[noreturn]] void reject_element_type(nb::handle array, const char* name) {
  throw InvalidType(std::string(name) + " has dtype " + text_of(array.attr("dtype")) +
                    "; the types that tilewise reads are float16, bfloat16, float32, float64 and "
                    "float8_e4m3fn for values, int32 and int64 for offsets and lengths, "
                    "and bool for masks");
}

void check_rank(int rank, const char* name) {
  if (rank > TensorView::kMaxRank) {
    throw InvalidArgument(std::string(name) + " has " + std::to_string(rank) +
                          " dimensions; at most " + std::to_string(TensorView::kMaxRank) +
                          " are accepted");
  }
}

std::optional<DType> element_type(dlpack::TypeCode code, Py_ssize_t bits) {
  using enum dlpack::TypeCode;
  struct Entry {
    dlpack::TypeCode code;
    int bits;
    DType dtype;
  };
  static constexpr std::array<Entry, 8> kEntries = {{{BFloat, 16, DType::BFloat16},
                                                     {Float, 16, DType::Float16},
                                                     {Float, 32, DType::Float32},
                                                     {Float, 64, DType::Float64},
                                                     {Int, 32, DType::Int32},
                                                     {Int, 64, DType::Int64},
                                                     {Bool, 8, DType::Bool},
                                                     {Float8E4M3, 8, DType::Float8E4M3}}};
  for (const Entry& entry : kEntries) {
    if (entry.code == code && entry.bits == bits) {
      return entry.dtype;
    }
  }
  return std::nullopt;
}

std::optional<DType> element_type(const Py_buffer& buffer) {
  std::string_view format = buffer.format;
  if (format.starts_with('=')) {
    format.remove_prefix(1);
  }
  const Py_ssize_t bits = buffer.itemsize * 8;
  if (format == "e" || format == "f" || format == "d") {
    return element_type(dlpack::TypeCode::Float, bits);
  }
  if (format == "i" || format == "l" || format == "q") {
    return element_type(dlpack::TypeCode::Int, bits);
  }
  return format == "?" ? element_type(dlpack::TypeCode::Bool, bits) : std::nullopt;
}

// Unlike DLPack, the buffer protocol exports read-only arrays in every version of NumPy.
TensorView view_through_buffer(nb::handle array, const char* name) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    reject_element_type(array, name);
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  const std::optional<DType> dtype = element_type(buffer);
  if (!dtype) {
    reject_element_type(array, name);
  }
  check_rank(buffer.ndim, name);
  TensorView view{.data = buffer.buf, .dtype = *dtype, .rank = buffer.ndim};
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = buffer.shape[axis];
    view.strides[axis] = buffer.strides[axis] / buffer.itemsize;
  }
  return view;
}

Device device_of(const dlpack::Tensor& tensor, nb::handle array, const char* name) {
  switch (tensor.device_type) {
    case dlpack::DeviceType::Cpu:
    case dlpack::DeviceType::PinnedCpu:
      return {};
    case dlpack::DeviceType::Cuda:
      return {DeviceKind::Cuda, tensor.device_index};
  }
  throw InvalidArgument(std::string(name) + " is on device " + text_of(array.attr("device")) +
                        "; it must be on cpu or cuda");
}

const dlpack::ExchangeApi* exchange_api_in(nb::handle capsule) {
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      nb::cast<nb::capsule>(capsule).data(dlpack::kCapsuleName));
  while (api != nullptr && api->major_version != dlpack::kMajorVersion) {
    api = api->older;
  }
  if (api == nullptr || api->borrow == nullptr) {
    throw Unavailable("this version of PyTorch does not lend tensors through DLPack 1");
  }
  return api;
}

nb::list lse_sizes(const TensorView& out) {
  const bool batched = out.rank == TensorView::kMaxRank;
  nb::list sizes;
  if (batched) {
    sizes.append(out.shape[0]);
  }
  sizes.append(out.shape[batched ? 2 : 1]);
  sizes.append(out.shape[batched ? 1 : 0]);
  return sizes;
}

nb::str lse_type(const TensorView& out) {
  return nb::str(out.dtype == DType::Float64 ? "float64" : "float32");
}

}  // namespace

std::string type_name_of(nb::handle object) { return nb::inst_name(object).c_str(); }

ArrayLibrary::ArrayLibrary(const nb::tuple& description)
    : array_type_(field(description, kArrayType)),
      empty_(field(description, kEmpty)),
      thread_count_(field(description, kThreadCount)) {
  const nb::handle capsule = field(description, kExchangeApi);
  if (!capsule.is_none()) {
    exchange_ = exchange_api_in(capsule);
  }
}

TensorView ArrayLibrary::view(nb::handle array, const char* name) const {
  if (PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(array_type_.ptr())) == 0) {
    throw InvalidType(std::string(name) + " is a " + type_name_of(array) + "; it must be a " +
                      nb::type_name(array_type_).c_str() + ", like the call's first array");
  }
  return exchange_ != nullptr ? view_through_dlpack(array, name) : view_through_buffer(array, name);
}

std::optional<TensorView> ArrayLibrary::optional_view(nb::handle array, const char* name) const {
  return array.is_none() ? std::nullopt : std::optional(view(array, name));
}

TensorView ArrayLibrary::view_through_dlpack(nb::handle array, const char* name) const {
  dlpack::Tensor tensor{};
  if (exchange_->borrow(array.ptr(), &tensor) != 0) {
    const nb::python_error cause;
    const std::string reason = text_of(cause.value());
    throw InvalidArgument(std::string(name) + " must be a dense tensor on cpu or cuda: " +
                          reason.substr(0, reason.find('\n')));
  }
  const std::optional<DType> dtype = element_type(tensor.type_code, tensor.type_bits);
  if (!dtype || tensor.type_lanes != 1) {
    reject_element_type(array, name);
  }
  check_rank(tensor.rank, name);
  // PyTorch keeps this sign in a flag, which DLPack does not carry.
  if (array.attr("is_neg")().ptr() == Py_True) {
    throw InvalidArgument(std::string(name) + " is a negated view; pass its resolve_neg()");
  }
  TensorView view{.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                  .dtype = *dtype,
                  .device = device_of(tensor, array, name),
                  .rank = tensor.rank};
  std::copy_n(tensor.shape, view.rank, view.shape.begin());
  std::copy_n(tensor.strides, view.rank, view.strides.begin());
  return view;
}

Output ArrayLibrary::allocate(nb::handle neighbour, nb::handle shape, nb::handle dtype) const {
  nb::object array = empty_(neighbour, shape, dtype);
  const TensorView written = view(array, "an output");
  return {std::move(array), written};
}

// Outputs are made before the arguments are checked, so any rank must get through here.
Output ArrayLibrary::new_out(nb::handle neighbour, const TensorView& shape) const {
  nb::list sizes;
  for (int axis = 0; axis < shape.rank; ++axis) {
    sizes.append(shape.shape[axis]);
  }
  if (shape.dtype == DType::BFloat16) {  // also the output of FP8
    return allocate(neighbour, sizes, nb::str("bfloat16"));
  }
  return allocate(neighbour, sizes, nb::none());
}

Output ArrayLibrary::new_lse(nb::handle neighbour, const TensorView& out) const {
  return allocate(neighbour, lse_sizes(out), lse_type(out));
}

Output ArrayLibrary::new_state(nb::handle neighbour, const TensorView& out) const {
  nb::list sizes = lse_sizes(out);
  sizes.append(state_columns(out.dtype, out.shape[std::max(out.rank, 1) - 1]));
  return allocate(neighbour, sizes, lse_type(out));
}

Output ArrayLibrary::new_workspace(nb::handle neighbour, std::size_t bytes) const {
  const std::size_t words = (bytes + sizeof(float) - 1) / sizeof(float);
  return allocate(neighbour, nb::make_tuple(words), nb::str("float32"));
}

Execution ArrayLibrary::execution(Device device) const {
  Execution execution;
  if (device.kind == DeviceKind::Cpu) {
    execution.threads = nb::cast<int>(thread_count_());
  } else if (exchange_->current_stream(dlpack::DeviceType::Cuda, device.index, &execution.stream) !=
             0) {
    throw nb::python_error();
  }
  return execution;
}

}  // namespace tilewise::bindings
