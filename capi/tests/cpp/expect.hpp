// What the tests assert with. Unlike `assert`, it holds in every kind of build.
#pragma once

#include <cstdio>
#include <cstdlib>

#define EXPECT(...) expect(__VA_ARGS__, #__VA_ARGS__, __FILE__, __LINE__)
#define EXPECT_THROWS(Exception, ...) EXPECT(throws<Exception>([&] { (void)(__VA_ARGS__); }))

inline constexpr std::size_t MiB = 1 << 20;

inline void expect(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
  std::abort();
}

template <class Exception, class Step>
bool throws(Step step) {
  try {
    step();
  } catch (const Exception&) {
    return true;
  }
  return false;
}
