#include "problem/user_variant.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <functional>
#include <numeric>

#include "problem/argument.hpp"

namespace tilewise::problem {
namespace {

using core::u64;
using core::UserVariant;

bool is_empty(const Variant& variant) { return variant.score.empty() && variant.visible.empty(); }

const TensorView* tensor_of(const Parameter& parameter) {
  return std::get_if<TensorView>(&parameter.value);
}

int words_of(const Parameter& parameter) {
  const TensorView* tensor = tensor_of(parameter);
  return tensor == nullptr ? 1 : UserVariant::kDimensions + 2 * tensor->rank;
}

template <class Named>
const Named* named(std::span<const Named> all, const std::string& name) {
  const auto found = std::ranges::find(all, name, &Named::name);
  return found == all.end() ? nullptr : &*found;
}

bool is_in_names(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

bool mentions(std::string_view source, std::string_view name) {
  for (auto at = source.find(name); at != std::string_view::npos; at = source.find(name, at + 1)) {
    const std::size_t end = at + name.size();
    if ((at == 0 || !is_in_names(source[at - 1])) &&
        (end == source.size() || !is_in_names(source[end]))) {
      return true;
    }
  }
  return false;
}

void check_name(const std::string& name) {
  constexpr std::array kTaken = {"score", "gradient", "batch", "head", "query", "key"};
  if (name.empty() || std::isdigit(static_cast<unsigned char>(name.front())) != 0 ||
      !std::ranges::all_of(name, is_in_names) || std::ranges::count(kTaken, name) > 0) {
    fail("a parameter is named '", name,
         "'; expected a C++ identifier other than score, gradient, batch, head, query and key");
  }
}

bool is_contiguous(const TensorView& view) {
  std::int64_t stride = 1;
  for (int position = 1; position <= view.rank; stride *= size_from_end(view, position++)) {
    if (size_from_end(view, position) > 1 && stride_from_end(view, position) != stride) {
      return false;
    }
  }
  return true;
}

std::size_t bytes_of(const TensorView& view) {
  const auto shape = shape_of(view);
  return std::accumulate(shape.begin(), shape.end(),
                         std::int64_t{core::size_of(static_cast<core::Element>(view.dtype))},
                         std::multiplies());
}

// A length of 1 must not change it, or a new length would compile.
bool has_unit_stride(const TensorView& view) {
  return view.rank > 0 && (size_from_end(view, 1) == 1 || stride_from_end(view, 1) == 1);
}

std::string member_source(const Parameter& parameter, const ParameterGradient* gradient, int word) {
  const std::string place = "words_[" + std::to_string(word) + "]";
  const TensorView* tensor = tensor_of(parameter);
  if (tensor == nullptr) {
    return std::holds_alternative<int>(parameter.value)
               ? "const int " + parameter.name + " = static_cast<int>(" + place + ");\n"
               : "const Real " + parameter.name + " = Backend::number(" + place + ");\n";
  }
  const char* sum = gradient == nullptr                          ? "void"
                    : gradient->gradient.dtype == DType::Float64 ? "Summed<double>"
                                                                 : "Summed<float>";
  return "Tensor<Backend, Element{" + std::to_string(static_cast<int>(tensor->dtype)) + "}, " +
         std::to_string(tensor->rank) + (has_unit_stride(*tensor) ? ", true, " : ", false, ") +
         sum + "> " + parameter.name + "{&" + place + "};\n";
}

// The compiler's errors then give the user's own line numbers.
std::string hook_source(std::string_view head, std::string_view name, const std::string& body) {
  if (body.empty()) {
    return "";
  }
  return "TILEWISE_INLINE " + std::string(head) + "int batch, int head, int query, int key) {\n" +
         "#line 1 \"variant." + std::string(name) + "\"\n" + body + "\n}\n";
}

}  // namespace

void check_variant(const AttentionTensors& tensors, const Variant& variant) {
  if (variant.score.empty() && !variant.score_gradient.empty()) {
    fail("the variant has a score_gradient but no score");
  }
  if (is_empty(variant) && !tensors.parameters.empty()) {
    fail("parameters were given, but the variant has neither score nor visible");
  }
  int words = 0;
  for (const Parameter& parameter : tensors.parameters) {
    check_name(parameter.name);
    if (named(std::span(tensors.parameters), parameter.name) != &parameter) {
      fail("two parameters are named '", parameter.name, "'");
    }
    if (const TensorView* tensor = tensor_of(parameter)) {
      using enum DType;
      Argument(parameter.name, *tensor, tensors.q.device)
          .has_type({Float16, BFloat16, Float32, Float64, Int32, Int64, Bool});
      if (!has_elements(*tensor) && has_elements(tensors.q)) {
        fail(parameter.name, " has shape ", list_of(shape_of(*tensor)),
             "; expected a parameter with at least one element");
      }
    }
    words += words_of(parameter);
  }
  if (words > UserVariant::kWords) {
    fail("the variant's parameters take ", words, " words; expected at most ", UserVariant::kWords,
         ", where a number takes 1, and a tensor 2 and 2 more for each dimension");
  }
}

void check_variant_gradients(const AttentionTensors& tensors, const Variant& variant,
                             ParameterGradients gradients) {
  if (!variant.score.empty() && variant.score_gradient.empty()) {
    fail("the variant has a score but no score_gradient, which backward needs");
  }
  for (const ParameterGradient& each : gradients) {
    const Parameter* parameter = named(std::span(tensors.parameters), each.name);
    if (parameter == nullptr || tensor_of(*parameter) == nullptr) {
      fail("d_parameters names '", each.name, "', which is not a tensor among the parameters");
    }
    if (named(gradients, each.name) != &each) {
      fail("d_parameters names '", each.name, "' twice");
    }
    const std::string name = "the gradient of " + each.name;
    TensorView expected = *tensor_of(*parameter);
    expected.dtype = each.gradient.dtype;
    Argument(name, each.gradient, tensors.q.device)
        .has_type({DType::Float32, DType::Float64})
        .is_like(each.name, expected);
    const auto element = core::size_of(static_cast<core::Element>(each.gradient.dtype));
    if (!is_contiguous(each.gradient) ||
        std::bit_cast<std::uintptr_t>(each.gradient.data) % element != 0) {
      fail(name, " has strides ", list_of(strides_of(each.gradient)), " and address ",
           each.gradient.data, "; expected a contiguous tensor of aligned elements");
    }
  }
}

void check_as_planned(std::span<const Parameter> parameters, std::span<const Parameter> planned,
                      Device device) {
  const auto same_kind = [](const Parameter& a, const Parameter& b) {
    return a.name == b.name && a.value.index() == b.value.index();
  };
  if (!std::ranges::equal(parameters, planned, same_kind)) {
    fail("the parameters differ from the plan's in their names, kinds or order");
  }
  for (std::size_t index = 0; index < planned.size(); ++index) {
    if (const TensorView* tensor = tensor_of(parameters[index])) {
      check_layout(planned[index].name, *tensor, *tensor_of(planned[index]), device);
    }
  }
}

void check_as_planned(ParameterGradients gradients, ParameterGradients planned, Device device) {
  if (!std::ranges::equal(gradients, planned, {}, &ParameterGradient::name,
                          &ParameterGradient::name)) {
    fail("d_parameters differ from the plan's in their names or order");
  }
  for (std::size_t index = 0; index < planned.size(); ++index) {
    check_layout("the gradient of " + planned[index].name, gradients[index].gradient,
                 planned[index].gradient, device);
  }
}

std::shared_ptr<const core::UserCode> code_of(const AttentionTensors& tensors,
                                              const Variant& variant,
                                              ParameterGradients gradients) {
  if (is_empty(variant)) {
    return nullptr;
  }
  core::UserCode code;
  std::string members;
  std::string visits;
  int word = 0;
  for (const Parameter& parameter : tensors.parameters) {
    const ParameterGradient* gradient = named(gradients, parameter.name);
    members += member_source(parameter, gradient, word);
    if (gradient != nullptr) {
      visits += "visit_(" + parameter.name + "); ";
      code.gradients.push_back({word + UserVariant::kGradient, bytes_of(gradient->gradient)});
    }
    word += words_of(parameter);
  }
  code.only_masks_by_position =
      variant.score.empty() && std::ranges::none_of(tensors.parameters, tensor_of);
  code.keeps_scores = mentions(variant.score_gradient, "score");
  code.text =
      "namespace tilewise::user {\n"
      "template <class Backend, bool kAddsGradients>\n"
      "struct Hooks {\n"
      "using Real = typename Backend::Real;\n"
      "template <class T> using Summed = typename SumOf<T, kAddsGradients>::Type;\n"
      "static constexpr Real infinity = kInfinity, not_a_number = kNotANumber;\n"
      "const u64* words_;\n" +
      members + "template <class Visit>\nTILEWISE_INLINE void for_each_tensor(Visit visit_) { " +
      visits + "}\n" + hook_source("Real changed_score(Real score, ", "score", variant.score) +
      hook_source("Real gradient_of_score(Real gradient, Real score, ", "score_gradient",
                  variant.score_gradient) +
      hook_source("bool is_visible(", "visible", variant.visible) +
      "#line 1 \"after the variant\"\n};\n}\n";
  return std::make_shared<const core::UserCode>(std::move(code));
}

core::UserVariant user_variant_of(const AttentionTensors& tensors, const Variant& variant,
                                  ParameterGradients gradients) {
  UserVariant part = {.transforms = !variant.score.empty(),
                      .hides = !variant.visible.empty(),
                      .adds_gradients = !variant.score.empty() && !gradients.empty()};
  u64* words = part.words;
  for (const Parameter& parameter : tensors.parameters) {
    if (const TensorView* tensor = tensor_of(parameter)) {
      const ParameterGradient* gradient = named(gradients, parameter.name);
      words[UserVariant::kData] = std::bit_cast<u64>(tensor->data);
      words[UserVariant::kGradient] =
          gradient == nullptr ? 0 : std::bit_cast<u64>(gradient->gradient.data);
      for (int dimension = 0; dimension < tensor->rank; ++dimension) {
        words[UserVariant::kDimensions + 2 * dimension] = tensor->shape.at(dimension);
        words[UserVariant::kDimensions + 2 * dimension + 1] = tensor->strides.at(dimension);
      }
    } else if (const double* number = std::get_if<double>(&parameter.value)) {
      // A GPU computes in FP32, and is spared the conversion.
      *words = tensors.q.device.kind == DeviceKind::Cuda
                   ? std::bit_cast<core::u32>(static_cast<float>(*number))
                   : std::bit_cast<u64>(*number);
    } else {
      *words = std::get<int>(parameter.value);
    }
    words += words_of(parameter);
  }
  return part;
}

}  // namespace tilewise::problem
