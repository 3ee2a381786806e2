// Run the native kernel where there is no Python, such as under an emulator.
//
//   run_draws LIBRARY
//
// Each request on standard input is a Formula, a Call and the memory to work on, each after its
// length in 8 bytes. The Call's addresses count from the start of that memory. The reply is the
// memory after the draw. A path that the library does not support here ends the program.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <vector>

namespace {

enum Field { kOut = 0, kRowStarts = 3, kPath = 4 };  // of Call in native/draw.cpp

template <class Item>
bool receive(std::vector<Item>& items) {
  uint64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) return false;
  items.resize(bytes / sizeof(Item));
  return std::fread(items.data(), 1, bytes, stdin) == bytes;
}

int fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  return 1;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return fail("usage: run_draws LIBRARY");
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fail(dlerror());
  const auto supports = reinterpret_cast<int (*)(int)>(dlsym(library, "shardinit_supports"));
  const auto draw = reinterpret_cast<void (*)(void*, void*)>(dlsym(library, "shardinit_draw"));

  std::vector<char> formula, memory;
  std::vector<uint64_t> call;
  while (receive(formula) && receive(call) && receive(memory)) {
    if (!supports(call[kPath])) return fail("The library does not support that path here.");
    const auto base = reinterpret_cast<uint64_t>(memory.data());
    call[kOut] += base;
    if (call[kRowStarts]) call[kRowStarts] += base;
    draw(formula.data(), call.data());
    std::fwrite(memory.data(), 1, memory.size(), stdout);
    std::fflush(stdout);
  }
}
