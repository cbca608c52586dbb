// Loops whose index is a compile-time constant: shifts become immediates and arrays stay in
// registers.
#pragma once

#include <type_traits>
#include <utility>

#include "layout.h"

#define TSQ_LAMBDA __attribute__((always_inline))

namespace tsquant {

template <int kValue>
struct Index {
  static constexpr int value = kValue;
  TSQ_INLINE constexpr operator int() const { return kValue; }
};

// An index that a nested lambda has captured is no longer a constant, but its type still knows it.
template <class IndexType>
constexpr int value_of = std::remove_reference_t<IndexType>::value;

template <class Body, int... kIndices>
TSQ_INLINE void unroll_over(Body&& body, std::integer_sequence<int, kIndices...>) {
  (body(Index<kIndices>{}), ...);
}

template <int kCount, class Body>
TSQ_INLINE void unroll(Body&& body) {
  unroll_over(body, std::make_integer_sequence<int, kCount>{});
}

}  // namespace tsquant
