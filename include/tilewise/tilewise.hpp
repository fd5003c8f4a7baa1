#pragma once

#include <tilewise/append.hpp>
#include <tilewise/attention.hpp>
#include <tilewise/backward.hpp>
#include <tilewise/error.hpp>
#include <tilewise/execution.hpp>
#include <tilewise/merge.hpp>
#include <tilewise/paged_attention.hpp>
#include <tilewise/paged_cache.hpp>
#include <tilewise/sequences.hpp>
#include <tilewise/tensor.hpp>
#include <tilewise/variant.hpp>
