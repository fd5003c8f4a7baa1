#pragma once

#include <gtest/gtest.h>

#include <exception>
#include <initializer_list>
#include <string_view>
#include <typeinfo>

namespace tilewise::test {

inline testing::AssertionResult contains(std::string_view text, std::string_view phrase) {
  if (text.find(phrase) == std::string_view::npos) {
    return testing::AssertionFailure() << "\"" << phrase << "\" is not in: " << text;
  }
  return testing::AssertionSuccess();
}

// Whether `action` throws exactly an `Expected` whose message has every phrase.
template <class Expected, class Action>
testing::AssertionResult throws(const Action& action,
                                std::initializer_list<std::string_view> phrases) {
  try {
    action();
  } catch (const std::exception& error) {
    if (typeid(error) != typeid(Expected)) {
      return testing::AssertionFailure()
             << "threw " << typeid(error).name() << ": " << error.what();
    }
    for (const std::string_view phrase : phrases) {
      if (auto found = contains(error.what(), phrase); !found) {
        return found;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "threw nothing";
}

}  // namespace tilewise::test
