// Unrolls loops at compile time, so that shifts become immediates and arrays stay in registers.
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

// Recovers an index as a constant from its type, which a nested lambda needs once it captures it.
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
