// Flash attention for AVX-512 and AVX2. tiled_attention.py says why it exists, and defines D (the head size), SCALE,
// LANES and IS_BF16.
//
// A task is one query head of one sequence. Scores are held as [key][query], so that all that belongs to a query (its
// maximum, its sum, its log-sum-exp) is a lane of a vector, and nothing is ever reduced across lanes.

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace {

constexpr int TILE = 64, PAIR = IS_BF16 ? 2 : 1;
typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
constexpr Floats ZERO = {};

#if LANES == 16
#define VECTOR(name) _mm512_##name
constexpr Floats LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
Floats rounded(Floats x) { return _mm512_roundscale_ps(x, 0); }
Floats times_power_of_two(Floats x, Floats power) { return _mm512_scalef_ps(x, power); }
float sum_of_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
#else
#define VECTOR(name) _mm256_##name
constexpr Floats LANE = {0, 1, 2, 3, 4, 5, 6, 7};
Floats rounded(Floats x) { return _mm256_round_ps(x, 0); }
Floats times_power_of_two(Floats x, Floats power) { return x * (Floats)((Bits)_mm256_cvtps_epi32(power + 127) << 23); }
float sum_of_lanes(Floats x) { return x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7]; }
#endif

#if IS_BF16
using Element = uint16_t;
float widen(Element x) { return __builtin_bit_cast(float, uint32_t{x} << 16); }
Element narrow(float x) { return _mm_extract_epi16((__m128i)_mm_cvtneps_pbh(_mm_set_ss(x)), 0); }
// The dot-product instruction takes two bf16 in each 32-bit lane, and adds both of their products to an fp32 sum.
Floats pair(Floats a, Floats b) { return (Floats)(((Bits)a + 0x8000) >> 16 | (((Bits)b + 0x8000) & 0xffff0000)); }
Floats add_product(Floats sum, Floats a, Floats b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
using Element = float;
float widen(Element x) { return x; }
Element narrow(float x) { return x; }
Floats pair(Floats a, Floats) { return a; }
Floats add_product(Floats sum, Floats a, Floats b) { return VECTOR(fmadd_ps)(a, b, sum); }
#endif

template <int R, int C>
struct alignas(64) Matrix {
  float at[R][C];
  Floats& lanes(int r, int c) { return *(Floats*)&at[r][c]; }
};

#define EACH_VECTOR(r, rows, c, columns) for (int r = 0; r < rows; r++) for (int c = 0; c < columns; c += LANES)

// A GEMM's operand: the two halves of the dim that it sums over, paired up.
template <int R, int C>
void fold_rows(Matrix<R / PAIR, C>& to, Matrix<R, C>& from) {
  EACH_VECTOR(r, R / PAIR, c, C) to.lanes(r, c) = pair(from.lanes(r, c), from.lanes(r + R - R / PAIR, c));
}

template <int R, int C>
void fold_columns(Matrix<R, C / PAIR>& to, Matrix<R, C>& from) {
  EACH_VECTOR(r, R, c, C / PAIR) to.lanes(r, c) = pair(from.lanes(r, c), from.lanes(r, c + C - C / PAIR));
}

// sum = a @ b, or sum += a @ b. `a` is [M][K], or [K][M] if it is transposed.
template <bool adds, bool transposed = false, int M, int N, int K, typename A>
void gemm(Matrix<M, N>& sum, A& a, Matrix<K, N>& b) {
  constexpr int WIDTH = LANES / 4;  // The sums fill half of the registers.
  for (int m = 0; m < M; m += 4)
    for (int n = 0; n < N; n += WIDTH * LANES) {
      Floats block[4][WIDTH];
#define EACH_REGISTER \
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) _Pragma("GCC unroll 4") for (int j = 0; j < WIDTH; j++)
      EACH_REGISTER block[i][j] = adds ? sum.lanes(m + i, n + j * LANES) : ZERO;
#if LANES == 8  // With so few products in a turn, the loop's own instructions would set the pace.
#pragma GCC unroll 8
#endif
      for (int k = 0; k < K; k++)
        EACH_REGISTER block[i][j] = add_product(
            block[i][j], VECTOR(set1_ps)(transposed ? a.at[k][m + i] : a.at[m + i][k]), b.lanes(k, n + j * LANES));
      EACH_REGISTER sum.lanes(m + i, n + j * LANES) = block[i][j];
    }
}

// What would be under 1e-30 is zero, since subnormal products are slow.
Floats exponential(Floats x) {
  Floats twos = rounded(x * 1.44269504f), rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  Floats series = ZERO + 1.f / 5040;
  for (float factorial : {720.f, 120.f, 24.f, 6.f, 2.f, 1.f, 1.f}) series = series * rest + 1 / factorial;
  return x < -69.f ? ZERO : times_power_of_two(series, twos);
}

struct Shape {
  int64_t batch, queries, keys, heads, kv_heads, causal, threads;

  int64_t tiles_seen_from(int64_t query) const { return (causal ? query + TILE : keys + TILE - 1) / TILE; }

  // The scaled scores of one key, with -inf for those queries that do not see it.
  Floats masked(Floats scores, int64_t key, int64_t query) const {
    float first_that_sees = key >= keys ? INFINITY : causal ? key - query : 0;
    return LANE >= first_that_sees ? scores * SCALE : ZERO - INFINITY;
  }
};

// One head of one sequence, in a tensor of [batch][positions][heads][D].
template <typename T>
struct Head {
  T* first;
  int64_t positions, stride;

  Head(T* tensor, int64_t sequence, int64_t positions, int64_t heads, int64_t head)
      : first(tensor + (sequence * positions * heads + head) * D), positions(positions), stride(heads * D) {}

  T* row(int64_t position) const { return first + position * stride; }
  int rows_from(int64_t start) const { return std::min<int64_t>(TILE, positions - start); }

  void load(Matrix<TILE, D>& tile, int64_t start) const {
    if (rows_from(start) < TILE) tile = {};
    for (int r = 0; r < rows_from(start); r++) std::transform(row(start + r), row(start + r) + D, tile.at[r], widen);
  }

  void store_transposed(Matrix<D, TILE>& tile, int64_t start) const {
    for (int r = 0; r < rows_from(start); r++)
      for (int c = 0; c < D; c++) row(start + r)[c] = narrow(tile.at[c][r]);
  }
};

// 64 positions of a head, as the operand of a sum over the channels and of one over the positions.
struct Operands {
  Matrix<TILE, D / PAIR> by_channel;
  Matrix<TILE / PAIR, D> by_position;

  void load(const Head<Element>& head, int64_t start, Matrix<TILE, D>& plain) {
    head.load(plain, start);
    fold_columns(by_channel, plain), fold_rows(by_position, plain);
  }

  Matrix<D / PAIR, TILE> transposed() const {
    Matrix<D / PAIR, TILE> result;
    for (int c = 0; c < D / PAIR; c++)
      for (int r = 0; r < TILE; r++) result.at[c][r] = by_channel.at[r][c];
    return result;
  }
};

std::vector<Operands> all_tiles(Element* tensor, const Shape& s, int64_t sequence, int64_t head) {
  Head<Element> own(tensor, sequence, s.keys, s.kv_heads, head / (s.heads / s.kv_heads));
  std::vector<Operands> tiles((s.keys + TILE - 1) / TILE);
  Matrix<TILE, D> plain;
  for (size_t tile = 0; tile < tiles.size(); tile++) tiles[tile].load(own, tile * TILE, plain);
  return tiles;
}

}  // namespace

// `lse` is [batch][heads][queries].
extern "C" void forward(Shape* shape, Element* q, Element* k, Element* v, Element* out, float* lse) {
  const Shape s = *shape;
#pragma omp parallel for schedule(dynamic) num_threads(s.threads)
  for (int64_t task = 0; task < s.batch * s.heads; task++) {
    int64_t sequence = task / s.heads, head = task % s.heads;
    auto keys = all_tiles(k, s, sequence, head), values = all_tiles(v, s, sequence, head);
    Head own_q(q, sequence, s.queries, s.heads, head), own_out(out, sequence, s.queries, s.heads, head);
    for (int64_t start = 0; start < s.queries; start += TILE) {
      Matrix<TILE, D> plain;
      Operands queries;
      queries.load(own_q, start, plain);
      auto q_transposed = queries.transposed();
      Matrix<D, TILE> sum = {};
      Matrix<1, TILE> top, total = {};
      std::fill_n(top.at[0], TILE, -INFINITY);
      for (int64_t tile = 0; tile < s.tiles_seen_from(start); tile++) {
        Matrix<TILE, TILE> scores;
        gemm<false>(scores, keys[tile].by_channel, q_transposed);
        for (int c = 0; c < TILE; c += LANES) {
          Floats most = top.lanes(0, c), added = ZERO;
          for (int r = 0; r < TILE; r++)
            most = VECTOR(max_ps)(most, scores.lanes(r, c) = s.masked(scores.lanes(r, c), tile * TILE + r, start + c));
          for (int r = 0; r < TILE; r++) added += scores.lanes(r, c) = exponential(scores.lanes(r, c) - most);
          Floats shrink = exponential(top.lanes(0, c) - most);
          top.lanes(0, c) = most, total.lanes(0, c) = total.lanes(0, c) * shrink + added;
          for (int r = 0; r < D; r++) sum.lanes(r, c) *= shrink;
        }
        Matrix<TILE / PAIR, TILE> weights;
        fold_rows(weights, scores);
        gemm<true, true>(sum, values[tile].by_position, weights);
      }
      EACH_VECTOR(r, D, c, TILE) sum.lanes(r, c) /= total.lanes(0, c);
      own_out.store_transposed(sum, start);
      for (int r = 0; r < own_q.rows_from(start); r++)
        lse[task * s.queries + start + r] = top.at[0][r] + std::log(total.at[0][r]);
    }
  }
}

// `dk` and `dv` begin as zeros. They are fp32 [batch][heads][keys, rounded up to tiles][D], for each query head.
extern "C" void backward(Shape* shape, Element* dout, Element* q, Element* k, Element* v, Element* out, float* lse,
                         Element* dq, Matrix<TILE, D>* dk, Matrix<TILE, D>* dv) {
  const Shape s = *shape;
#pragma omp parallel for schedule(dynamic) num_threads(s.threads)
  for (int64_t task = 0; task < s.batch * s.heads; task++) {
    int64_t sequence = task / s.heads, head = task % s.heads;
    auto keys = all_tiles(k, s, sequence, head), values = all_tiles(v, s, sequence, head);
    auto own = [&](Element* tensor) { return Head(tensor, sequence, s.queries, s.heads, head); };
    for (int64_t start = 0; start < s.queries; start += TILE) {
      Matrix<TILE, D> plain, outputs;
      Operands queries, grads;
      queries.load(own(q), start, plain), grads.load(own(dout), start, plain), own(out).load(outputs, start);
      auto q_transposed = queries.transposed(), dout_transposed = grads.transposed();
      Matrix<1, TILE> own_lse = {}, mean = {};
      std::copy_n(lse + task * s.queries + start, own(q).rows_from(start), own_lse.at[0]);
      EACH_VECTOR(r, TILE, c, D) mean.at[0][r] += sum_of_lanes(plain.lanes(r, c) * outputs.lanes(r, c));
      Matrix<D, TILE> sum = {};
      for (int64_t tile = 0; tile < s.tiles_seen_from(start); tile++) {
        Matrix<TILE, TILE> shares, dscores;
        gemm<false>(shares, keys[tile].by_channel, q_transposed);
        gemm<false>(dscores, values[tile].by_channel, dout_transposed);
        EACH_VECTOR(r, TILE, c, TILE) {
          Floats& share = shares.lanes(r, c);
          share = exponential(s.masked(share, tile * TILE + r, start + c) - own_lse.lanes(0, c));
          dscores.lanes(r, c) = share * (dscores.lanes(r, c) - mean.lanes(0, c)) * SCALE;
        }
        Matrix<TILE, TILE / PAIR> by_query;
        Matrix<TILE / PAIR, TILE> by_key;
        fold_columns(by_query, shares), gemm<true>(dv[task * keys.size() + tile], by_query, grads.by_position);
        fold_columns(by_query, dscores), gemm<true>(dk[task * keys.size() + tile], by_query, queries.by_position);
        fold_rows(by_key, dscores), gemm<true, true>(sum, keys[tile].by_position, by_key);
      }
      own(dq).store_transposed(sum, start);
    }
  }
}
