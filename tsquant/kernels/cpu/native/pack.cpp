// Converts a weight between its stored and its packed layout, bit for bit. See kernels.h for terms.
#include <cstring>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "kernels.h"
#include "unroll.h"

namespace tsquant {

namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "both layouts are little-endian");

typedef uint32_t Line
    __attribute__((vector_size(kLineBytes)));  // One word for each row of a panel.

// Rearranges one chunk between a dense stream of codes and bit planes.
template <int kBits, bool kPacking>
TSQ_INLINE void rearrange(const Line (&from)[kBits], Line (&to)[kBits]) {
  for (Line& line : to) line = Line{};
  unroll<kChunkColumns>([&](auto column) TSQ_LAMBDA {
    constexpr int word = column * kBits / 32, shift = column * kBits % 32;
    constexpr bool straddles = shift + kBits > 32;
    Line code{};
    if constexpr (kPacking) {
      code = from[word] >> shift;
      if constexpr (straddles) code |= from[word + 1] << (32 - shift);
    }
    unroll<4>([&](auto plane) TSQ_LAMBDA {
      constexpr int width = 8 >> plane;
      if constexpr (kBits & width) {
        constexpr PlaneField field = plane_field(kBits, width, value_of<decltype(column)> / 4);
        constexpr int at = value_of<decltype(column)> % 4 * 8 + field.shift;
        constexpr uint32_t mask = (1 << width) - 1;
        if constexpr (kPacking)
          to[field.line] |= (code >> field.position & mask) << at;
        else
          code |= (from[field.line] >> at & mask) << field.position;
      }
    });
    if constexpr (!kPacking) {
      to[word] |= code << shift;
      if constexpr (straddles) to[word + 1] |= code >> (32 - shift);
    }
  });
}

template <bool kPacking>
TSQ_INLINE void copy(void* packed, void* stored, size_t bytes) {
  kPacking ? std::memcpy(packed, stored, bytes) : std::memcpy(stored, packed, bytes);
}

template <int kBits, bool kPacking>
void move_codes(const Layout& layout, uint8_t* packed, uint8_t* stored, int rows) {
  constexpr int kChunkBytes = 4 * kBits;
  const int64_t row_bytes = ceil_div(layout.columns * kBits, 8);
  for (int64_t at = 0; at < row_bytes; at += kChunkBytes, packed += kBits * kLineBytes) {
    Line dense[kBits] = {}, planes[kBits];
    if constexpr (!kPacking) {
      std::memcpy(planes, packed, sizeof planes);
      rearrange<kBits, false>(planes, dense);
    }
    const int64_t bytes = least(kChunkBytes, row_bytes - at);
    for (int row = 0; row < rows; ++row) {
      uint8_t* source = stored + row * row_bytes + at;
      uint8_t* lane = reinterpret_cast<uint8_t*>(dense) + 4 * row;
      if (bytes == kChunkBytes) {
        for (int word = 0; word < kBits; ++word)
          copy<kPacking>(lane + word * kLineBytes, source + 4 * word, 4);
      } else {
        for (int i = 0; i < bytes; ++i)
          copy<kPacking>(lane + i / 4 * kLineBytes + i % 4, source + i, 1);
      }
    }
    if constexpr (kPacking) {
      rearrange<kBits, true>(dense, planes);
      std::memcpy(packed, planes, sizeof planes);
    }
  }
}

// Copies scales or zero points, which are stored as [row][group] and packed as [group][row].
template <bool kPacking>
void move_group_values(uint8_t* packed, uint8_t* stored, int64_t groups, int rows, int size) {
  unroll<3>([&](auto power) TSQ_LAMBDA {
    constexpr int kSize = 1 << power;
    if (size != kSize) return;
    for (int row = 0; row < rows; ++row)
      for (int64_t group = 0; group < groups; ++group)
        copy<kPacking>(packed + (group * kPanelRows + row) * kSize,
                       stored + (row * groups + group) * kSize, kSize);
  });
}

template <bool kPacking>
void move_panel(const Layout& layout, uint8_t* panel, const Components& stored, int64_t first_row) {
  const int rows = least(kPanelRows, layout.rows - first_row);
  const int64_t first_group = first_row * layout.groups;
  if constexpr (kPacking) std::memset(panel, 0, layout.codes_at);
  if (layout.outer_count)
    move_group_values<kPacking>(
        panel, stored.outer_scales + first_row * layout.outer_count * layout.outer_size,
        layout.outer_count, rows, layout.outer_size);
  move_group_values<kPacking>(panel + layout.scales_at,
                              stored.scales + first_group * layout.scale_size, layout.groups, rows,
                              layout.scale_size);
  if (layout.zero_size)
    move_group_values<kPacking>(panel + layout.zeros_at,
                                stored.zeros + first_group * layout.zero_size, layout.groups, rows,
                                layout.zero_size);
  uint8_t* codes = stored.codes + first_row * ceil_div(layout.columns * layout.bits, 8);
  unroll<7>([&](auto index) TSQ_LAMBDA {
    if (layout.bits == index + 2)
      move_codes<index + 2, kPacking>(layout, panel + layout.codes_at, codes, rows);
  });
}

template <bool kPacking>
void move_panels(const ThreadPool& pool, const Layout& layout, uint8_t* packed,
                 const Components& stored) {
  const int64_t workers = workers_for(pool, layout.panels, layout.rows * layout.columns, 1 << 16);
  for_each_task(pool, layout.panels, workers, [&](int64_t panel, Worker&) {
    move_panel<kPacking>(layout, packed + panel * layout.panel_bytes, stored, panel * kPanelRows);
  });
}

}  // namespace

// Each generated token reads every weight, which with small pages means a TLB miss every 4 KiB.
void prefer_huge_pages([[maybe_unused]] uint8_t* memory, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  const int64_t whole_pages = (bytes - skipped) / kHugePage;
  if (whole_pages > 0) madvise(memory + skipped, whole_pages * kHugePage, MADV_HUGEPAGE);
#endif
}

void pack(const ThreadPool& pool, const Layout& layout, const Components& stored, uint8_t* packed) {
  prefer_huge_pages(packed, layout.panels * layout.panel_bytes);
  move_panels<true>(pool, layout, packed, stored);
}

void unpack(const ThreadPool& pool, const Layout& layout, const uint8_t* packed,
            const Components& stored) {
  move_panels<false>(pool, layout, const_cast<uint8_t*>(packed), stored);
}

}  // namespace tsquant
