// Each query has keys of its own, which all its heads share. So the heads fill the lanes, and a run
// of keys is gathered once for all of them.

#include <type_traits>

#include "burnish/kernels/cpu/isa/attention/attention.h"

namespace burnish::kernels::cpu::BURNISH_ISA {
namespace {

constexpr int64_t kQueriesAtOnce = 16;

/// Works on a block of one query's heads at a time.
template <class T>
class ChosenKeys {
 public:
  explicit ChosenKeys(const SparseAttentionArgs& args) : args_(args) {
    const int64_t dim = args.head_dim;
    Carver::lay_out([&](Carver& carver) {
      keys_ = carver.rows(kRunKeys, units(dim));
      keys_by_dim_ = carver.columns(dim, units(kRunKeys));
      Side* const sides[] = {&query_, &grad_out_};
      for (Side* side : sides) {
        side->by_head = carver.columns(kQueryBlock, units(dim));
        side->by_dim = carver.columns(dim, units(kQueryBlock));
        side->scores = carver.floats(kRunKeys * kQueryBlock);
        side->weights = carver.rows(kRunKeys, units(kQueryBlock));
      }
      weights_by_head_ = carver.rows(kQueryBlock, units(kRunKeys));
      sums_ = {carver.floats(kQueryBlock * dim), Dtype::kF32, dim};
      grad_keys_ = {carver.floats(kRunKeys * dim), Dtype::kF32, dim};
    });
  }

  void attend(int64_t query, int64_t head) {
    start(query, head);
    const bool sinks = args_.sinks != nullptr;
    for (int64_t i = 0; i < lanes_; ++i) {
      top_[i] = sinks && i < heads_ ? args_.sinks[head + i] : kNoScore;
      total_[i] = sinks ? 1 : 0;
    }
    while (gather()) {
      score(query_, args_.head_dim, args_.scale);
      for (int64_t lane = 0; lane < lanes_; lane += kLanes) soften(lane);
      for (int64_t i = 0; i < heads_; ++i)
        scale_row(row_of<float>(sums_, i), i, shrink_[i], args_.value_dim);
      add_keys(query_.weights, args_.value_dim);
    }
    for (int64_t i = 0; i < heads_; ++i) {
      const bool sees = total_[i] != 0;
      scale_row(row_of<T>(heads_of(args_.out, args_.value_dim), i), i, sees ? 1 / total_[i] : 0,
                args_.value_dim);
      log_sum_exp(i) = sees ? top_[i] + __builtin_logf(total_[i]) : kNoScore;
    }
  }

  /// Adds to `grad_rows`, which is fp32.
  void send_back(int64_t query, int64_t head, const Matrix& grad_rows) {
    start(query, head);
    const int64_t dim = args_.head_dim;
    const int64_t value_dim = args_.value_dim;
    const Matrix out = heads_of(args_.out, value_dim);
    const Matrix grad_out = heads_of(args_.grad_out, value_dim);
    pack({heads_of(args_.q, dim), true, dim, heads_}, query_.by_dim);
    pack({grad_out, false, heads_, value_dim}, grad_out_.by_head);
    pack({grad_out, true, value_dim, heads_}, grad_out_.by_dim);
    for (int64_t i = 0; i < heads_; ++i) {
      Floats sum{};
      for_each_vector(value_dim, [&](int64_t d, int64_t n) {
        sum += load(row_of<T>(out, i) + d, n) * load(row_of<T>(grad_out, i) + d, n);
      });
      total_[i] = sum_lanes(sum);
      top_[i] = log_sum_exp(i);
    }
    while (gather()) {
      score(query_, dim, args_.scale);
      score(grad_out_, value_dim, 1);
      for (int64_t lane = 0; lane < lanes_; lane += kLanes) differentiate(lane);
      add_keys(query_.weights, dim);
      product(count_, dim, heads_, query_.weights, query_.by_dim, grad_keys_, {});
      product(count_, value_dim, heads_, grad_out_.weights, grad_out_.by_dim, grad_keys_,
              grad_keys_);
      for (int64_t i = 0; i < count_; ++i) {
        float* to = row_of<float>(grad_rows, run_[i]);
        const float* grad = row_of<float>(grad_keys_, i);
        for_each_vector(dim, [&](int64_t d, int64_t n) {
          store(to + d, load(to + d, n) + load(grad + d, n), n);
        });
      }
    }
    for (int64_t i = 0; i < heads_; ++i)
      scale_row(row_of<T>(heads_of(args_.grad_q, dim), i), i, 1, dim);
  }

 private:
  using Operand = std::conditional_t<kInPairs<T>, Bf16, float>;

  /// The query, or the result's gradient.
  struct Side {
    Columns by_head;          // [dim, head]
    Columns by_dim;           // [head, dim]
    float* scores = nullptr;  // [key, head]: its products with the keys
    Rows weights;             // [key, head]: what it adds to the keys' gradient with
  };

  static int64_t units(int64_t depth) { return divide_up(depth, kPerUnit<T>); }
  static Matrix stored(Rows rows) {
    return {rows.data, kInPairs<T> ? Dtype::kBf16 : Dtype::kF32, rows.stride * kPerUnit<T>};
  }
  static BURNISH_INLINE Operand* at(Rows rows, int64_t key, int64_t lane) {
    return reinterpret_cast<Operand*>(rows.data + key * rows.stride) + lane;
  }
  static void product(int64_t rows, int64_t columns, int64_t depth, Rows a, Columns b, Matrix c,
                      Matrix addend, float alpha = 1) {
    multiply({kInPairs<T>, rows, columns, units(depth), a, b, c, addend, nullptr, alpha});
  }

  /// The block's part of the query's row, a head to a row.
  [[nodiscard]] Matrix heads_of(const Matrix& all, int64_t dim) const {
    return {from(all, query_row_, head_ * dim).data, all.dtype, dim};
  }
  [[nodiscard]] float& log_sum_exp(int64_t i) const {
    return args_.log_sum_exp[(head_ + i) * args_.queries + query_row_];
  }

  void start(int64_t query, int64_t head) {
    query_row_ = query;
    head_ = head;
    heads_ = min(kQueryBlock, args_.num_heads - head);
    lanes_ = round_up(heads_, kLanes);
    choice_ = 0;
    pack({heads_of(args_.q, args_.head_dim), false, heads_, args_.head_dim}, query_.by_head);
    __builtin_memset(sums_.data, 0, 4 * heads_ * sums_.stride);
  }

  /// Fetches the next run of keys, if any are left.
  [[gnu::flatten]] bool gather() {
    const int32_t* chosen = args_.indices + query_row_ * args_.top_k;
    const int64_t dim = args_.head_dim;
    for (count_ = 0; count_ < kRunKeys && choice_ < args_.top_k; ++choice_) {
      if (chosen[choice_] < 0) continue;
      const T* row = row_of<T>(args_.kv, run_[count_] = chosen[choice_]);
      Unit* to = keys_.data + count_++ * keys_.stride;
      for (int64_t d = 0; d < dim; d += kLanes * kPerUnit<T>)
        store_words(to + d / kPerUnit<T>, units_along(row + d, dim - d));
    }
    return count_ > 0;
  }

  void score(const Side& side, int64_t dim, float scale) const {
    product(count_, lanes_, dim, keys_, side.by_head, lanes_of(side.scores), {}, scale);
  }

  /// Adds the keys' first `dim` elements to each head's sum.
  void add_keys(Rows weights, int64_t dim) const {
    pack({stored(weights), true, heads_, count_}, weights_by_head_);
    if constexpr (kInPairs<T>) pack({stored(keys_), true, dim, count_}, keys_by_dim_);
    product(heads_, dim, count_, weights_by_head_,
            kInPairs<T> ? keys_by_dim_ : Columns{keys_.data, keys_.stride}, sums_, sums_);
  }

  template <class To>
  void scale_row(To* to, int64_t head, float factor, int64_t dim) const {
    const float* sums = row_of<float>(sums_, head);
    for_each_vector(dim,
                    [&](int64_t d, int64_t n) { store(to + d, load(sums + d, n) * factor, n); });
  }

  /// One step of the online softmax, for a vector of heads.
  [[gnu::flatten]] void soften(int64_t lane) {
    const float* scores = query_.scores + lane;
    const Rows weights = query_.weights;
    const int64_t count = count_;
    Floats top = load(top_ + lane);
    for (int64_t i = 0; i < count; ++i) top = max(top, load(scores + i * kQueryBlock));
    const Floats shrink = exp(load(top_ + lane) - top);
    Floats total = load(total_ + lane) * shrink;
    for (int64_t i = 0; i < count; ++i) {
      const Floats mass = exp(load(scores + i * kQueryBlock) - top);
      total += mass;
      store(at(weights, i, lane), mass);
    }
    store(top_ + lane, top);
    store(total_ + lane, total);
    store(shrink_ + lane, shrink);
  }

  [[gnu::flatten]] void differentiate(int64_t lane) const {
    const Floats log_total = load(top_ + lane, heads_ - lane);
    const Floats mean_grad = load(total_ + lane, heads_ - lane);
    const Side query = query_;
    const Side grad_out = grad_out_;
    const float scale = args_.scale;
    for (int64_t i = 0, count = count_; i < count; ++i) {
      const Floats probability = exp(load(query.scores + i * kQueryBlock + lane) - log_total);
      const Floats slope = load(grad_out.scores + i * kQueryBlock + lane) - mean_grad;
      store(at(grad_out.weights, i, lane), probability);
      store(at(query.weights, i, lane), probability * slope * scale);
    }
  }

  const SparseAttentionArgs& args_;
  int64_t query_row_ = 0;
  int64_t head_ = 0;
  int64_t heads_ = 0;
  int64_t lanes_ = 0;
  int64_t choice_ = 0;
  int64_t count_ = 0;
  int32_t run_[kRunKeys] = {};
  Rows keys_;            // [key, dim]
  Columns keys_by_dim_;  // likewise
  Side query_;
  Side grad_out_;
  Rows weights_by_head_;  // [head, key]
  Matrix sums_;           // [head, dim]
  Matrix grad_keys_;      // [key, dim]
  // Going back, these two hold the log-sum-exp, and the mean of the probabilities' gradient.
  float top_[kQueryBlock] = {};
  float total_[kQueryBlock] = {};
  float shrink_[kQueryBlock] = {};
};

/// Each hand sums the keys' gradients apart, so that the order of addition is fixed.
template <class T>
void sparse_backward(const SparseAttentionArgs& args) {
  const int64_t hands = min(thread_count(), 16);
  const int64_t dim = args.head_dim;
  const Scratch parts(4 * hands * args.keys * dim);
  const Matrix sums{parts.as<float>(), Dtype::kF32, dim};
  for_each_task(hands, [&](int64_t hand) {
    const Matrix own = from(sums, hand * args.keys, 0);
    __builtin_memset(own.data, 0, 4 * args.keys * dim);
    ChosenKeys<T> worker(args);
    for (int64_t query = 0; query < args.queries; ++query) {
      if (query / kQueriesAtOnce % hands != hand) continue;
      for (int64_t head = 0; head < args.num_heads; head += kQueryBlock)
        worker.send_back(query, head, own);
    }
  });
  for_each_range(args.keys, rows_per_task(dim), [&](int64_t begin, int64_t end) {
    for (int64_t key = begin; key < end; ++key) {
      for_each_vector(dim, [&](int64_t d, int64_t n) {
        Floats sum{};
        for (int64_t hand = 0; hand < hands; ++hand)
          sum += load(row_of<float>(sums, hand * args.keys + key) + d, n);
        store(row_of<T>(args.grad_kv, key) + d, sum, n);
      });
    }
  });
}

}  // namespace

void sparse_attention(const SparseAttentionArgs& args) {
  with_type(args.q.dtype, [&]<class T>(T) {
    if (args.grad_out.data != nullptr) return sparse_backward<T>(args);
    const int64_t grain = min(kQueriesAtOnce, divide_up(args.queries, thread_count()));
    for_each_range(args.queries, max(grain, 1), [&](int64_t begin, int64_t end) {
      ChosenKeys<T> worker(args);
      for (int64_t query = begin; query < end; ++query) {
        for (int64_t head = 0; head < args.num_heads; head += kQueryBlock)
          worker.attend(query, head);
      }
    });
  });
}

}  // namespace burnish::kernels::cpu::BURNISH_ISA
