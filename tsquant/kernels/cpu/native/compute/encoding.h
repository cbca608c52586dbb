// Rounds a float weight to its stored codes, as formats/codec.py does. See kernels.h for terms.
#pragma once

// Turns a byte for each code, which holds the code less its midpoint, into a dense stream of codes.
// It works in place, on whole vectors.
void join_codes(uint8_t* bytes, int64_t count, int bits) {
  typedef uint64_t Octets __attribute__((vector_size(kVectorBytes)));
  constexpr uint64_t kOnes = 0x0101010101010101;
  constexpr uint64_t kLowHalves[] = {0x00ff00ff00ff00ff, 0x0000ffff0000ffff, 0x00000000ffffffff};
  for (int64_t i = 0; i < count; i += kVectorBytes) {
    Octets codes = (load<Octets>(bytes + i) & kOnes * ((1 << bits) - 1)) ^ kOnes << (bits - 1);
    unroll<3>([&](auto step) TSQ_LAMBDA {
      codes = (codes & kLowHalves[step]) | (codes & ~kLowHalves[step]) >> ((8 - bits) << step);
    });
    unroll<kVectorBytes / 8>(
        [&](auto n) TSQ_LAMBDA { store<uint64_t>(bytes + (i / 8 + n) * bits, codes[+n]); });
  }
}

void encode_panel(const Encoding& job, int64_t panel, float* values) {
  const Layout layout = job.layout;  // A copy that the stores below cannot alias.
  const int64_t padded = layout.padded_columns();
  const int64_t row_bytes = ceil_div(layout.columns * layout.bits, 8);
  uint8_t* bytes = reinterpret_cast<uint8_t*>(values + padded);
  for (int64_t row = panel * kPanelRows; row < least((panel + 1) * kPanelRows, layout.rows);
       ++row) {
    read_row(job.weight.at(row, 0), job.weight.type, layout.columns, values, padded);
    const float* scales = job.scales + row * layout.groups;
    const auto round_row = [&](const auto& nearest) TSQ_LAMBDA {
      for (int64_t first = 0; first < layout.columns; first += layout.group_size, ++scales) {
        prefetch_values(job.weight, row + 1, first, layout.group_size);
        const Floats scale = splat(*scales == 0 ? __builtin_inff() : *scales);
        for (int64_t i = first, end = least(first + layout.group_size, padded); i < end;
             i += kLanes)
          store_bytes(bytes + i, round_to_int(nearest(load<Floats>(values + i) / scale)));
      }
    };
    with_nearest(layout, round_row, job.labels);
    // The spare bits of a row's last byte are zero.
    __builtin_memset(bytes + layout.columns, 1 << (layout.bits - 1), kVectorBytes);
    join_codes(bytes, layout.columns, layout.bits);
    __builtin_memcpy(job.codes + row * row_bytes, bytes, row_bytes);
  }
}
