// Adjacent elements that move in one access of up to 16 bytes.
#pragma once

#include "common/numeric.cuh"

// How many elements the widest access holds.
template <class T>
constexpr int kVectorItems = 16 / sizeof(T);

// Its address must be a multiple of its size. `Vector<T>{}` holds zeros.
template <class T, int kCount = kVectorItems<T>>
struct alignas(kCount * sizeof(T)) Vector {
  static_assert(kCount > 0 && kCount <= kVectorItems<T> && (kCount & (kCount - 1)) == 0);

  // 16-bit values stay in pairs, or the compiler would spend a register on each.
  static constexpr bool kPaired = sizeof(T) == 2 && kCount > 1;
  static constexpr int kWords = kPaired ? kCount / 2 : kCount;
  using Word = std::conditional_t<kPaired, uint32_t, T>;

  Word words[kWords];

  static __device__ __forceinline__ Vector load(const T* from) {
    return bit_cast<Vector>(*reinterpret_cast<const Bits*>(from));
  }

  __device__ __forceinline__ void store(T* to) const {
    *reinterpret_cast<Bits*>(to) = bit_cast<Bits>(*this);
  }

  // Rounds kCount values to nearest.
  static __device__ __forceinline__ Vector of(const float* values) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPaired) {
        vector.words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
      } else {
        vector.words[i] = narrow<T>(values[i]);
      }
    }
    return vector;
  }

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (kPaired) {
      const float2 pair = unpack<T>(words[index / 2]);
      return index % 2 ? pair.y : pair.x;
    } else {
      return widen(words[index]);
    }
  }

 private:
  // A copy of the struct itself may be split into its members; a built-in type moves whole.
  static constexpr int kBytes = kCount * sizeof(T);
  using Bits = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;
};
