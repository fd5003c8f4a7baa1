// A variant says what is computed. It is made of parts: plain structs with any of these hooks.
//
//   score(s, cell)              transforms a scaled score
//   visible(cell)               false hides a key
//   row_term(batch, head)       a scalar found once a row, which comes back as cell.row_term
//   extra_logit(batch, head)    one more term in the softmax denominator
//   a member named `operand`    a dense tensor, loaded a tile at a time into cell.operand
//   a member named `new_keys`   the operand has only that many columns, which start at the diagonal
//                               of the sequence's first query; the part leaves other keys alone
//   value_scale(batch, head)    a factor for the row's output
//   random_stream(batch, head)  after the softmax, zeroes each weight whose 16 random bits are
//                               below the part's `threshold`, and scales the rest by its `gain`
//
// Going backward, g is the gradient of what `score` returned for s.
//
//   score_gradient(g, s, cell)  the gradient of s; g itself when the hook is missing
//   row_term_gradient(g, cell)  this score's share of the row term's gradient
//   operand_gradient(g, cell)   the gradient of cell.operand
//
// Hooks are templates over a back end's Math, which supplies the types Scalar and Real (a scalar
// on the GPU, a vector of them on the CPU), tanh(Real), abs(Real), exp(Scalar), log(Scalar) and
// load(tensor, index) -> Scalar.
#pragma once

#include "core/strided.hpp"

namespace tilewise::core {

// What a hook may know about one score.
template <class Math>
struct Cell {
  typename Math::Real distance;  // the key minus the query's diagonal
  typename Math::Real row_term;
  typename Math::Real operand;
};

// Held in both precisions, so that no kernel converts it.
struct Constant {
  double wide = 0;
  float narrow = 0;

  TILEWISE_INLINE static constexpr Constant of(double value) {
    return {value, static_cast<float>(value)};
  }

  template <class Scalar>
  [[nodiscard]] TILEWISE_INLINE constexpr Scalar as() const {
    if constexpr (sizeof(Scalar) == sizeof(double)) {
      return wide;
    } else {
      return narrow;
    }
  }
};

template <class Part, class Math>
concept TransformsScores = requires(const Part& part, const Cell<Math>& cell) {
  part.score(cell.operand, cell);
};

template <class Part, class Math>
concept HidesKeys = requires(const Part& part, const Cell<Math>& cell) {
  part.visible(cell);
};

template <class Part, class Math>
concept HasRowTerm = requires(const Part& part) {
  part.template row_term<Math>(0, 0);
};

template <class Part, class Math>
concept HasExtraLogit = requires(const Part& part) {
  part.template extra_logit<Math>(0, 0);
};

template <class Part, class Math>
concept ScalesValues = requires(const Part& part) {
  part.template value_scale<Math>(0, 0);
};

template <class Part, class Math>
concept HasScoreGradient = requires(const Part& part, const Cell<Math>& cell) {
  part.score_gradient(cell.operand, cell.operand, cell);
};

template <class Part, class Math>
concept HasRowTermGradient = requires(const Part& part, const Cell<Math>& cell) {
  part.row_term_gradient(cell.operand, cell);
};

template <class Part, class Math>
concept HasOperandGradient = requires(const Part& part, const Cell<Math>& cell) {
  part.operand_gradient(cell.operand, cell);
};

template <class Part>
concept DropsWeights = requires(const Part& part) {
  part.random_stream(0, 0);
};

template <class Part>
concept HasOperand = requires(const Part& part) {
  part.operand.data;
};

template <class Part>
concept CoversNewKeys = requires(const Part& part) {
  part.new_keys;
};

}  // namespace tilewise::core
