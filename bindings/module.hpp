#pragma once

#include <nanobind/nanobind.h>

namespace tilewise::bindings {

void bind_attention(nanobind::module_& module);
void bind_paged(nanobind::module_& module);
void bind_paged_cache(nanobind::module_& module);
void bind_scheduler(nanobind::module_& module);
void bind_merge(nanobind::module_& module);
void bind_diagnostics(nanobind::module_& module);

}  // namespace tilewise::bindings
