#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace offsim {

// The user's file or option is wrong. The message is one line: where, what, and what to do.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Each option is well formed, but the runtime rejects the combination. A sweep skips such points.
class RejectedOptions : public InputError {
 public:
  using InputError::InputError;
};

// Hardware or a library that the request needs is not on this machine.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The valid name that `name` may be a typing error for.
std::optional<std::string> nearest_name(std::string_view name, const std::vector<std::string>& valid);

// `unknown GPU "rtx-409"; did you mean rtx-4090? Valid: t4, ...`
InputError unknown_name(std::string_view what, std::string_view name, const std::vector<std::string>& valid);

}  // namespace offsim
