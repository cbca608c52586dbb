// Finds functions in the libraries that the process has already loaded.
#pragma once

namespace tsquant {

// Returns the library, or throws if it is not loaded.
void* loaded_library(const char* name);
// Returns the address of an exported function, or null.
void* exported_function(void* library, const char* name);

}  // namespace tsquant
