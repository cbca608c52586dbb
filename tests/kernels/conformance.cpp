// Checks every backend that this processor has, without Python: for emulators and sanitizers.
#include "conformance/attention.h"
#include "conformance/convolutions.h"
#include "conformance/products.h"
#include "conformance/rounding.h"

namespace {

const char* first_failure(int backend, int& trial) {
  std::set<std::pair<Math, bool>> paths;
  std::set<int> attention_paths;
  generator.seed(1);  // Every backend gets the same trials.
  for (trial = 0; trial < 1800; ++trial) {
    float levels[16];
    Weight weight(trial < 1500 ? random_layout(backend, levels) : random_paired_layout(backend));
    Bytes packed(weight.layout.panels * weight.layout.panel_bytes);
    pack(kPool, weight.layout, weight.components(), packed.data());
    const auto type = static_cast<FloatType>(pick(3));
    if (!unpacks_exactly(weight, packed)) return "unpacking";
    if (!decodes(weight, packed, type)) return "decoding";
    if (!multiplies(weight, packed, type, paths)) return "the product";
    if (trial % 10 == 0 && !attends(backend, type, attention_paths)) return "attention";
    if (trial % 30 == 0 && !withstands_large_channels(backend)) return "large channels";
  }
  for (; trial < 1900; ++trial)
    if (!convolves(backend, static_cast<FloatType>(trial % 3))) return "the convolution";
  if (paths.size() < 4 || attention_paths.size() < 6) return "reaching every path";
  if (!rounds_with_feedback(backend)) return "GPTQ's loop";
  if (!measures(backend)) return "the statistics";
  if (!encodes(backend)) return "encoding";
  return finds_scales(backend) ? nullptr : "the scale search";
}

}  // namespace

// The argument names a backend that has to be among those that ran.
int main(int count, char** arguments) {
  bool ran_required = false;
  for (int index = 0; const BackendChoice* choice = backend_choice(index); ++index) {
    if (!choice->is_supported) continue;
    int trial;
    if (const char* failure = first_failure(index, trial)) {
      std::printf("%s: %s failed in trial %d\n", choice->name, failure, trial);
      return 1;
    }
    std::printf("%s: %d trials passed\n", choice->name, trial);
    ran_required |= count == 2 && std::string(arguments[1]) == choice->name;
  }
  if (!ran_required) std::puts("the required backend did not run");
  return !ran_required;
}
