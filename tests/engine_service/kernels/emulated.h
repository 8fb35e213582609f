// Reads the next array from standard input.
#pragma once

#include <cstdio>
#include <cstdlib>

template <class T>
T* take(size_t count) {
  T* values = new T[count];
  if (std::fread(values, sizeof(T), count, stdin) != count) std::abort();
  return values;
}
