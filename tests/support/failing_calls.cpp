// Preloaded into the program, this library plays a file system that fails. MESHTRAIN_TEST_FAIL is
// "CALL ERRNO SKIPPED COUNT PART". Of the calls of that kind (open, read, write, sync, lock, link,
// mkdir or rename) on paths that contain PART, each process makes SKIPPED as usual, and the next
// COUNT fail with ERRNO. Each failure is noted on standard error, so that a test can see that it
// happened. MESHTRAIN_TEST_STALE is a path. Any file of the same name ends up there once it is
// closed. MESHTRAIN_TEST_SLOW is "CALL RANK MILLISECONDS PART", and delays such calls of one rank.

#include "tests/support/failing_calls.h"

#include <dlfcn.h>
#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <string>
#include <thread>

namespace {

struct Fault {
  std::string call;
  int error_number = 0;
  int64_t skipped = 0;
  int64_t count = 0;
  std::string part;
};

const Fault& fault() {
  // It is never destroyed, since libraries still write while the program exits.
  static const Fault* const parsed = [] {
    auto* result = new Fault;
    const char* text = std::getenv("MESHTRAIN_TEST_FAIL");
    std::istringstream(text == nullptr ? "" : text) >> result->call >> result->error_number >>
        result->skipped >> result->count >> result->part;
    return result;
  }();
  return *parsed;
}

std::string path_of(const char* path) { return path; }
std::string path_of(int descriptor) {
  std::error_code closed;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), closed);
}

template <class File>
void sleep_if_slow(const char* kind, File file) {
  const char* setting = std::getenv("MESHTRAIN_TEST_SLOW");
  const char* own_rank = std::getenv("RANK");
  if (setting == nullptr || own_rank == nullptr) return;
  std::string call;
  std::string rank;
  int milliseconds = 0;
  std::string part;
  std::istringstream(setting) >> call >> rank >> milliseconds >> part;
  if (call == kind && rank == own_rank && path_of(file).find(part) != std::string::npos)
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

template <class File>
bool fails(const char* kind, File file) {
  sleep_if_slow(kind, file);
  static std::atomic<int64_t> calls = 0;
  if (fault().call != kind || path_of(file).find(fault().part) == std::string::npos) return false;
  const int64_t number = calls++ - fault().skipped;
  if (number < 0 || number >= fault().count) return false;
  std::fprintf(stderr, "injected a failed %s\n", kind);
  errno = fault().error_number;
  return true;
}

void move_if_stale(int descriptor) {
  const char* stale = std::getenv("MESHTRAIN_TEST_STALE");
  if (stale == nullptr) return;
  const std::filesystem::path path = path_of(descriptor);
  if (path.filename() == std::filesystem::path(stale).filename()) std::rename(path.c_str(), stale);
}

template <class Result, class File, class... Arguments>
Result fail_or_call(const char* kind, const char* name, File file, Arguments... arguments) {
  if (fails(kind, file)) return -1;
  return reinterpret_cast<Result (*)(File, Arguments...)>(::dlsym(RTLD_NEXT, name))(file,
                                                                                    arguments...);
}

}  // namespace

bool call_fails(const char* kind, const char* path) { return fails(kind, path); }

// The assembler names keep these apart from the C library's fortified declarations.
extern "C" {
int failing_open(const char* path, int flags, mode_t mode) __asm__("open");
int failing_open64(const char* path, int flags, mode_t mode) __asm__("open64");
ssize_t failing_read(int file, void* into, size_t bytes) __asm__("read");
ssize_t failing_pread(int file, void* into, size_t bytes, off_t at) __asm__("pread");
ssize_t failing_pread64(int file, void* into, size_t bytes, off_t at) __asm__("pread64");
ssize_t failing_write(int file, const void* from, size_t bytes) __asm__("write");
ssize_t failing_pwrite(int file, const void* from, size_t bytes, off_t at) __asm__("pwrite");
ssize_t failing_pwrite64(int file, const void* from, size_t bytes, off_t at) __asm__("pwrite64");
int failing_close(int file) __asm__("close");
int failing_fsync(int file) __asm__("fsync");
int failing_flock(int file, int operation) __asm__("flock");
int failing_link(const char* from, const char* to) __asm__("link");

int failing_open(const char* path, int flags, mode_t mode) {
  return fail_or_call<int>("open", "open", path, flags, mode);
}
int failing_open64(const char* path, int flags, mode_t mode) {
  return fail_or_call<int>("open", "open64", path, flags, mode);
}
ssize_t failing_read(int file, void* into, size_t bytes) {
  return fail_or_call<ssize_t>("read", "read", file, into, bytes);
}
ssize_t failing_pread(int file, void* into, size_t bytes, off_t at) {
  return fail_or_call<ssize_t>("read", "pread", file, into, bytes, at);
}
ssize_t failing_pread64(int file, void* into, size_t bytes, off_t at) {
  return fail_or_call<ssize_t>("read", "pread64", file, into, bytes, at);
}
ssize_t failing_write(int file, const void* from, size_t bytes) {
  return fail_or_call<ssize_t>("write", "write", file, from, bytes);
}
ssize_t failing_pwrite(int file, const void* from, size_t bytes, off_t at) {
  return fail_or_call<ssize_t>("write", "pwrite", file, from, bytes, at);
}
ssize_t failing_pwrite64(int file, const void* from, size_t bytes, off_t at) {
  return fail_or_call<ssize_t>("write", "pwrite64", file, from, bytes, at);
}
int failing_close(int file) {
  move_if_stale(file);
  return fail_or_call<int>("close", "close", file);
}
int failing_fsync(int file) { return fail_or_call<int>("sync", "fsync", file); }
int failing_link(const char* from, const char* to) {
  return fail_or_call<int>("link", "link", from, to);
}
int failing_flock(int file, int operation) {
  return fail_or_call<int>("lock", "flock", file, operation);
}
}
