// Random numbers in each stored type, and how near two sets of them must be.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "kernels.h"

namespace {

using namespace tsquant;
using Bytes = std::vector<uint8_t>;

std::mt19937 generator(1);

int pick(int count) { return generator() % count; }

void run_on_threads(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
}

const ThreadPool kPool{3, run_on_threads};

struct MiniFloat {
  int exponent_bits, mantissa_bits;

  double value(uint32_t code) const {
    const int bias = (1 << (exponent_bits - 1)) - 1, one = 1 << mantissa_bits;
    const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
    const double magnitude =
        std::ldexp(code % one + (exponent ? one : 0), std::max(exponent, 1) - bias - mantissa_bits);
    return code >> (exponent_bits + mantissa_bits) & 1 ? -magnitude : magnitude;
  }
  // Of either sign, between 1/8 and 2.
  uint32_t random_code() const {
    const uint32_t exponent = (1 << (exponent_bits - 1)) - 1 - pick(4);
    return (pick(2) << exponent_bits | exponent) << mantissa_bits | pick(1 << mantissa_bits);
  }
};

// In the order of FloatType, and of the first four of ScaleType.
const MiniFloat kFloats[] = {{8, 23}, {8, 7}, {5, 10}};
const MiniFloat kScales[] = {{5, 10}, {8, 7}, {8, 23}, {4, 3}};

// Exactly as large as it must be, so that a sanitizer sees any overrun.
struct Numbers {
  Bytes bytes;
  int size;

  Numbers(int64_t count, int size) : bytes(count * size), size(size) {}
  uint32_t operator[](int64_t index) const {
    uint32_t code = 0;
    std::memcpy(&code, &bytes[index * size], size);
    return code;
  }
  template <class Next>
  void fill(Next next) {
    for (size_t at = 0; at < bytes.size(); at += size) {
      const uint32_t code = next();
      std::memcpy(&bytes[at], &code, size);
    }
  }
};

struct FloatMatrix : Numbers {
  FloatType type;
  int64_t columns;

  FloatMatrix(int64_t rows, int64_t columns, FloatType type)
      : Numbers(rows * columns, size_of(type)), type(type), columns(columns) {
    fill([&] { return kFloats[static_cast<int>(type)].random_code(); });
  }
  double at(int64_t row, int64_t column) const {
    return kFloats[static_cast<int>(type)].value((*this)[row * columns + column]);
  }
  Matrix view() { return {bytes.data(), type, columns}; }
};

// The relative distance between two sets of numbers.
struct Distance {
  double error = 0, size = 0;

  void add(double actual, double expected, double magnitude) {
    error += (actual - expected) * (actual - expected);
    size += magnitude * magnitude;
  }
  bool is_within(double tolerance) const { return error <= tolerance * tolerance * size; }
};

double rounding_of(FloatType type) {
  const double tolerances[] = {2e-6, 4e-3, 5e-4};
  return tolerances[static_cast<int>(type)];
}

}  // namespace
