// The command line of the C++ test programs: [--quick] BACKEND...
//
// Every backend that the processor has is checked, and the named ones must be among them. With
// --quick, for slow emulators, only the named ones are checked, and with fewer trials.
#pragma once

#include <cstdio>
#include <set>
#include <string>

#include "kernels.h"

// Returns the program's exit status.
inline int check_backends(int count, char** arguments, bool (*passes)(int backend, bool is_quick)) {
  std::set<std::string> required(arguments + 1, arguments + count);
  const bool is_quick = required.erase("--quick");
  if (required.empty()) {
    std::printf("usage: %s [--quick] BACKEND...\n", arguments[0]);
    return 2;
  }
  for (int index = 0; const auto* choice = tsquant::backend_choice(index); ++index) {
    if (!choice->is_supported) continue;
    const bool is_required = required.erase(choice->name);
    if ((is_required || !is_quick) && !passes(index, is_quick)) return 1;
  }
  for (const std::string& name : required) std::printf("%s: did not run\n", name.c_str());
  return !required.empty();
}
