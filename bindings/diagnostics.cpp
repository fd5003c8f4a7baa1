#include "api/diagnostics.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <tilewise/error.hpp>

#include "api/explanation.hpp"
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

using Pair = std::pair<int, int>;
using Bound = std::optional<std::int64_t>;

diagnostics::Explanation explain(const KernelSet& kind, int batch, Pair lengths, Pair heads,
                                 bool causal, std::pair<Bound, Bound> window) {
  return diagnostics::explain(
      {kind.dtype, batch, lengths.first, lengths.second, heads.first, heads.second, kind.head_dim,
       kind.value_dim, causal, window.first, window.second, kind.features, kind.page_size},
      kind.architecture);
}

void bind_explanation(nb::module_& module) {
  using core::TileWalk;
  using cuda::Hardware;
  using cuda::KernelAccount;
  using cuda::TileAccount;
  using diagnostics::Explanation;

  nb::class_<Hardware>(module, "Hardware")
      .def_ro("architecture", &Hardware::architecture)
      .def_ro("multiprocessors", &Hardware::multiprocessors)
      .def_ro("l2_bytes", &Hardware::l2_bytes)
      .def_ro("shared_bytes", &Hardware::shared_bytes);

  nb::class_<TileWalk>(module, "TileWalk")
      .def("visits", [](const TileWalk& walk, int tile) { return walk.tiles.contains(tile); })
      .def("masks", &TileWalk::partial);

  nb::class_<TileAccount>(module, "TileAccount")
      .def_ro("rows", &TileAccount::rows)
      .def_ro("columns", &TileAccount::columns)
      .def_ro("rows_are_keys", &TileAccount::rows_are_keys)
      .def_ro("packed_heads", &TileAccount::packed_heads)
      .def_ro("rows_left_out", &TileAccount::rows_left_out)
      .def_ro("full", &TileAccount::full)
      .def_ro("masked", &TileAccount::masked)
      .def_ro("skipped", &TileAccount::skipped)
      .def_ro("down", &TileAccount::down)
      .def_ro("across", &TileAccount::across)
      .def_ro("map_step", &TileAccount::map_step)
      .def_ro("map", &TileAccount::map);

  nb::class_<KernelAccount>(module, "KernelAccount")
      .def_ro("name", &KernelAccount::name)
      .def_ro("job", &KernelAccount::job)
      .def_ro("requested_bytes", &KernelAccount::requested_bytes)
      .def_ro("distinct_bytes", &KernelAccount::distinct_bytes)
      .def_ro("flops", &KernelAccount::flops)
      .def_ro("blocks", &KernelAccount::blocks)
      .def_ro("threads", &KernelAccount::threads)
      .def_ro("shared_bytes", &KernelAccount::shared_bytes)
      .def_ro("key_parts", &KernelAccount::key_parts)
      .def_ro("tiles", &KernelAccount::tiles);

  nb::class_<Explanation>(module, "Explanation")
      .def_ro("hardware", &Explanation::hardware)
      .def_ro("visible_pairs", &Explanation::visible_pairs)
      .def_ro("forward", &Explanation::forward)
      .def_ro("backward", &Explanation::backward);

  module.def("explain", explain);
}

}  // namespace

void bind_diagnostics(nb::module_& module) {
  bind_explanation(module);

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
