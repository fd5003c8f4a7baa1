#pragma once

#include <stdexcept>

namespace tilewise {

/// The base of everything the library throws; also thrown for a failure in the driver or compiler.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument has a wrong shape, device or value. Nothing was written.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A tensor has an element type that is not accepted there. Nothing was written.
class InvalidType : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// A sequence was freed, belongs to another cache or never existed. Nothing was changed.
class UnknownSequence : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// A cache has too few pages, even if it evicted every cached one. Nothing was changed.
class PoolFull : public Error {
 public:
  using Error::Error;
};

/// The back end cannot run on this machine: no driver, no compiler, or an unsupported processor.
class Unavailable : public Error {
 public:
  using Error::Error;
};

}  // namespace tilewise
