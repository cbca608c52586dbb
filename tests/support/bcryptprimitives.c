// Gives Wine 8 the one Windows function that Rust's extension modules, such as safetensors, miss.
#include <windows.h>
// This header needs the types of the one above.
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* data, SIZE_T size) {
  return RtlGenRandom(data, size);
}
