// Checks every backend that this processor has, without Python: for emulators and sanitizers.
#include "../support/backends.h"
#include "conformance/attention.h"
#include "conformance/convolutions.h"
#include "conformance/products.h"
#include "conformance/rounding.h"
#include "conformance/threads.h"

namespace {

// The numbers of trials, and the size of the largest weight. The expected values take most of the
// time, above all those of attention, whose trials may thin out once every path has been reached.
struct Effort {
  int plain, paired, convolutions, trials_per_attention;
  int64_t most_values;
};

constexpr Effort kFull{1500, 300, 100, 10, INT64_MAX}, kQuick{400, 20, 12, 30, 8000};

const char* first_failure(int backend, const Effort& effort, int& trial) {
  const int products = effort.plain + effort.paired;
  std::set<std::pair<Math, bool>> paths;
  std::set<int> attention_paths;
  generator.seed(1);  // Every backend gets the same trials.
  for (trial = 0; trial < products; ++trial) {
    float levels[16];
    Layout layout;
    do {
      layout =
          trial < effort.plain ? random_layout(backend, levels) : random_paired_layout(backend);
    } while (layout.rows * layout.columns > effort.most_values);
    Weight weight(layout);
    Bytes packed(layout.panels * layout.panel_bytes);
    pack(kPool, layout, weight.components(), packed.data());
    const auto type = static_cast<FloatType>(pick(3));
    if (!unpacks_exactly(weight, packed)) return "unpacking";
    if (!decodes(weight, packed, type)) return "decoding";
    if (!multiplies(weight, packed, type, paths)) return "the product";
    const int period = attention_paths.size() < 6 ? 10 : effort.trials_per_attention;
    if (trial % period == 0 && !attends(backend, type, attention_paths)) return "attention";
    if (trial % 30 == 0 && !withstands_large_channels(backend)) return "large channels";
    if (trial % 10 == 0 && !has_headroom(backend)) return "headroom";
  }
  for (; trial < products + effort.convolutions; ++trial)
    if (!convolves(backend, static_cast<FloatType>(trial % 3))) return "the convolution";
  if (paths.size() < 4 || attention_paths.size() < 6) return "reaching every path";
  if (!hands_out_work_dynamically()) return "handing out work";
  if (!rounds_with_feedback(backend)) return "GPTQ's loop";
  if (!measures(backend)) return "the statistics";
  if (!encodes(backend)) return "encoding";
  return finds_scales(backend) ? nullptr : "the scale search";
}

}  // namespace

int main(int count, char** arguments) {
  return check_backends(count, arguments, [](int backend, bool is_quick) {
    const char* name = backend_choice(backend)->name;
    int trial;
    const char* failure = first_failure(backend, is_quick ? kQuick : kFull, trial);
    if (failure)
      std::printf("%s: %s failed in trial %d\n", name, failure, trial);
    else
      std::printf("%s: %d trials passed\n", name, trial);
    return !failure;
  });
}
