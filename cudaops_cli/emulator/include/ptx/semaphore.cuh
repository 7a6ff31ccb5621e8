// The host twin of cuda_src/ptx/semaphore.cuh.
#pragma once

#include "ptx/bulk.cuh"

namespace ptx {

inline void bulk_add(float* global, const void* shared, int bytes) {
  emulator::bulk_store(global, shared, bytes, emulator::Store::kAddFloat);
}

inline void semaphore_release(int* counter, int value) {
  emulator::bulk_wait(0);
  *counter = value;
}

inline int semaphore_acquire(const int* counter) { return *counter; }

inline void store_release(int* counter, int value) { semaphore_release(counter, value); }
inline void add_release(int* counter, int value) { *counter += value; }
inline int load_acquire(const int* counter) { return semaphore_acquire(counter); }

}  // namespace ptx
