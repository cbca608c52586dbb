// The library's operations on raw memory. Callers have checked every size against the layout.
#pragma once

#include "backend.h"
#include "threads.h"

namespace tsquant {

// The stored components of one matrix, each contiguous. Absent ones are null.
struct Components {
  uint8_t* codes;
  uint8_t* scales;
  uint8_t* zeros;
  uint8_t* outer_scales;  // One float32 for each row.
};

// Takes effect only on memory that has not been written yet.
void prefer_huge_pages(uint8_t* memory, int64_t bytes);

void pack(const ThreadPool&, const Layout&, const Components&, uint8_t* packed);
void unpack(const ThreadPool&, const Layout&, const uint8_t* packed, const Components&);

// Writes one byte for each of the layout's padded columns: see compute/energies.h.
void measure_energies(const Layout&, const uint8_t* packed, uint8_t* energies);

// output = input * weight^T + bias. Returns how it was computed. Several products must have one
// format and one shape of input. The threads then wake once for all of them.
Plan linear(const ThreadPool&, const Product* products, int count = 1);

// Returns whether it was tiled.
bool attention(const ThreadPool&, int backend, const Attention&);

void dequantize(const ThreadPool&, const Layout&, const uint8_t* packed, const Matrix& output);

// Throws std::out_of_range if an index names no row.
void lookup(const ThreadPool&, const Layout&, const uint8_t* packed, const int64_t* indices,
            int64_t count, const Matrix& output);

void search_scales(const ThreadPool&, const ScaleSearch&);

}  // namespace tsquant
