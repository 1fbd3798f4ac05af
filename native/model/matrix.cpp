#include "matrix.h"

#include "../kernels/layout.h"

namespace edgespec {
namespace {

// Where a channel's four bytes lie in one line of an integer block.
size_t lane_offset(int bits, int channel, int line) {
  return kScaleBytes + size_t(channel / 16 * bits + line) * kLine + channel % 16 * 4;
}

int code_at(const uint8_t* block, int bits, int channel, int k) {
  const int byte = block[lane_offset(bits, channel, k * bits / 32) + k % 4];
  return bits == 8 ? byte : byte >> (k & 4) & 15;
}

// Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7, so one mask yields four neighbouring inputs.
uint32_t interleave_nibbles(uint32_t x) {
  uint32_t differing = (x ^ (x >> 8)) & 0x0000ff00;
  x ^= differing ^ (differing << 8);
  differing = (x ^ (x >> 4)) & 0x00f000f0;
  return x ^ differing ^ (differing << 4);
}

template <int Bits>
void pack_block(uint8_t* block, int count, const uint8_t* values, const uint16_t* scales,
                size_t blocks) {
  uint32_t words[2][Bits][16] = {};
  for (int channel = 0; channel < count; ++channel) {
    std::memcpy(block + 2 * channel, scales + channel * blocks, 2);
    for (int line = 0; line < Bits; ++line)
      words[channel / 16][line][channel % 16] =
          read_as<uint32_t>(values + (channel * blocks * Bits + line) * 4);
  }
  if (Bits == 4)
    for (auto& tile : words)
      for (auto& line : tile)
        for (uint32_t& word : line) word = interleave_nibbles(word);
  std::memcpy(block + kScaleBytes, words, sizeof words);
}

}  // namespace

size_t Matrix::panel_bytes() const { return block_bytes(format->bits) * (columns / kBlock); }

void Matrix::pack_panel(int panel, int count, const uint8_t* values, const uint16_t* scales) {
  const int bits = format->bits;
  uint8_t* out = panels[panel];
  if (!format->group) {
    for (size_t k = 0; k < size_t(columns); ++k)
      for (size_t channel = 0; channel < size_t(count); ++channel)
        std::memcpy(out + 2 * (k * kPanel + channel), values + 2 * (channel * columns + k), 2);
    return;
  }
  const size_t blocks = columns / kBlock;
  const auto pack = bits == 4 ? pack_block<4> : pack_block<8>;
  for (size_t b = 0; b < blocks; ++b)
    pack(out + b * block_bytes(bits), count, values + b * bits * 4, scales + b, blocks);
}

void Matrix::read_row(int row, float* out) const {
  const uint8_t* block = panels[row / kPanel];
  const int channel = row % kPanel, bits = format->bits;
  for (int b = 0; b < columns / kBlock; ++b, block += block_bytes(bits)) {
    const float scale = half_to_float(read_as<uint16_t>(block + 2 * channel));
    for (int k = 0; k < kBlock; ++k, ++out) {
      if (!format->group)
        *out = half_to_float(read_as<uint16_t>(block + 2 * (k * kPanel + channel)));
      else
        *out = scale * float(code_at(block, bits, channel, k) - format->zero);
    }
  }
}

void Matrix::copy_row(int row, const Matrix& source, int source_row) {
  uint8_t* to = panels[row / kPanel];
  const uint8_t* from = source.panels[source_row / kPanel];
  const int channel = row % kPanel, source_channel = source_row % kPanel, bits = format->bits;
  if (!format->group) {
    for (size_t k = 0; k < size_t(columns); ++k)
      std::memcpy(to + 2 * (k * kPanel + channel), from + 2 * (k * kPanel + source_channel), 2);
    return;
  }
  for (int b = 0; b < columns / kBlock; ++b, to += block_bytes(bits), from += block_bytes(bits)) {
    std::memcpy(to + 2 * channel, from + 2 * source_channel, 2);
    for (int line = 0; line < bits; ++line)
      std::memcpy(to + lane_offset(bits, channel, line),
                  from + lane_offset(bits, source_channel, line), 4);
  }
}

}  // namespace edgespec
