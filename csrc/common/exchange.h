// The steps around expert parallelism's all-to-alls, described without torch.
//
// A token has one copy for each rank that holds any of its experts. It belongs to the first slot that names that rank.
// Sorted by part, then by rank, then by token, the copies are the rows that leave.
#pragma once

#include "common/fp8.h"

namespace moefuse {

constexpr int kMostParts = 4;

// The threads that share a row: a warp, or one thread of the CPU.
struct Lanes {
  int index, count;
};

// The expert ids [tokens, top_k], which count the experts of all ranks.
struct Choices {
  Indices ids;
  int top_k, experts_per_rank, ranks;

  // -1 if the slot is skipped.
  MOEFUSE_INLINE int rank_of(int slot) const {
    const int64_t id = ids[slot];
    return within(id, int64_t{experts_per_rank} * ranks) ? static_cast<int>(id) / experts_per_rank : -1;
  }

  // As `rank` knows it, or -1 if it is another's.
  MOEFUSE_INLINE int local_id(int slot, int rank) const {
    const int64_t id = ids[slot], first = int64_t{rank} * experts_per_rank;
    return id >= first && id < first + experts_per_rank ? static_cast<int>(id - first) : -1;
  }
};

// keys[slot] = part * ranks + rank, or -1 if the slot has no copy. `Sort` takes them for experts.
struct KeyCopies {
  Choices choices;
  int slots, parts;
  int cuts[kMostParts - 1];  // the first token of each further part
  int own_rank;              // Its copies are the last part. May be -1.
  int32_t* keys;

  MOEFUSE_INLINE int items() const { return slots; }

  MOEFUSE_INLINE void write(int slot) const {
    const int token = slot / choices.top_k, rank = choices.rank_of(slot);
    bool has_copy = rank >= 0;
    for (int earlier = token * choices.top_k; earlier < slot; ++earlier) has_copy &= choices.rank_of(earlier) != rank;
    int part = 0;
    MOEFUSE_UNROLL
    for (int i = 0; i < kMostParts - 1; ++i) part += token >= cuts[i];
    keys[slot] = has_copy ? (rank == own_rank ? parts - 1 : part) * choices.ranks + rank : -1;
  }
};

// What is kept of that sort: each slot's row or -1, and the number of rows with each key.
struct ListCopies {
  Plan plan;
  int32_t* rows_of_slots;
  int64_t* counts;

  MOEFUSE_INLINE int items() const { return plan.slots() > plan.experts ? plan.slots() : plan.experts; }

  MOEFUSE_INLINE void write(int i) const {
    if (i < plan.slots()) rows_of_slots[i] = plan.row_of_slot()[i];
    if (i < plan.experts) counts[i] = plan.ends()[i] - (i > 0 ? plan.ends()[i - 1] : 0);
  }
};

struct Copies {
  int tokens, top_k;
  const int32_t* rows_of_slots;
};

// A row of a message, in bytes: the token's values, its local ids, the values' scale, zeros, and its routing weights.
struct Envelope {
  // Whole cache lines, since the layer gathers the values from where they arrive.
  static constexpr int kMultiple = 128;

  int width, top_k;
  DType dtype, weights_dtype;
  bool fp8;  // The values are E4M3 codes, with the scale that the layer would choose. It then finds the same codes.

  MOEFUSE_INLINE int ids_bytes() const { return 4 * top_k; }
  MOEFUSE_INLINE int weights_bytes() const { return top_k * size_of(weights_dtype); }

  MOEFUSE_INLINE int64_t values_end() const { return int64_t{width} * (fp8 ? 1 : size_of(dtype)); }
  MOEFUSE_INLINE int64_t ids() const { return round_up(values_end(), 4); }
  MOEFUSE_INLINE int64_t scale() const { return ids() + ids_bytes(); }
  MOEFUSE_INLINE int64_t weights() const { return size() - weights_bytes(); }
  MOEFUSE_INLINE int64_t size() const { return round_up(scale() + 4 + weights_bytes(), kMultiple); }
};

template <int V>
struct alignas(V) E4m3Codes {
  uint8_t item[V];
};

// Writes the copies that are rows `first_row` and on. They are bare values, unless there are `weights` to enclose.
struct SpreadCopies {
  Copies copies;
  int first_row, rows;
  Envelope envelope;
  const void* source;  // dense
  uint8_t* out;
  Choices choices = {};
  Floats weights = {};

  MOEFUSE_INLINE int items() const { return copies.tokens; }

  // `greatest_of` takes a number from each lane.
  template <class T, int V, class Greatest>
  MOEFUSE_INLINE void move(int token, Lanes lanes, Greatest greatest_of) const {
    bool has_copies = false;
    for_each_copy(token, [&](int, uint8_t*) { has_copies = true; });
    if (!has_copies) return;
    const auto for_each_pack = [&](auto body) {
      for (int column = lanes.index * V; column < envelope.width; column += lanes.count * V)
        body(column, load<T, V>(source, int64_t{token} * envelope.width + column));
    };
    // An FP8 layer rounds wider types first.
    const auto seen = [](float value) { return sizeof(T) == 2 ? value : widen(narrow<BFloat16>(value)); };

    float scale = 1;
    if (envelope.fp8) {
      uint32_t greatest = 0;
      for_each_pack([&](int, Pack<T, V> pack) {
        MOEFUSE_UNROLL
        for (int i = 0; i < V; ++i) {
          const uint32_t bits = magnitude_bits(seen(pack[i]));
          greatest = bits > greatest ? bits : greatest;
        }
      });
      scale = tight_scale(greatest_of(greatest));
      const float factor = 1 / scale;
      for_each_pack([&](int column, Pack<T, V> pack) {
        E4m3Codes<V> codes;
        MOEFUSE_UNROLL
        for (int i = 0; i < V; ++i) codes.item[i] = encode_e4m3(seen(pack[i]) * factor);
        for_each_copy(token, [&](int, uint8_t* row) { *reinterpret_cast<E4m3Codes<V>*>(row + column) = codes; });
      });
    } else {
      for_each_pack([&](int column, Pack<T, V> pack) {
        for_each_copy(token, [&](int, uint8_t* row) { store(row, column, pack); });
      });
    }
    if (weights) for_each_copy(token, [&](int slot, uint8_t* row) { enclose(token, slot, scale, row, lanes); });
  }

  template <class Body>
  MOEFUSE_INLINE void for_each_copy(int token, Body body) const {
    const int64_t stride = weights ? envelope.size() : envelope.values_end();
    for (int slot = token * copies.top_k; slot < (token + 1) * copies.top_k; ++slot) {
      const int64_t row = int64_t{copies.rows_of_slots[slot]} - first_row;
      if (within(row, int64_t{rows})) body(slot, out + row * stride);
    }
  }

  MOEFUSE_INLINE void enclose(int token, int slot, float scale, uint8_t* row, Lanes lanes) const {
    const int first = token * copies.top_k, rank = choices.rank_of(slot);
    for (int i = lanes.index; i < copies.top_k; i += lanes.count) {
      reinterpret_cast<int32_t*>(row + envelope.ids())[i] = choices.local_id(first + i, rank);
      with_type(weights.dtype, [&](auto type) {
        store(row + envelope.weights(), i, load<decltype(type), 1>(weights.data, first + i));
      });
    }
    if (lanes.index == 0) *reinterpret_cast<float*>(row + envelope.scale()) = scale;
    for (int64_t i = envelope.values_end() + lanes.index; i < envelope.ids(); i += lanes.count) row[i] = 0;
    for (int64_t i = envelope.scale() + 4 + lanes.index; i < envelope.weights(); i += lanes.count) row[i] = 0;
  }
};

// Takes the routing out of a message, and its values if they are codes. The results are dense.
struct OpenMessage {
  int rows;
  Envelope envelope;
  const uint8_t* message;
  void* values;
  int32_t* ids;
  void* weights;

  MOEFUSE_INLINE int items() const { return rows; }

  template <class T, int V, class Greatest>
  MOEFUSE_INLINE void move(int64_t row, Lanes lanes, Greatest) const {
    const uint8_t* bytes = message + row * envelope.size();
    for (int i = lanes.index; i < envelope.top_k; i += lanes.count) {
      ids[row * envelope.top_k + i] = reinterpret_cast<const int32_t*>(bytes + envelope.ids())[i];
      with_type(envelope.weights_dtype, [&](auto type) {
        store(weights, row * envelope.top_k + i, load<decltype(type), 1>(bytes + envelope.weights(), i));
      });
    }
    if (!envelope.fp8) return;
    const float scale = *reinterpret_cast<const float*>(bytes + envelope.scale());
    for (int column = lanes.index * V; column < envelope.width; column += lanes.count * V) {
      const E4m3Codes<V> codes = *reinterpret_cast<const E4m3Codes<V>*>(bytes + column);
      Real<T> decoded[V];
      MOEFUSE_UNROLL
      for (int i = 0; i < V; ++i) decoded[i] = decode_e4m3(codes.item[i]) * scale;
      store(values, row * envelope.width + column, Pack<T, V>::round(decoded));
    }
  }
};

// out[token] = the sum of its copies, in order of choice. Unlike in `Combine`, each part's rows are an array of their
// own.
struct SumCopies {
  Copies copies;
  int width;
  Floats out;
  const void* parts[kMostParts] = {};  // dense, of the type of `out`
  int first_rows[kMostParts] = {}, rows[kMostParts] = {};

  MOEFUSE_INLINE int items() const { return copies.tokens; }

  template <class T, int V, class Greatest>
  MOEFUSE_INLINE void move(int token, Lanes lanes, Greatest) const {
    constexpr int kBatch = 4;  // loads in flight for each lane
    for (int column = lanes.index * V; column < width; column += lanes.count * V) {
      Real<T> sum[V] = {};
      for (int first = 0; first < copies.top_k; first += kBatch) {
        Pack<T, V> packs[kBatch] = {};
        MOEFUSE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const T* row = first + i < copies.top_k ? row_of<T>(token * copies.top_k + first + i) : nullptr;
          if (row) packs[i] = load<T, V>(row, column);
        }
        MOEFUSE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          MOEFUSE_UNROLL
          for (int j = 0; j < V; ++j) sum[j] += packs[i][j];
        }
      }
      store(out.data, int64_t{token} * width + column, Pack<T, V>::round(sum));
    }
  }

  template <class T>
  MOEFUSE_INLINE const T* row_of(int slot) const {
    const uint32_t row = copies.rows_of_slots[slot];
    const void* array = nullptr;
    uint32_t place = 0;
    MOEFUSE_UNROLL
    for (int i = 0; i < kMostParts; ++i) {
      if (row - first_rows[i] < static_cast<uint32_t>(rows[i])) array = parts[i], place = row - first_rows[i];
    }
    return static_cast<const T*>(array) + int64_t{place} * width;
  }
};

}  // namespace moefuse
