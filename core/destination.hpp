#pragma once

#include <cstdint>
#include <filesystem>

#include "offsim/core/error.hpp"

namespace offsim {

// Where the bytes that are written to a name go.
struct Destination {
  enum class Kind : std::uint8_t {
    File,        // made, or replaced whole
    Device,      // or a pipe: opened and written to
    Descriptor,  // /dev/stdout and the like: continues where that descriptor stands
  };
  Kind kind = Kind::File;
  std::filesystem::path path;  // absolute, with every link followed, even a dangling one
  int descriptor = -1;
};

// Refuses a name that cannot be written.
Destination destination_of(const std::filesystem::path& path);

// The system would end the name there, and so mean another file.
void refuse_null_character(const std::filesystem::path& path);

// With the cause that errno holds.
InputError cannot_write(const std::filesystem::path& path);

}  // namespace offsim
