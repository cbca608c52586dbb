#pragma once

#include <stdexcept>
#include <string>

namespace tsquant {

inline void check(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(std::string("tsquant: ") + message);
}

}  // namespace tsquant
