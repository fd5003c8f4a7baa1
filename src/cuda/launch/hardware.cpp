#include "cuda/launch/hardware.hpp"

#include <algorithm>
#include <charconv>

#include "problem/argument.hpp"

namespace tilewise::cuda {
namespace {

constexpr int kWidestOnHopper = 256;
constexpr int kLeastSharedKiB = 99;

}  // namespace

Hardware Hardware::of_architecture(int architecture) {
  const bool is_like_a100 = architecture == 80 || architecture == 87;
  const bool is_like_h100 = architecture >= kHopper && architecture < 120;
  return {.multiprocessors = is_like_h100 ? 132 : 108,
          .l2_bytes = (is_like_h100 ? 50 : 40) << 20,
          .architecture = architecture,
          .instructions = architecture,
          .shared_bytes = (is_like_h100   ? 227
                           : is_like_a100 ? 163
                                          : kLeastSharedKiB) *
                          1024};
}

Hardware Hardware::named(std::string_view name) {
  int architecture = 0;
  const std::string_view digits = name == "sm_90a"          ? "90"
                                  : name.starts_with("sm_") ? name.substr(3)
                                                            : "";
  if (std::from_chars(digits.begin(), digits.end(), architecture).ptr != digits.end() ||
      architecture < kOldestArchitecture) {
    problem::fail("architecture is '", name, "'; expected sm_80 or a later one, such as sm_90");
  }
  return of_architecture(architecture);
}

Hardware Hardware::as_forced(const problem::Overrides& forced) const {
  Hardware hardware = *this;
  if (const auto older = forced.find("architecture");
      older && *older < std::min(kHopper, architecture)) {
    hardware.instructions = std::max(*older, kOldestArchitecture);
  }
  if (const auto kib = forced.find("shared_kib"); kib && hardware.instructions != kHopper) {
    hardware.shared_bytes = std::clamp(*kib, kLeastSharedKiB, shared_bytes / 1024) * 1024;
  }
  return hardware;
}

bool Hardware::takes_hopper_schedule(const core::AttentionProblem& problem) const {
  return instructions == kHopper && problem.q.type != core::Element::Float32 &&
         std::max(problem.head_dim, problem.value_dim) <= kWidestOnHopper;
}

void Hardware::check_products(const core::AttentionProblem& problem) const {
  if (problem.q.type != core::Element::Float8E4M3 && !problem.quantizes) {
    return;
  }
  const char* cause = problem.quantizes ? "quantize is set" : "q is float8_e4m3fn";
  if (instructions != kHopper) {
    problem::fail(cause, ", but FP8 products need sm_90 and the GPU is sm_", instructions);
  }
  if (!takes_hopper_schedule(problem)) {
    problem::fail(cause, " and a head dimension is ", std::max(problem.head_dim, problem.value_dim),
                  "; FP8 products on a GPU take at most ", kWidestOnHopper);
  }
}

}  // namespace tilewise::cuda
