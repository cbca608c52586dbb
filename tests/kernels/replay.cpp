// Replays hand-written steps on many threads, without Python: for ThreadSanitizer and emulators.
//
// The steps are those of a small model, whose blocks reuse one set of buffers. Any number of
// threads, in any order, must give the same bits as one thread.
#include "replay.h"

#include <cmath>
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "../support/backends.h"
#include "kernels.h"

namespace {

using namespace tsquant;
using Body = void (*)(int64_t, int64_t, void*);

constexpr int64_t kWidth = 256, kHeads = 4, kHeadWidth = kWidth / kHeads, kBlocks = 4;
constexpr int64_t kCacheTokens = 1100, kCacheRowBytes = quantized_row_bytes(kHeadWidth, 8);

void together(int64_t count, Body body, void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
}

void in_turn(int64_t count, Body body, void* context) {
  for (int64_t i = 0; i < count; ++i) body(i, i + 1, context);
}

struct Steps {
  std::vector<int32_t> words;
  std::vector<int64_t> table{0};

  Number operator()(int64_t number) {
    table.push_back(number);
    return table.size() - 1;
  }
  Address operator()(const void* data) { return {(*this)(reinterpret_cast<int64_t>(data)), 0}; }

  template <class... Records>
  void add(StepKind kind, int64_t size, Records... records) {
    const int32_t length = (sizeof(Step) + ... + sizeof records) / sizeof(int32_t);
    const auto append = [&](const auto& record) {
      const auto* first = reinterpret_cast<const int32_t*>(&record);
      words.insert(words.end(), first, first + sizeof record / sizeof(int32_t));
    };
    append(Step{kind, length, true, (*this)(size)});
    (append(records), ...);
  }
};

struct Weight {
  int64_t descriptor;
  Layout layout;
  std::vector<uint8_t> packed, energies;

  // It has random int4 codes, and groups of 32 whose float16 scales are all 1/64.
  explicit Weight(int backend)
      : descriptor(4 << 5 | 2 << 10 | int64_t{backend} << 40),
        layout(parse_layout(descriptor, kWidth, kWidth, nullptr)),
        packed(layout.panels * layout.panel_bytes),
        energies(kWidth) {
    std::mt19937 generator(1);
    std::vector<uint8_t> codes(kWidth * kWidth / 2);
    for (uint8_t& code : codes) code = generator();
    std::vector<uint16_t> scales(kWidth * layout.groups, 0x2400);
    pack({1, in_turn}, layout,
         {codes.data(), reinterpret_cast<uint8_t*>(scales.data()), nullptr, nullptr},
         packed.data());
    measure_energies(layout, packed.data(), energies.data());
  }
};

std::vector<float> run(const ThreadPool& pool, int backend, const Weight& weight, int64_t rows) {
  std::vector<float> hidden(rows * kWidth), queries(hidden), keys(hidden), mixed(hidden);
  std::vector<int64_t> tokens(rows);
  for (int64_t i = 0; i < rows; ++i) tokens[i] = i * 7 % kWidth;

  // A long quantized cache, whose first rows each block overwrites. It is stored token by token.
  std::vector<uint8_t> cache(kCacheTokens * kHeads * kCacheRowBytes);

  Steps n;
  const Address packed = n(weight.packed.data());
  const auto into = [&](std::vector<float>& output) {
    return WeightRecord{n(weight.descriptor),      n(kWidth),       packed, {}, {}, {}, {},
                        n(weight.energies.data()), n(output.data())};
  };
  const auto heads = [&](std::vector<float>& tensor) {
    return HeadsRecord{n(tensor.data()), {0, n(4 * kHeadWidth), n(4 * kWidth)}};
  };
  const auto operand = [&](std::vector<float>& tensor) {
    return OperandRecord{0, n(tensor.data()), {0, 0, 0, n(4 * kWidth), n(4)}};
  };
  const auto instruction = [&](Operation operation, int result, int first, int second) {
    return InstructionRecord{
        static_cast<int32_t>(operation), n(kWidth), result, {first, second, -1}};
  };
  n.add(StepKind::kLookup, rows * kWidth,
        LookupRecord{n(tokens.data()),
                     packed,
                     {},
                     n(hidden.data()),
                     0,
                     n(rows),
                     n(weight.descriptor),
                     n(kWidth),
                     n(kWidth)});
  for (int block = 0; block < kBlocks; ++block) {
    n.add(StepKind::kLinear, 2 * rows * kWidth * kWidth,
          LinearRecord{n(hidden.data()), 0, 2, n(rows), n(kWidth)}, into(queries), into(keys));
    const bool is_quantized = block % 2;
    HeadsRecord stored = heads(keys);
    if (is_quantized) {
      n.add(StepKind::kQuantize, rows * kWidth,
            QuantizeRecord{{n(keys.data()), {0, n(4 * kWidth), n(4 * kHeadWidth)}},
                           n(cache.data()),
                           n(1),
                           n(rows),
                           n(kHeads),
                           n(kHeadWidth),
                           0,
                           8});
      stored = {n(cache.data()), {0, n(kCacheRowBytes), n(kHeads * kCacheRowBytes)}};
    }
    const int64_t length = is_quantized ? kCacheTokens : rows;
    n.add(StepKind::kAttention, 2 * rows * length * kWidth,
          AttentionRecord{heads(queries),
                          stored,
                          stored,
                          {},
                          {},
                          n(mixed.data()),
                          n(1),
                          n(kHeads),
                          n(1),
                          n(rows),
                          n(length),
                          n(kHeadWidth),
                          n(kHeadWidth),
                          0,
                          !is_quantized,
                          0.125f,
                          0,
                          {},
                          8 * is_quantized,
                          8 * is_quantized});
    n.add(StepKind::kLoop, 2 * rows * kWidth, LoopRecord{{n(1), n(1), n(1), n(rows)}, 1, 3, 2},
          operand(hidden), operand(mixed),
          OperandRecord{static_cast<int32_t>(OperandType::kRegister), {}, {0, 0, 0, 0, n(4)}},
          instruction(Operation::kAdd, 2, 0, 1), instruction(Operation::kTanh, 0, 2, -1));
  }
  for (int64_t at = 0, end = n.words.size(); at < end;)
    at = replay(pool, backend, n.words.data(), at, end, n.table.data());
  return hidden;
}

bool agrees(int backend, bool is_quick) {
  const Weight weight(backend);
  for (const int64_t rows : {1, 3, 20, 100}) {
    if (is_quick && rows == 100) continue;
    const std::vector<float> expected = run({1, in_turn}, backend, weight, rows);
    if (!(std::abs(expected.back()) > 0 && std::abs(expected.back()) < 1)) return false;
    for (int trial = 0; trial < (is_quick ? 2 : 10); ++trial)
      if (run({2 + trial % 5, trial ? together : in_turn}, backend, weight, rows) != expected)
        return false;
  }
  return true;
}

}  // namespace

int main(int count, char** arguments) {
  return check_backends(count, arguments, [](int backend, bool is_quick) {
    const bool passed = agrees(backend, is_quick);
    std::printf("%s: replay %s\n", backend_choice(backend)->name, passed ? "passed" : "failed");
    return passed;
  });
}
