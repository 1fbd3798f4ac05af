// What one instruction set provides. Every set returns the very same bits as the scalar one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace edgespec {

constexpr int kBlock = 32;        // inputs that share a scale
constexpr int kPanel = 32;        // output channels that are packed side by side
constexpr int kPage = 64;         // cache slots that are allocated together
constexpr int kMaxHeadDim = 512;
constexpr int kMaxQueries = 64;   // queries that share one sweep over a head's cache
constexpr int kMaxQueryValues = 16 * kMaxHeadDim;  // in their padded vectors, which lie on the stack
constexpr int kMaxProductRows = 64;
constexpr int kMaxTop = 32;
constexpr int kMaxTaps = 16;      // of a convolution

// Integer sums start at the bits of 1.5 * 2^23, where floats are one apart, and stay within 2^19 of
// it. Read as a float, a sum is then its value plus kRounder, and needs no conversion.
constexpr int32_t kSumOrigin = 0x4b400000;
constexpr float kRounder = 12582912.0f;  // adding it leaves no room for a fraction

struct alignas(64) ActivationBlock {
  int8_t values[kBlock];
  float scale;
  float sum;          // of the rounded inputs, which a weight's offset multiplies
  int32_t starts[6];  // of integer sums, in the form that the set's own product takes
};

// packing.h describes them.
enum Packing {
  kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ4_K, kQ5_K, kQ6_K, kIq4Nl, kIq4Xs, kMxfp4, kF16, kBf16, kF32
};

// One channel of a panel, as floats.
void dequantize(Packing packing, const uint8_t* panel, int channel, int blocks, float* out);

// One panel of weights times some rows.
struct Product {
  const uint8_t* panel;
  Packing packing;
  int blocks;
  int rows;
  const ActivationBlock* quantized;  // [blocks][rows], for integer panels
  const float* values;               // [rows][blocks * kBlock], for float panels
  float* out;                        // [rows][kPanel]
};

// The keys or the values of one layer at one precision.
//
// A page holds, for each head, 64 float16 scales (below 16 bits) and then strips of 64 numbers.
// A key strip is one dimension of all slots; a value strip is 64 dimensions of one slot.
// layout.h says how strips lie.
struct PageTable {
  uint8_t* const* pages;
  int bits;
  size_t head_bytes;
};

struct Query {
  float* out;       // [head_dim]
  int first;        // the earliest position in its window
  int recent_page;  // pages from here on are read from the precise tables. Earlier ones are settled
  const int* path;  // pending slots from the root down to the query itself
  int depth;
  float sink = -__builtin_inff();  // a score that takes its share of the weight, and has no value
};

// A key bias rotates with its slot's position, so its share of a score is a sum of terms: each a
// factor of the query's, times a cosine or a sine of that position.
struct KeyBias {
  int terms;
  const int* columns;    // [terms], in a row of `angles`
  const float* factors;  // [queries][terms]
  const int* positions;  // [slots], to the end of the last page
  const float* angles;   // [positions][width]
  int width;
};

struct Attention {
  KeyBias bias;
  PageTable keys, values, precise_keys, precise_values;
  int sink_pages;  // the first pages, which every query reads from the precise tables
  int head;
  int head_dim;
  int committed;
  float softcap;
  const Query* queries;
  const float* vectors;  // [count][head_dim, padded with zeros to whole strips], already scaled
  int count;
  float* scores;     // scratch: for each query, its recent pages' slots and one more cache line
  float* attention;  // if given, [slots]: each query's shares of its recent pages are added to it
};

struct Activation {
  enum Kind { kSilu, kGelu, kSigmoid, kClamped } kind = kSilu;
  // gpt-oss clamps both factors to the limit, steepens the sigmoid, and adds 1 to the second.
  float limit = 0, steepness = 1;
};

// A token, as one strip of a delta rule's state meets it. A strip is [key_dim][kPanel].
struct DeltaToken {
  const float* key;
  int key_dim;
  float decay;
  float* delta;  // [kPanel]: its value, until read_state has put its delta there
};

struct Kernels {
  const char* name;
  void (*multiply)(const Product&);
  void (*attend)(const Attention&);
  // Blocks land `stride` apart.
  void (*quantize)(const float* x, int blocks, ActivationBlock* out, size_t stride);
  float (*inverse_rms)(const float* x, int n, float epsilon);
  void (*normalize)(const float* x, float factor, const float* weight, int n, float* out);
  float (*dot)(const float* a, const float* b, int n);
  // out = activation(x) * factors, if there are any.
  void (*activate)(const Activation&, const float* x, const float* factors, int n, float* out);
  // Channels `first` on, of each tap's input and weights. A null input is zeros.
  void (*convolve)(const float* const* inputs, int taps, const float* weights, size_t stride, int first,
                   int count, float* out);
  // `agreement` is the query's dot product with the token's key.
  void (*read_state)(const float* strip, const DeltaToken&, const float* query, float agreement,
                     float strength, float* out);
  void (*advance_state)(const float* from, const DeltaToken&, float* to);
  void (*softcap)(float* x, int n, float cap);  // n is a multiple of 16
  void (*rope)(float* head, const float* cosines, const float* sines, int pairs);
  // An orthogonal rotation that spreads outliers, and is its own inverse.
  void (*hadamard)(float* head, int head_dim);
  void (*store_key)(const float* head, int head_dim, int bits, uint8_t* page, int slot);
  void (*store_value)(const float* head, int head_dim, int bits, uint8_t* page, int slot);
  // The k likeliest tokens in order, lower ids first among equals, with log-probabilities.
  void (*top)(const float* logits, int n, int k, int32_t* ids, float* logprobs);
  float (*read)(const uint8_t* bytes, size_t n, int streams);  // to measure bandwidth
  // Runs bare dot products, to measure their peak. Returns its number of multiply-adds.
  double (*spin)(int rounds);
};

}  // namespace edgespec
