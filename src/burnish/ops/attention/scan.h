#pragma once

#include "burnish/ops/attention/documents.h"

namespace burnish::ops {

/// Successive heads share a query and a key.
struct ScanInputs {
  Tensor q;          // [tokens, key_heads, key_dim]
  Tensor k;          // likewise
  Tensor v;          // [tokens, heads, value_dim]
  Tensor log_decay;  // fp32 [tokens, heads]
  Tensor beta;       // likewise
};

/// Linear attention. Each head has an fp32 state S[key_dim, value_dim], which is zero at the start
/// of a document. For each token in turn,
///
///   S = S * exp(log_decay);  S = S + rate * k (v - S' k)';  out = S' q.
///
/// That is the gated delta rule. Unless it `corrects`, the term S' k is left out. The result is
/// shaped like v, and the memory holds the states.
Tensor scan(const ScanInputs& x, bool corrects, const Documents& documents,
            const RecurrentCache& memory = {});

}  // namespace burnish::ops
