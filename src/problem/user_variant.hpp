// Checks a user's variant, and turns it into source text and a parameter block.
#pragma once

#include <bit>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <tilewise/attention.hpp>

#include "core/user_variant.hpp"

namespace tilewise::core {

// What is compiled of a variant. A plan keeps it for as long as its problems point to it.
struct UserCode {
  struct Gradient {
    int word;  // of the parameter block, with its address
    std::size_t bytes;
  };

  // Defines tilewise::user::Hooks<Backend, kAddsGradients>, against core/user_hooks.hpp.
  std::string text;
  std::vector<Gradient> gradients;      // which a backward call must first set to zero
  bool keeps_scores = false;            // its derivative needs the scores that it was given
  bool only_masks_by_position = false;  // it changes no score, and reads no tensor
};

}  // namespace tilewise::core

namespace tilewise::problem {

using ParameterGradients = std::span<const ParameterGradient>;

void check_variant(const AttentionTensors& tensors, const Variant& variant);
void check_variant_gradients(const AttentionTensors& tensors, const Variant& variant,
                             ParameterGradients gradients);

void check_as_planned(std::span<const Parameter> parameters, std::span<const Parameter> planned,
                      Device device);
void check_as_planned(ParameterGradients gradients, ParameterGradients planned, Device device);

// Both take checked arguments. The first gives null for an empty variant.
std::shared_ptr<const core::UserCode> code_of(const AttentionTensors& tensors,
                                              const Variant& variant,
                                              ParameterGradients gradients = {});
core::UserVariant user_variant_of(const AttentionTensors& tensors, const Variant& variant,
                                  ParameterGradients gradients = {});

// Calls visit(data, bytes) for each gradient of a parameter.
template <class Visitor>
void for_each_gradient(const core::UserVariant& part, const Visitor& visit) {
  if (!part.enabled()) {
    return;
  }
  for (const auto& [word, bytes] : part.code->gradients) {
    if (bytes > 0) {
      visit(std::bit_cast<void*>(part.words[word]), bytes);
    }
  }
}

}  // namespace tilewise::problem
