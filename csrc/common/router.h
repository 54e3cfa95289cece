// The router and its losses, described without torch, and the arithmetic on a token's slots that both devices share.
#pragma once

#include "common/activation.h"
#include "common/pack.h"

namespace moefuse {

template <class R>
MOEFUSE_INLINE R exponential(R x) {
#ifdef __CUDA_ARCH__
  float power;  // expf takes eight more instructions for its last two bits
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.4426950408889634f));
  return power;
#else
  return std::exp(x);
#endif
}

// The softmax of one row, as a function of any of its logits.
template <class R>
struct Softmax {
  R max = 0, inverse_sum = 1;

  MOEFUSE_INLINE R operator()(R logit) const { return exponential(logit - max) * inverse_sum; }
  MOEFUSE_INLINE R logsumexp() const { return max - std::log(inverse_sum); }
};

// Dense [tokens, experts].
struct Logits {
  int tokens, experts;
  Floats values;

  template <class T>
  MOEFUSE_INLINE const T* row(int64_t token) const {
    return static_cast<const T*>(values.data) + token * experts;
  }
};

// How the logits of the chosen experts become weights.
struct Weighting {
  int top_k;
  bool softmax;  // otherwise sigmoid
  bool renormalize;
  double scale;

  template <class R>
  MOEFUSE_INLINE R score(Softmax<R> of_row, R logit) const {
    return softmax ? of_row(logit) : sigmoid(logit);
  }
};

// Chooses each token's experts and weighs them.
struct Route {
  Logits logits;
  Weighting weighting;
  const void* bias;  // [experts] Real; optional
  int groups, top_groups;
  Indices replay;  // [tokens, top_k]; replaces the choice if present
  void* weights;   // [tokens, top_k] Real
  int32_t* ids;

  MOEFUSE_INLINE bool drops_groups() const { return top_groups < groups; }

  // Otherwise the logits have the order of the scores, and keep it where those round to one value.
  MOEFUSE_INLINE bool ranks_by_score() const { return bias || drops_groups(); }

  // An id that is out of range stays so.
  MOEFUSE_INLINE int32_t replayed(int64_t slot) const {
    const int64_t id = replay[slot];
    return id == static_cast<int32_t>(id) ? static_cast<int32_t>(id) : -1;
  }
};

struct RouteGrad {
  Logits logits;
  Weighting weighting;
  const int32_t* ids;
  const void* d_weights;  // Real
  void* d_logits;
};

// One token's slots. The members of `team` take turns at them, and all members make the same calls.
template <class T, class Team>
struct Slots {
  using R = Real<T>;
  static constexpr R kEpsilon = 1e-20;

  Team team;
  Weighting weighting;
  int experts;
  const T* logits;
  Softmax<R> softmax;
  const int32_t* ids;

  MOEFUSE_INLINE void weigh(R* weights) const {
    const R factor = R(weighting.scale) * normalizer();
    team.for_each(weighting.top_k, [&](int slot) { weights[slot] = is_used(slot) ? factor * score(slot) : 0; });
  }

  // `fill(front)` must write -front * softmax to the whole row: that is the gradient at the experts not chosen.
  template <class Fill>
  MOEFUSE_INLINE void differentiate(const R* d_weights, T* d_logits, Fill&& fill) const {
    const R inverse = normalizer(), scale = weighting.scale;
    const R weighted = sum([&](int slot) { return d_weights[slot] * (score(slot) * inverse); });
    // Renormalising is a softmax of its own, whose gradient subtracts this. It leaves only the epsilon to the outer
    // one.
    const R inner_front = weighting.renormalize ? weighted : 0;
    const R front = !weighting.softmax ? 0 : scale * weighted * (weighting.renormalize ? kEpsilon * inverse : 1);
    fill(front);
    team.sync();

    team.for_each(weighting.top_k, [&](int slot) {
      if (!is_used(slot)) return;
      R d_weight = 0;  // A replay may name an expert twice. Its slots then write the same value.
      for (int other = 0; other < weighting.top_k; ++other) {
        if (ids[other] == ids[slot]) d_weight += d_weights[other] - inner_front;
      }
      const R p = score(slot), d_log_p = scale * d_weight * (p * inverse);
      d_logits[ids[slot]] = narrow<T>(weighting.softmax ? d_log_p - front * p : d_log_p * sigmoid(-logit(slot)));
    });
  }

 private:
  MOEFUSE_INLINE bool is_used(int slot) const { return within(ids[slot], experts); }
  MOEFUSE_INLINE R logit(int slot) const { return widen(logits[ids[slot]]); }
  MOEFUSE_INLINE R score(int slot) const { return weighting.score(softmax, logit(slot)); }

  template <class Term>
  MOEFUSE_INLINE R sum(Term&& term) const {
    R part = 0;
    team.for_each(weighting.top_k, [&](int slot) { part += is_used(slot) ? term(slot) : 0; });
    return team.sum(part);
  }

  MOEFUSE_INLINE R normalizer() const {
    return weighting.renormalize ? 1 / (sum([&](int slot) { return score(slot); }) + kEpsilon) : 1;
  }
};

// Which tokens are not padding: all, if there is no array.
struct TokenMask {
  const uint8_t* data;

  MOEFUSE_INLINE bool keeps(int64_t token) const { return !data || data[token]; }
};

// counts[expert] = the number of slots of kept tokens that chose it.
struct CountExperts {
  int tokens, top_k, experts;
  Indices ids;
  TokenMask mask;
  int64_t* counts;

  // -1 if the slot does not count.
  MOEFUSE_INLINE int expert_of(int slot) const {
    const int64_t id = ids[slot];
    return within(id, int64_t{experts}) && (!mask.data || mask.keeps(slot / top_k)) ? static_cast<int>(id) : -1;
  }
};

// Either loss is a factor times the sum of one term for each kept token. With counts it is the balance loss, whose
// term is the sum of counts * softmax. Without, it is the z-loss, whose term is logsumexp^2.
struct RouterLoss {
  Logits logits;
  TokenMask mask;
  const int64_t* counts;
  int top_k;
  Floats loss, factor;  // one value each

  MOEFUSE_INLINE void finish(double sum, double kept) const {
    const double value = kept == 0 || (counts && top_k == 0) ? 0
                         : counts                            ? logits.experts / (kept * kept * top_k)
                                                             : 1 / kept;
    factor.set(0, value);
    loss.set(0, value * sum);
  }
};

struct RouterLossGrad {
  Logits logits;
  TokenMask mask;
  const int64_t* counts;
  Floats d_loss, factor;
  void* d_logits;
};

}  // namespace moefuse
