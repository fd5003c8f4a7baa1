#include "api/diagnostics.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <tilewise/error.hpp>

#include "module.hpp"
#include "problem/argument.hpp"

namespace tilewise::bindings {
namespace {

namespace nb = nanobind;
using diagnostics::CompiledKernel;
using diagnostics::Component;
using diagnostics::KernelSet;

DType kernel_type_named(const std::string& name) {
  for (const DType type : {DType::Float16, DType::BFloat16, DType::Float32, DType::Float8E4M3}) {
    if (name == problem::name_of(type)) {
      return type;
    }
  }
  throw InvalidArgument("dtype_name is '" + name +
                        "'; GPU kernels take float16, bfloat16, float32 or float8_e4m3fn");
}

void construct_kernel_set(KernelSet* place, std::string architecture, const std::string& dtype_name,
                          int head_dim, int value_dim, std::vector<std::string> features,
                          int page_size) {
  new (place) KernelSet{std::move(architecture),
                        kernel_type_named(dtype_name),
                        head_dim,
                        value_dim,
                        std::move(features),
                        page_size};
}

}  // namespace

void bind_diagnostics(nb::module_& module) {
  nb::class_<Component>(module, "Component")
      .def_ro("backend", &Component::backend)
      .def_ro("name", &Component::name)
      .def_ro("available", &Component::available)
      .def_ro("selected", &Component::selected)
      .def_ro("detail", &Component::detail);

  nb::class_<KernelSet>(module, "KernelSet")
      .def("__init__", construct_kernel_set, nb::arg("architecture"), nb::arg("dtype_name"),
           nb::arg("head_dim"), nb::arg("value_dim"), nb::arg("features"),
           nb::arg("page_size") = 0);

  nb::class_<CompiledKernel>(module, "CompiledKernel")
      .def_ro("name", &CompiledKernel::name)
      .def_ro("log", &CompiledKernel::log)
      .def_ro("from_cache", &CompiledKernel::from_cache);

  module.def("components", diagnostics::components);
  module.def("kernel_names", diagnostics::kernel_names);
  module.def("precompile", diagnostics::precompile, nb::call_guard<nb::gil_scoped_release>());
  module.def("cache_folder", diagnostics::cache_folder);
  module.def("add_nvrtc_folder", diagnostics::add_nvrtc_folder);
}

}  // namespace tilewise::bindings
