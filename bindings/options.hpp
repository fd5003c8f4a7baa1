#pragma once

#include <nanobind/nanobind.h>

#include <tilewise/attention.hpp>
#include <tilewise/paged_attention.hpp>

namespace tilewise::bindings {

// Converts a tilewise._call.Options. Only types are checked here; the library checks values.
AttentionOptions read_options(const nanobind::tuple& options);

// Its variant's pairs of a name and a value.
nanobind::tuple variant_parameters(const nanobind::tuple& options);

// Converts a tilewise._call.PagedOptions.
PagedAttentionOptions read_paged_options(const nanobind::tuple& options);

bool wants_heads_outermost(const nanobind::tuple& options);

}  // namespace tilewise::bindings
