// DPP selection: greedy MAP on diag(q) S diag(q), where S is the cosine similarity of the features.
//
// A token's gain is q^2 times its residual: the squared length of what remains of its unit feature
// vector once the picks so far are projected out. There are two ways to track the residuals:
//
//   up to 2048 tokens  prepare, then (multiply, pick_panel) per panel, then finish
//                      Blocked pivoted Cholesky. A thread keeps its tokens' part of the panel in
//                      registers, so a pick costs one barrier and one row of S.
//   any number         prepare, then pick_streaming per pick, then finish
//                      Gram-Schmidt on the unit vectors. It needs no tokens x tokens matrix.
//
// blockIdx.y is the tile in every kernel. Launch shapes depend on sizes alone, never on data, so the
// sequence can be captured in a CUDA graph. No header is included, so that NVRTC needs none.

struct Selection {
  const float* importance;    // [tiles, tokens]
  const float* features;      // [tiles, tokens, width]
  int* slots;                 // [tiles, slot_count]: the picks in order, then CLS's spare slot
  float* unit;                // [tiles, padded_tokens, padded_width]
  float* residuals;           // [tiles, padded_tokens]
  int* picked;                // [tiles]: picks made before every token was spent
  float* similarity;          // [tiles, padded_tokens, padded_tokens], panels only
  float* factor;              // [tiles, padded_tokens, panel], panels only
  unsigned long long* bests;  // [tiles, padded_tokens]: each step's winner, streaming only
  int tokens, width, count, slot_count;
  int padded_tokens;  // a multiple of kBlockSide
  int padded_width;   // a multiple of kSlab
  int panel;
};

constexpr float kSpent = 1e-4f;   // a token with at most this residual adds nothing new
constexpr float kPicked = -1.0f;  // the residual of a token already in `slots`
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kBlockSide = 64;
constexpr int kSlab = 16;

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

__device__ __forceinline__ unsigned warp_max(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) {
    const unsigned other = __shfl_xor_sync(kAllLanes, value, offset);
    value = other > value ? other : value;
  }
  return value;
#endif
}

// Lanes and warps hold tokens in ascending order, so this gives a tie to the lower index.
__device__ __forceinline__ int first_lane(bool condition) {
  return __ffs(__ballot_sync(kAllLanes, condition)) - 1;
}

// Non-negative floats order as their bits do. Zero means spent.
__device__ __forceinline__ unsigned gain_bits(float weight, float residual) {
  return residual > kSpent ? __float_as_uint(weight * residual) : 0u;
}

__device__ __forceinline__ float weight_of(const Selection& s, size_t tile, int token) {
  const float importance = token < s.tokens ? s.importance[tile * s.tokens + token] : 0.0f;
  return importance * importance;
}

__device__ __forceinline__ float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

__device__ __forceinline__ float4 quad(const float* values, int first) {
  return make_float4(values[first], values[first + 1], values[first + 2], values[first + 3]);
}

// A warp per token: writes its unit vector, padded with zeros so that no later load needs a bound.
extern "C" __global__ void __launch_bounds__(kThreads) prepare(Selection s, int) {
  const size_t tile = blockIdx.y;
  const int lane = threadIdx.x % 32, token = blockIdx.x * kWarps + threadIdx.x / 32;
  const int width = token < s.tokens ? s.width : 0;
  const size_t source = (tile * s.tokens + token) * s.width, row = tile * s.padded_tokens + token;

  float squares = 0.0f;
  for (int k = lane; k < width; k += 32) squares += s.features[source + k] * s.features[source + k];
  squares = warp_sum(squares);
  const float scale = squares > 0.0f ? 1.0f / sqrtf(squares) : 0.0f;
  for (int k = lane; k < s.padded_width; k += 32)
    s.unit[row * s.padded_width + k] = k < width ? s.features[source + k] * scale : 0.0f;

  if (lane == 0) {
    s.residuals[row] = scale > 0.0f && weight_of(s, tile, token) > 0.0f ? 1.0f : 0.0f;
    s.bests[row] = 0;
    if (token == 0) s.picked[tile] = 0;
  }
}

// Before the first panel S = unit unit^T; before each later one S -= factor factor^T.
// A block computes 64 x 64 of the lower triangle, 4 x 4 a thread, and writes its mirror image too.
extern "C" __global__ void __launch_bounds__(kThreads) multiply(Selection s, int first_step) {
  const size_t tile = blockIdx.y;
  if (s.picked[tile] < first_step) return;
  int block_row = 0, block_column = blockIdx.x;
  while (block_column > block_row) block_column -= ++block_row;

  const int depth = first_step ? s.panel : s.padded_width;
  const float* rows = (first_step ? s.factor : s.unit) + tile * s.padded_tokens * depth;
  const int load_row = threadIdx.x / 4, load_k = threadIdx.x % 4 * 4;
  const float* from[2] = {rows + size_t(block_row * kBlockSide + load_row) * depth + load_k,
                          rows + size_t(block_column * kBlockSide + load_row) * depth + load_k};

  // [buffer][operand][k][row], padded against bank conflicts in the transposing store.
  __shared__ __align__(16) float slabs[2][2][kSlab][kBlockSide + 4];
  const int y = threadIdx.x / 16 * 4, x = threadIdx.x % 16 * 4;
  float sums[4][4] = {};
  float4 next[2] = {*reinterpret_cast<const float4*>(from[0]),
                    *reinterpret_cast<const float4*>(from[1])};

  for (int start = 0, buffer = 0; start < depth; start += kSlab, buffer ^= 1) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      slabs[buffer][side][load_k + 0][load_row] = next[side].x;
      slabs[buffer][side][load_k + 1][load_row] = next[side].y;
      slabs[buffer][side][load_k + 2][load_row] = next[side].z;
      slabs[buffer][side][load_k + 3][load_row] = next[side].w;
      if (start + kSlab < depth)
        next[side] = *reinterpret_cast<const float4*>(from[side] + start + kSlab);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kSlab; ++k) {
      const float4 a = *reinterpret_cast<const float4*>(&slabs[buffer][0][k][y]);
      const float4 b = *reinterpret_cast<const float4*>(&slabs[buffer][1][k][x]);
      const float left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += left[i / 4] * right[i % 4];
    }
  }

  float* similarity = s.similarity + tile * s.padded_tokens * s.padded_tokens;
  const int row = block_row * kBlockSide + y, column = block_column * kBlockSide + x;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float4* target = reinterpret_cast<float4*>(similarity + (row + i) * s.padded_tokens + column);
    if (first_step) {
      const float4 old = *target;
      sums[i][0] = old.x - sums[i][0];
      sums[i][1] = old.y - sums[i][1];
      sums[i][2] = old.z - sums[i][2];
      sums[i][3] = old.w - sums[i][3];
    }
    *target = quad(sums[i], 0);
  }
  if (block_row == block_column) return;
#pragma unroll
  for (int j = 0; j < 4; ++j)
    *reinterpret_cast<float4*>(similarity + (column + j) * s.padded_tokens + row) =
        make_float4(sums[0][j], sums[1][j], sums[2][j], sums[3][j]);
}

// One block a tile, kItems tokens a thread: makes up to kPanel picks. The steps are unrolled, as
// `factor` stays in registers only while its indices are constants.
template <int kItems, int kPanel>
__device__ __forceinline__ void pick_panel(const Selection& s, int first_step) {
  const size_t tile = blockIdx.y;
  if (s.picked[tile] < first_step) return;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int first_token = threadIdx.x * kItems;
  const size_t first_row = tile * s.padded_tokens + first_token;
  const float* my_columns = s.similarity + tile * s.padded_tokens * s.padded_tokens + first_token;

  // Each warp offers its best token with all that the others need if it wins. Alternate steps use
  // alternate buffers, which saves a second barrier.
  __shared__ unsigned offered_gains[2][32];
  __shared__ int offered_tokens[2][32];
  __shared__ float offered_residuals[2][32];
  __shared__ float4 offered_factors[2][32][kPanel / 4];

  float factor[kItems][kPanel] = {}, residuals[kItems], weights[kItems];
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    residuals[item] = s.residuals[first_row + item];
    weights[item] = weight_of(s, tile, first_token + item);
  }

  int picked = first_step;
#pragma unroll
  for (int step = 0; step < kPanel; ++step) {
    if (picked == s.count) break;
    const int buffer = step % 2;
    unsigned gain = 0;
    int best_item = 0;
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const unsigned item_gain = gain_bits(weights[item], residuals[item]);
      if (item_gain > gain) gain = item_gain, best_item = item;
    }
    const bool offers = lane == first_lane(gain == warp_max(gain));
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (!offers || item != best_item) continue;
      offered_gains[buffer][warp] = gain;
      offered_tokens[buffer][warp] = first_token + item;
      offered_residuals[buffer][warp] = residuals[item];
#pragma unroll
      for (int k = 0; k < step; k += 4)
        offered_factors[buffer][warp][k / 4] = quad(factor[item], k);
    }
    __syncthreads();

    gain = lane < warps ? offered_gains[buffer][lane] : 0u;
    const unsigned best_gain = warp_max(gain);
    if (best_gain == 0) break;
    const int winner = first_lane(gain == best_gain), pivot = offered_tokens[buffer][winner];
    if (threadIdx.x == 0) s.slots[tile * s.slot_count + picked] = pivot;
    ++picked;

    // The row of S is loaded first and used last, so the dot products hide its latency.
    float row[kItems], explained[kItems] = {};
#pragma unroll
    for (int item = 0; item < kItems; ++item) row[item] = my_columns[pivot * s.padded_tokens + item];
    const float scale = rsqrtf(offered_residuals[buffer][winner]);
#pragma unroll
    for (int k = 0; k < step; k += 4) {
      const float4 theirs = offered_factors[buffer][winner][k / 4];
#pragma unroll
      for (int item = 0; item < kItems; ++item)
        explained[item] += dot(theirs, quad(factor[item], k));
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const float entry = (row[item] - explained[item]) * scale;
      factor[item][step] = entry;
      const bool taken = residuals[item] == kPicked || first_token + item == pivot;
      residuals[item] = taken ? kPicked : fmaxf(residuals[item] - entry * entry, 0.0f);
      // A panel that ends early is the last, so no `multiply` reads what it leaves unwritten.
      if (step % 4 == 3)
        reinterpret_cast<float4*>(s.factor + (first_row + item) * kPanel)[step / 4] =
            quad(factor[item], step / 4 * 4);
    }
  }

  if (threadIdx.x == 0) s.picked[tile] = picked;
#pragma unroll
  for (int item = 0; item < kItems; ++item) s.residuals[first_row + item] = residuals[item];
}

// 1024 threads get 64 registers each, which leaves room for 32 entries of the factor.
extern "C" __global__ void __launch_bounds__(1024, 1) pick_panel_32(Selection s, int first_step) {
  pick_panel<1, 32>(s, first_step);
}

extern "C" __global__ void __launch_bounds__(1024, 1) pick_panel_16(Selection s, int first_step) {
  pick_panel<2, 16>(s, first_step);
}

// A warp per token: projects out the previous step's winner, then bids for this step.
extern "C" __global__ void __launch_bounds__(kThreads) pick_streaming(Selection s, int step) {
  const size_t tile = blockIdx.y, first_row = tile * s.padded_tokens;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, quads = s.padded_width / 4;
  float4* unit = reinterpret_cast<float4*>(s.unit + first_row * s.padded_width);

  int pivot = -1;
  float pivot_residual = 0.0f;
  if (step > 0) {
    const unsigned long long winner = s.bests[first_row + step - 1];
    if (winner == 0) return;
    pivot = int(~unsigned(winner));
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      s.slots[tile * s.slot_count + step - 1] = pivot;
      s.residuals[first_row + pivot] = kPicked;
      s.picked[tile] = step;
    }
    if (step == s.count) return;
    for (int k = lane; k < quads; k += 32)
      pivot_residual += dot(unit[size_t(pivot) * quads + k], unit[size_t(pivot) * quads + k]);
    pivot_residual = warp_sum(pivot_residual);
  }

  unsigned long long best = 0;
  for (int token = blockIdx.x * kWarps + warp; token < s.tokens; token += gridDim.x * kWarps) {
    if (token == pivot) continue;
    float residual = s.residuals[first_row + token];
    if (residual <= kSpent) continue;
    if (step > 0) {
      const float4* theirs = unit + size_t(pivot) * quads;
      float4* mine = unit + size_t(token) * quads;
      float overlap = 0.0f;
#pragma unroll 4
      for (int k = lane; k < quads; k += 32) overlap += dot(mine[k], theirs[k]);
      const float share = warp_sum(overlap) / pivot_residual;
      residual = 0.0f;
#pragma unroll 4
      for (int k = lane; k < quads; k += 32) {
        const float4 a = mine[k], b = theirs[k];
        const float4 rest = make_float4(a.x - share * b.x, a.y - share * b.y, a.z - share * b.z,
                                        a.w - share * b.w);
        mine[k] = rest;
        residual += dot(rest, rest);
      }
      residual = fmaxf(warp_sum(residual), 0.0f);
      if (lane == 0) s.residuals[first_row + token] = residual;
    }
    // The index is inverted, so that the largest bid of a tie is the lowest token.
    const unsigned long long gain = gain_bits(weight_of(s, tile, token), residual);
    const unsigned long long bid = gain ? gain << 32 | ~unsigned(token) : 0;
    best = bid > best ? bid : best;
  }

  __shared__ unsigned long long bids[kWarps];
  if (lane == 0) bids[warp] = best;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int other = 1; other < kWarps; ++other) best = bids[other] > best ? bids[other] : best;
  atomicMax(&s.bests[first_row + step], best);
}

// A thread per token: if all were spent early, fills the other slots by importance. Sets CLS's slot.
extern "C" __global__ void __launch_bounds__(kThreads) finish(Selection s, int) {
  const size_t tile = blockIdx.y;
  const int token = blockIdx.x * kThreads + threadIdx.x;
  if (token >= s.tokens) return;
  const float* importance = s.importance + tile * s.tokens;
  const float* residuals = s.residuals + tile * s.padded_tokens;
  int* slots = s.slots + tile * s.slot_count;

  bool kept = residuals[token] == kPicked;
  int slot = s.picked[tile];
  if (!kept && slot < s.count) {
    // Bits have a total order even with NaNs among them, so every slot is written exactly once.
    const unsigned mine = __float_as_uint(importance[token]);
    for (int other = 0; other < s.tokens; ++other) {
      const unsigned theirs = __float_as_uint(importance[other]);
      slot += residuals[other] != kPicked && (theirs > mine || (theirs == mine && other < token));
    }
    kept = slot < s.count;
    if (kept) slots[slot] = token;
  }
  if (token == 0 && s.slot_count > s.count) slots[s.count] = kept ? -1 : 0;
}
