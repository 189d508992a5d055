// Moves tokens between the tensors and a worker's scratch.
#pragma once

#include <span>

#include "attention/cpu/kernels.h"
#include "attention/problem.h"
#include "runtime/parallel.h"

namespace tilesieve::attention::cpu {

// One head of one batch entry.
struct Head {
  int batch;
  int index;
};

// In elements.
inline std::int64_t offset_of(const Operand& operand, Head head, int token) {
  return head.batch * operand.batch_stride + token * operand.token_stride + head.index * operand.head_stride;
}

template <class T>
T& at(const RowOperand& operand, Head head, int token) {
  return static_cast<T*>(operand.data)[head.batch * operand.batch_stride + head.index * operand.head_stride +
                                       token * operand.token_stride];
}

template <class T>
struct TokenMover {
  ElementType element;
  const Kernels<T>& kernels;

  // Fills a row of `target` for each token; with zeros if it is -1.
  void load(const Operand& operand, Head head, std::span<const int> tokens, int channels, T factor,
            Matrix<T> target) const {
    kernels.gather(
        {element, address(operand, head, 0), operand.token_stride, operand.channel_stride, tokens, channels},
        factor, target);
  }

  void store(const T* source, T factor, const Operand& operand, Head head, int token, int channels) const {
    kernels.narrow(element, source, channels, factor, address(operand, head, token));
  }

 private:
  void* address(const Operand& operand, Head head, int token) const {
    const bool half = element == ElementType::kFloat16 || element == ElementType::kBFloat16;
    const std::int64_t element_bytes = half ? 2 : sizeof(T);
    return static_cast<std::byte*>(operand.data) + element_bytes * offset_of(operand, head, token);
  }
};

// Calls work(head, rank, worker) in parallel for `ranks` pieces of each head. A head's pieces are handed out
// together, so that the workers share its operands in the cache.
template <class Work>
void for_each_item(int batch, int heads, int ranks, Work work) {
  runtime::parallel_for(std::int64_t{batch} * heads * ranks, [&](std::int64_t index, int worker) {
    const std::int64_t head = index / ranks;
    work(Head{static_cast<int>(head / heads), static_cast<int>(head % heads)},
         static_cast<int>(index % ranks), worker);
  });
}

}  // namespace tilesieve::attention::cpu
