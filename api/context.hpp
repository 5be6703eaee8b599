#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/core/watch.hpp"

namespace offsim {
inline namespace api {

// What a job shares with its caller besides its answer. Use one from one thread at a time.
struct Context {
  Watch* watch = current_watch();  // through which another thread may follow the job and stop it
  std::vector<std::string> notes;  // what the user should know, each once

  void note(std::string_view text) {
    if (std::ranges::count(notes, text) == 0) notes.emplace_back(text);
  }
  void note_all(const std::vector<std::string>& texts) {
    for (const std::string& text : texts) note(text);
  }
};

}  // namespace api
}  // namespace offsim
