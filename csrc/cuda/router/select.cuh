// The best k of a token's experts.
//
// A key holds an expert's place in the order above its number. Keys are distinct, so the next pick is the least key
// above the last one, and nothing has to be marked as taken. That is one instruction for each expert on Hopper if keys
// have 32 bits, so the first attempt gives up a rank's last bits to the number. Only where those bits could matter is
// it repeated with 64.
#pragma once

#include "cuda/router/row.cuh"

namespace moefuse::cuda {

// Makes zeros positive, and NaNs too, which therefore rank first.
__device__ __forceinline__ float canonical(float rank) { return __fadd_rn(rank, 0.f); }

// Comes after any canonical rank.
__device__ __forceinline__ float ineligible() { return __uint_as_float(0xffc00000u); }

// Falls as the rank rises.
__device__ __forceinline__ uint32_t place_of(float rank) {
  const int32_t bits = __float_as_int(rank);
  return bits ^ (~(bits >> 31) & 0x7fffffff);
}

template <class Key>
__device__ Key least_in(const Team& team, Key key) {
  if constexpr (sizeof(Key) == 4) {
    if (team.lanes == kWarp) return __reduce_min_sync(kAllLanes, key);
  }
  return team.reduce(key, [](Key a, Key b) { return min(a, b); });
}

// Writes the experts of the least `count` keys to `ids`. Returns whether two neighbours among them share their place.
template <class Key, class KeyOf>
__device__ bool pick(const Team& team, KeyOf key_of, uint32_t number_bits, int count, int32_t* ids) {
  Key last = ~Key{0}, closest = ~Key{0};
#pragma unroll 1
  for (int slot = 0; slot < count; ++slot) {
    // The keys that are taken wrap round to the largest gaps. Two chains halve the wait for 64-bit comparisons.
    Key even = key_of(0) + ~last, odd = key_of(1) + ~last;
#pragma unroll
    for (int i = 2; i < kHeld; i += 2) {
      even = min(even, key_of(i) + ~last);
      odd = min(odd, key_of(i + 1) + ~last);
    }
    const Key key = least_in(team, min(even, odd)) - ~last;
    ids[slot] = key & number_bits;  // from every lane, which is cheaper than a branch
    closest = min(closest, key ^ last);
    last = key;
  }
  return closest <= number_bits;
}

// `ranks` are canonical or ineligible. `ids` has room for one more than `count`: the best expert that is left out.
template <class Row>
__device__ void select_best(const Row& row, const Held& ranks, int count, int32_t* ids) {
  // The loops are so short that testing the team's size in them would take a third of their time.
  row.team.with_known_size([&](const Team& team) {
    const uint32_t number_bits = team.lanes * kHeld - 1;
    uint32_t keys[kHeld], bits_in_use = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      keys[i] = (place_of(ranks[i]) & ~number_bits) | row.expert(i);
      bits_in_use |= __float_as_uint(ranks[i]);
    }
    const bool tied = pick<uint32_t>(team, [&](int i) { return keys[i]; }, number_bits, count + 1, ids);
    if (!team.any(tied && (bits_in_use & number_bits))) return;

    team.sync();
    const auto whole_key = [&](int i) { return uint64_t{place_of(ranks[i])} << 32 | row.expert(i); };
    pick<uint64_t>(team, whole_key, number_bits, count, ids);
  });
}

}  // namespace moefuse::cuda
