#include "module.hpp"

#include <exception>

#include <tilewise/error.hpp>

#include "core/base.hpp"

namespace {

// Other library errors are std::runtime_error, which nanobind raises as RuntimeError.
void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const tilewise::InvalidType& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const tilewise::InvalidArgument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nanobind::register_exception_translator(translate_error);
  module.attr("__version__") = TILEWISE_VERSION;
  module.attr("WIDEST_HEAD") = tilewise::core::kMaxHeadDim;
  tilewise::bindings::bind_attention(module);
  tilewise::bindings::bind_paged(module);
  tilewise::bindings::bind_paged_cache(module);
  tilewise::bindings::bind_scheduler(module);
  tilewise::bindings::bind_merge(module);
  tilewise::bindings::bind_diagnostics(module);
}
