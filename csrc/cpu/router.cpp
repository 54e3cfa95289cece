// The router and its losses, token by token.
#include <numeric>

#include "cpu/loops.h"
#include "cpu/steps.h"

namespace moefuse::cpu {
namespace {

// A team of one thread.
struct Alone {
  template <class Body>
  void for_each(int count, Body&& body) const {
    for (int i = 0; i < count; ++i) body(i);
  }
  template <class R>
  R sum(R value) const {
    return value;
  }
  void sync() const {}
};

// Calls body(a value of the element type, token) for every token.
template <class Body>
void for_each_token(const Logits& logits, const Body& body) {
  with_type(logits.values.dtype,
            [&](auto type) { in_parallel(logits.tokens, logits.experts, [&](int64_t token) { body(type, token); }); });
}

template <class T>
Softmax<Real<T>> softmax_of(const T* logits, int experts) {
  Real<T> max = -INFINITY;
  for (int expert = 0; expert < experts; ++expert) max = std::max(max, widen(logits[expert]));
  double sum = 0;
  for (int expert = 0; expert < experts; ++expert) sum += exponential(widen(logits[expert]) - max);
  return {max, Real<T>(1 / sum)};
}

template <class T>
Slots<T, Alone> slots_of(const Logits& logits, const Weighting& weighting, const int32_t* ids, int64_t token) {
  const T* row = logits.row<T>(token);
  const auto softmax = weighting.softmax ? softmax_of(row, logits.experts) : Softmax<Real<T>>{};
  return {{}, weighting, logits.experts, row, softmax, ids + token * weighting.top_k};
}

std::vector<int> range(int begin, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

// The `count` candidates of highest rank, in order. NaN is highest, and ties go to the lower index.
template <class R>
std::vector<int> best(int count, std::vector<int> candidates, const std::vector<R>& ranks) {
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(), [&](int a, int b) {
    if (std::isnan(ranks[a]) != std::isnan(ranks[b])) return std::isnan(ranks[a]);
    return ranks[a] > ranks[b] || (!(ranks[a] < ranks[b]) && a < b);
  });
  candidates.resize(count);
  return candidates;
}

template <class R>
std::vector<int> eligible_experts(const Route& route, const std::vector<R>& ranks) {
  if (!route.drops_groups()) return range(0, ranks.size());
  const int size = ranks.size() / route.groups;
  std::vector<R> group_ranks;
  for (int group = 0; group < route.groups; ++group) {
    const std::vector<int> pair = best(2, range(group * size, size), ranks);
    group_ranks.push_back(ranks[pair[0]] + ranks[pair[1]]);
  }
  std::vector<int> experts;
  for (const int group : best(route.top_groups, range(0, route.groups), group_ranks)) {
    for (int i = 0; i < size; ++i) experts.push_back(group * size + i);
  }
  return experts;
}

template <class T>
std::vector<int> choose(const Route& route, const T* logits, Softmax<Real<T>> softmax) {
  std::vector<Real<T>> ranks(route.logits.experts);
  for (size_t expert = 0; expert < ranks.size(); ++expert) {
    const Real<T> logit = widen(logits[expert]);
    ranks[expert] = route.ranks_by_score() ? route.weighting.score(softmax, logit) : logit;
    if (route.bias) ranks[expert] += static_cast<const Real<T>*>(route.bias)[expert];
  }
  return best(route.weighting.top_k, eligible_experts(route, ranks), ranks);
}

template <class T>
double expected_count(const int64_t* counts, const T* logits, int experts, Softmax<Real<T>> softmax) {
  double sum = 0;
  for (int expert = 0; expert < experts; ++expert) sum += counts[expert] * softmax(widen(logits[expert]));
  return sum;
}

}  // namespace

void run(const Route& route) {
  const int top_k = route.weighting.top_k;
  for_each_token(route.logits, [&](auto type, int64_t token) {
    using T = decltype(type);
    const auto slots = slots_of<T>(route.logits, route.weighting, route.ids, token);
    if (route.replay.data) {
      for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) route.ids[slot] = route.replayed(slot);
    } else {
      std::copy_n(choose(route, slots.logits, slots.softmax).begin(), top_k, route.ids + token * top_k);
    }
    slots.weigh(static_cast<Real<T>*>(route.weights) + token * top_k);
  });
}

void run(const RouteGrad& grad) {
  const int experts = grad.logits.experts;
  for_each_token(grad.logits, [&](auto type, int64_t token) {
    using T = decltype(type);
    const auto slots = slots_of<T>(grad.logits, grad.weighting, grad.ids, token);
    const auto* d_weights = static_cast<const Real<T>*>(grad.d_weights) + token * grad.weighting.top_k;
    T* d_logits = static_cast<T*>(grad.d_logits) + token * experts;
    slots.differentiate(d_weights, d_logits, [&](Real<T> front) {
      for (int expert = 0; expert < experts; ++expert) {
        d_logits[expert] = narrow<T>(front == 0 ? 0 : -front * slots.softmax(widen(slots.logits[expert])));
      }
    });
  });
}

void run(const CountExperts& count) {
  std::fill_n(count.counts, count.experts, 0);
  for (int slot = 0; slot < count.tokens * count.top_k; ++slot) {
    if (const int expert = count.expert_of(slot); expert >= 0) ++count.counts[expert];
  }
}

void run(const RouterLoss& loss) {
  const int experts = loss.logits.experts;
  std::vector<double> terms(loss.logits.tokens);
  for_each_token(loss.logits, [&](auto type, int64_t token) {
    if (!loss.mask.keeps(token)) return;
    const auto* logits = loss.logits.row<decltype(type)>(token);
    const auto softmax = softmax_of(logits, experts);
    terms[token] =
        loss.counts ? expected_count(loss.counts, logits, experts, softmax) : std::pow(softmax.logsumexp(), 2);
  });
  int kept = 0;
  for (int token = 0; token < loss.logits.tokens; ++token) kept += loss.mask.keeps(token);
  loss.finish(std::accumulate(terms.begin(), terms.end(), 0.0), kept);
}

void run(const RouterLossGrad& grad) {
  const int experts = grad.logits.experts;
  const double d_term = grad.d_loss.get<double>(0) * grad.factor.get<double>(0);
  for_each_token(grad.logits, [&](auto type, int64_t token) {
    using T = decltype(type);
    T* d_logits = static_cast<T*>(grad.d_logits) + token * experts;
    if (!grad.mask.keeps(token)) return std::fill(d_logits, d_logits + experts, T{});
    const T* logits = grad.logits.row<T>(token);
    const auto softmax = softmax_of(logits, experts);
    const double shift = grad.counts ? -expected_count(grad.counts, logits, experts, softmax) : 2 * softmax.logsumexp();
    for (int expert = 0; expert < experts; ++expert) {
      const double count = grad.counts ? grad.counts[expert] : 0;
      d_logits[expert] = narrow<T>(d_term * (count + shift) * softmax(widen(logits[expert])));
    }
  });
}

}  // namespace moefuse::cpu
