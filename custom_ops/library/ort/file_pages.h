// Returns resident pages of a mapped file, such as a model's external data, to the system.
#pragma once

#include <cstddef>
#include <span>

namespace onnxopt {

// Never changes what `bytes` reads as: the next access maps the file's pages again. It therefore
// does nothing unless the kernel confirms that they are unmodified pages of a private file mapping.
// Heap memory has no other copy, and other nodes, sessions or the user may still read it.
void release_file_pages(std::span<const std::byte> bytes);

}  // namespace onnxopt
