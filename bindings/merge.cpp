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

}  // namespace

void bind_merge(nb::module_& module) { module.def("merge", merge_parts); }

}  // namespace tilewise::bindings
