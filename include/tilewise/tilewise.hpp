#pragma once

#include <tilewise/attention.hpp>
#include <tilewise/backward.hpp>
#include <tilewise/error.hpp>
#include <tilewise/execution.hpp>
#include <tilewise/merge.hpp>
#include <tilewise/tensor.hpp>
