// The host twin of cuda_src/ptx/relay.cuh.
#pragma once

#include "ptx/bulk.cuh"

namespace ptx {

inline void bulk_add(float* global, const void* shared, int bytes) {
  emulator::bulk_store(global, shared, bytes, emulator::Store::kAddFloat);
}

inline void announce_stores(int* counter, int value) {
  emulator::bulk_wait(0);
  *counter = value;
}

inline int announced(const int* counter) { return *counter; }

}  // namespace ptx
