#include "options.hpp"

#include "array_library.hpp"

namespace tilewise::bindings {
namespace {

// The fields of tilewise._call.Options.
enum Field : std::size_t {
  kCausal,
  kScale,
  kWindow,
  kSoftcap,
  kDropout,
  kTopLeft,
  kHeadsOutermost,
  kDeterministic,
  kQuantize,
  kAllowTf32,
  kBlockSize,
  kVariant
};

// The fields of tilewise._call.Variant.
enum VariantField : std::size_t { kScore, kScoreGradient, kVisible, kParameters };

// tilewise._call.PagedOptions starts with the same fields.
constexpr std::size_t kBatchInvariant = kSoftcap + 1;
constexpr std::size_t kPagedAllowTf32 = kSoftcap + 2;

// A tensor is refused: reading it would wait for its device and lose its gradient.
double read_number(nb::handle value, const char* name, const char* accepted = "a number") {
  double number = 0;
  if (!nb::isinstance<nb::float_>(value) && nb::hasattr(value, "requires_grad")) {
    throw InvalidType(std::string(name) + " is a tensor; it must be " + accepted);
  }
  if (!nb::try_cast(value, number)) {
    throw InvalidType(std::string(name) + " is a " + type_name_of(value) + "; it must be " +
                      accepted);
  }
  return number;
}

std::optional<double> read_optional_number(nb::handle value, const char* name) {
  if (value.is_none()) {
    return std::nullopt;
  }
  return read_number(value, name, "a number or None");
}

std::int64_t saturated(nb::handle integer) {
  const Py_ssize_t value = PyNumber_AsSsize_t(integer.ptr(), nullptr);
  if (PyErr_Occurred() != nullptr) {
    throw nb::python_error();
  }
  return value;
}

bool is_pair(nb::handle value) {
  return (nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value)) &&
         nb::len(value) == 2;
}

[[noreturn]] void reject_window(nb::handle window) {
  throw InvalidType(std::string("window is ") + nb::repr(window).c_str() +
                    "; it must be a pair (left, right), each an integer or None");
}

std::optional<std::int64_t> read_window_side(nb::handle window, std::size_t index) {
  const nb::object side = window[index];
  if (side.is_none()) {
    return std::nullopt;
  }
  if (PyIndex_Check(side.ptr()) == 0) {
    reject_window(window);
  }
  return saturated(side);
}

std::int64_t read_block_side(nb::handle size, std::size_t index) {
  const nb::object side = is_pair(size) ? size[index] : nb::borrow(size);
  if (PyIndex_Check(side.ptr()) == 0) {
    throw InvalidType(std::string("block_size is ") + nb::repr(size).c_str() +
                      "; it must be an integer or a pair (queries, keys)");
  }
  return saturated(side);
}

template <class Options>
Options read_common_options(const nb::tuple& options) {
  Options read{.scale = read_optional_number(field(options, kScale), "scale"),
               .causal = static_cast<bool>(nb::bool_(field(options, kCausal))),
               .softcap = read_optional_number(field(options, kSoftcap), "softcap")};
  const nb::handle window = field(options, kWindow);
  if (!window.is_none()) {
    if (!is_pair(window)) {
      reject_window(window);
    }
    read.window_left = read_window_side(window, 0);
    read.window_right = read_window_side(window, 1);
  }
  return read;
}

}  // namespace

AttentionOptions read_options(const nb::tuple& options) {
  auto read = read_common_options<AttentionOptions>(options);
  read.alignment =
      nb::bool_(field(options, kTopLeft)) ? Alignment::TopLeft : Alignment::BottomRight;
  read.dropout = read_number(field(options, kDropout), "dropout");
  read.quantize = static_cast<bool>(nb::bool_(field(options, kQuantize)));
  read.allow_tf32 = static_cast<bool>(nb::bool_(field(options, kAllowTf32)));
  read.block_queries = read_block_side(field(options, kBlockSize), 0);
  read.block_keys = read_block_side(field(options, kBlockSize), 1);
  if (const nb::handle variant = field(options, kVariant); !variant.is_none()) {
    const auto text = [&](std::size_t index) {
      return std::string(nb::str(variant[index]).c_str());
    };
    read.variant = {text(kScore), text(kScoreGradient), text(kVisible)};
  }
  return read;
}

nb::tuple variant_parameters(const nb::tuple& options) {
  const nb::handle variant = field(options, kVariant);
  return variant.is_none() ? nb::tuple() : nb::tuple(variant[std::size_t{kParameters}]);
}

PagedAttentionOptions read_paged_options(const nb::tuple& options) {
  auto read = read_common_options<PagedAttentionOptions>(options);
  read.batch_invariant = static_cast<bool>(nb::bool_(field(options, kBatchInvariant)));
  read.allow_tf32 = static_cast<bool>(nb::bool_(field(options, kPagedAllowTf32)));
  return read;
}

bool wants_heads_outermost(const nb::tuple& options) {
  return static_cast<bool>(nb::bool_(field(options, kHeadsOutermost)));
}

}  // namespace tilewise::bindings
