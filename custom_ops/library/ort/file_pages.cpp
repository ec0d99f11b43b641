#include "library/ort/file_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <string>
#include <vector>

namespace onnxopt {
namespace {

// Each release reads /proc/self/maps, which has a line for every mapped weight.
constexpr size_t kMinReleasedBytes = 64 << 10;

// Bits of an entry of /proc/self/pagemap.
constexpr uint64_t kPagePresent = uint64_t{1} << 63;
constexpr uint64_t kPageSwapped = uint64_t{1} << 62;
constexpr uint64_t kPageFileBacked = uint64_t{1} << 61;

// A write to a private mapping replaces the file's page with an anonymous one.
bool has_no_anonymous_page(uintptr_t first_page, size_t page_count) {
  std::vector<uint64_t> entries(page_count);
  const ssize_t byte_count = page_count * sizeof(uint64_t);
  const int descriptor = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return false;
  const ssize_t read_count =
      pread(descriptor, entries.data(), byte_count, first_page * sizeof(uint64_t));
  close(descriptor);
  return read_count == byte_count && std::ranges::none_of(entries, [](uint64_t entry) {
           return (entry & (kPagePresent | kPageSwapped)) && !(entry & kPageFileBacked);
         });
}

// A shared mapping may be a driver's, such as pinned memory, whose pages cannot be mapped again.
bool is_in_private_file_mapping(uintptr_t begin, uintptr_t end) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t mapping_begin, mapping_end;
    char sharing;
    uint64_t inode;
    const int field_count =
        std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %*3c%c %*s %*s %" SCNu64,
                    &mapping_begin, &mapping_end, &sharing, &inode);
    if (field_count != 4) return false;
    if (begin < mapping_end)
      return mapping_begin <= begin && end <= mapping_end && sharing == 'p' && inode != 0;
  }
  return false;
}

}  // namespace

void release_file_pages(std::span<const std::byte> bytes) {
  const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<uintptr_t>(bytes.data());
  // Partial pages at the ends stay, since another thread may be writing the rest of them.
  const uintptr_t begin = (address + page_size - 1) / page_size * page_size;
  const uintptr_t end = (address + bytes.size()) / page_size * page_size;
  if (end < begin + kMinReleasedBytes) return;
  if (has_no_anonymous_page(begin / page_size, (end - begin) / page_size) &&
      is_in_private_file_mapping(begin, end)) {
    // This fails for locked pages, which stay resident.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
  }
}

}  // namespace onnxopt
