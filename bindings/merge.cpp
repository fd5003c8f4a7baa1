#include <string>
#include <vector>

#include "array_library.hpp"
#include "module.hpp"

namespace tilewise::bindings {
namespace {

// `arrays` holds each part's output and then its LSE; there is at least one part.
nb::tuple merge_parts(const nb::tuple& description, const nb::tuple& arrays) {
  const ArrayLibrary library(description);
  std::vector<PartialResult> parts(arrays.size() / 2);
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const std::string name = "part " + std::to_string(index);
    parts[index] = {library.view(arrays[2 * index], (name + "'s out").c_str()),
                    library.view(arrays[2 * index + 1], (name + "'s lse").c_str())};
  }

  const Output out = library.new_out(arrays[0], parts.at(0).out);
  const Output lse = library.new_lse(arrays[0], out.view);
  const Execution execution = library.execution(out.view.device);
  {
    const nb::gil_scoped_release unlocked;
    merge(parts, {out.view, lse.view}, execution);
  }
  return nb::make_tuple(out.array, lse.array);
}

// Each tuple after the first is an output and its LSE; so is the result, the part's gradients.
nb::tuple part_gradients(const nb::tuple& description, const nb::tuple& part,
                         const nb::tuple& result, const nb::tuple& d_result) {
  const ArrayLibrary library(description);
  const auto read = [&](const nb::tuple& pair) {
    return PartialResult{library.view(field(pair, 0), "out"), library.view(field(pair, 1), "lse")};
  };
  const PartialResult part_views = read(part);
  const PartialResult result_views = read(result);
  const PartialResult d_result_views = read(d_result);

  const Output d_out = library.new_out(field(part, 0), part_views.out);
  const Output d_lse = library.new_lse(field(part, 0), part_views.out);
  const Execution execution = library.execution(d_out.view.device);
  {
    const nb::gil_scoped_release unlocked;
    merge_backward(part_views, result_views, d_result_views, {d_out.view, d_lse.view}, execution);
  }
  return nb::make_tuple(d_out.array, d_lse.array);
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge", merge_parts);
  module.def("merge_backward", part_gradients);
}

}  // namespace tilewise::bindings
