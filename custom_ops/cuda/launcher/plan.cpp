#include "cuda/launcher/plan.h"

#include <dlfcn.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <iomanip>

#include "library/tensor.h"

namespace onnxopt::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxTokenLength = 1024;
constexpr int64_t kMaxNumber = int64_t{1} << 40;

std::string format_range(int64_t min_value, int64_t max_value) {
  return "[" + std::to_string(min_value) + ", " + std::to_string(max_value) + "]";
}

// A plan is a sequence of whitespace-separated tokens in a fixed order.
class TokenReader {
 public:
  explicit TokenReader(std::istream& text) : text_(text) { next_token(); }

  bool at_end() const { return next_.empty(); }
  const std::string& peek() const { return next_; }

  bool accept(const std::string& token) {
    if (next_ != token) return false;
    next_token();
    return true;
  }

  void expect(const std::string& token) {
    if (!accept(token)) throw Error("expected '" + token + "', got '" + next_ + "'");
  }

  // A name has no path separator, so as a file name it cannot escape the plan's directory.
  std::string read_name() {
    const std::string token = next_token();
    constexpr char kAllowed[] = "abcdefghijklmnopqrstuvwxyz0123456789_.";
    if (token.empty() || token[0] == '.' || token.find_first_not_of(kAllowed) != token.npos) {
      throw Error("expected a name, got '" + token + "'");
    }
    return token;
  }

  int64_t read_number(const std::string& key, int64_t min_value, int64_t max_value) {
    const std::string token = next_token();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(token.data(), token.data() + token.size(), value);
    if (error != std::errc{} || end != token.data() + token.size() || value < min_value ||
        value > max_value) {
      throw Error(key + "=" + token + " is not an integer in " +
                  format_range(min_value, max_value));
    }
    return value;
  }

  int64_t read_field(const std::string& key, int64_t min_value, int64_t max_value) {
    expect(key);
    return read_number(key, min_value, max_value);
  }

 private:
  std::string next_token() {
    std::string token;
    text_ >> std::setw(kMaxTokenLength) >> token;
    std::swap(token, next_);
    return token;
  }

  std::istream& text_;
  std::string next_;
};

Settings read_settings(TokenReader& reader) {
  Settings settings;
  while (reader.accept("set")) {
    const std::string key = reader.read_name();
    if (!settings.values.emplace(key, reader.read_number(key, 0, kMaxNumber)).second) {
      throw Error(key + " is set twice");
    }
  }
  return settings;
}

KernelPlan read_kernel(TokenReader& reader) {
  KernelPlan kernel;
  kernel.name = reader.read_name();
  kernel.threads = reader.read_field("threads", 32, 1024);
  kernel.shared_bytes = reader.read_field("shared_bytes", 0, 1 << 20);
  kernel.cluster_size = reader.read_field("cluster", 1, 8);
  kernel.is_persistent = reader.read_field("persistent", 0, 1);
  kernel.settings = read_settings(reader);
  return kernel;
}

std::vector<Route> read_routes(TokenReader& reader, const std::string& keyword,
                               const std::vector<KernelPlan>& kernels) {
  std::vector<Route> routes;
  while (reader.accept(keyword)) {
    const int64_t size =
        routes.empty() ? reader.read_number(keyword, 1, 1)
                       : reader.read_number(keyword, routes.back().first_size + 1, kMaxNumber);
    const std::string name = reader.read_name();
    const auto kernel = std::ranges::find(kernels, name, &KernelPlan::name);
    if (kernel == kernels.end()) throw Error("a route names the unknown kernel " + name);
    routes.push_back({size, size_t(kernel - kernels.begin())});
  }
  return routes;
}

const char* get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value && *value ? value : nullptr;
}

// Must match the cache directory in cache.py.
fs::path get_cache_root() {
  if (const char* directory = get_environment_variable("ONNXOPT_CACHE_DIR")) return directory;
  if (const char* cache_home = get_environment_variable("XDG_CACHE_HOME")) {
    return fs::path(cache_home) / "onnxopt";
  }
  const char* home = get_environment_variable("HOME");
  passwd entry, *user = nullptr;
  char buffer[4096];
  if (!home) getpwuid_r(getuid(), &entry, buffer, sizeof buffer, &user);
  return fs::path(home ? home : user ? user->pw_dir : "/") / ".cache" / "onnxopt";
}

// Must match the kernel directory in kernel_cache.py.
fs::path get_cached_kernel_directory() {
  const char* variant = get_environment_variable("ONNXOPT_CUDA_VARIANT");
  if (!variant) return get_cache_root() / "kernels";
  if (std::string(variant).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") !=
      std::string::npos) {
    throw Error(std::string("ONNXOPT_CUDA_VARIANT=") + variant +
                " is not a kernel variant's name; unset it");
  }
  return get_cache_root() / "forced-variants" / variant / "kernels";
}

// Must match the subdirectory of the plans that Python writes for one SM count.
fs::path get_plan_subdirectory(int64_t sm_count) { return std::to_string(sm_count) + "_sms"; }

fs::path find_library_directory() {
  Dl_info library;
  std::error_code error;
  if (!dladdr(reinterpret_cast<void*>(&find_plan), &library)) return {};
  return fs::weakly_canonical(library.dli_fname, error).parent_path();
}

// Resolved at load time, because the working directory or a symlink may change later.
const fs::path kLibraryDirectory = find_library_directory();

// Must match the plan file names in kernel_cache.py, which splits a long signature into
// directories.
fs::path get_plan_file(const std::string& signature) {
  constexpr char kAllowed[] = "abcdefghijklmnopqrstuvwxyz0123456789_.,-";
  if (signature.size() >= kMaxTokenLength ||
      signature.find_first_not_of(kAllowed) != signature.npos) {
    throw Error("the node's attributes give the invalid kernel signature '" + signature + "'");
  }
  fs::path path;
  for (size_t offset = 0; offset < signature.size(); offset += kMaxFileNameLength) {
    path /= signature.substr(offset, kMaxFileNameLength);
  }
  return path += ".plan";
}

}  // namespace

int64_t Settings::get(const std::string& key, int64_t min_value, int64_t max_value) const {
  const auto match = values.find(key);
  if (match == values.end()) {
    throw Error("the launch plan's " + key + " is missing; " + kCompileHint);
  }
  if (match->second < min_value || match->second > max_value) {
    throw Error("the launch plan's " + key + "=" + std::to_string(match->second) + " is not in " +
                format_range(min_value, max_value) + "; " + kCompileHint);
  }
  return match->second;
}

Plan parse_plan(std::istream& text, const std::string& signature, const std::string& arch) {
  TokenReader reader(text);
  reader.expect("onnxopt_plan");
  if (!reader.accept(std::to_string(kPlanVersion))) {
    throw Error("another onnxopt release wrote it: its version is '" + reader.peek() + "', not " +
                std::to_string(kPlanVersion));
  }
  for (const std::string& token :
       {std::string("signature"), signature, std::string("arch"), arch}) {
    reader.expect(token);
  }
  Plan plan;
  reader.expect("image");
  plan.fatbin_path = reader.read_name();
  plan.fatbin_bytes = reader.read_field("bytes", 1, 1 << 30);
  plan.uses_pdl = reader.read_field("dependent_launch", 0, 1);
  reader.expect("gather");
  plan.gather_kernel = reader.read_name();
  plan.settings = read_settings(reader);
  while (reader.accept("kernel")) plan.kernels.push_back(read_kernel(reader));
  plan.routes = read_routes(reader, "route", plan.kernels);
  if (plan.routes.empty()) throw Error("expected 'route', got '" + reader.peek() + "'");
  plan.routes_3xtf32 = read_routes(reader, "exact_route", plan.kernels);
  while (reader.accept("prefetch")) {
    const int64_t first = reader.read_number("prefetch", 1, kMaxNumber);
    plan.prefetch_sizes.push_back({first, reader.read_number("prefetch", first, kMaxNumber)});
  }
  while (reader.accept("fallback")) {
    const int64_t min_sm_count = reader.read_number("fallback", 1, kMaxNumber);
    plan.fallbacks.push_back(
        {min_sm_count, reader.read_number("fallback", min_sm_count, kMaxNumber)});
  }
  reader.expect("end");
  if (!reader.at_end()) throw Error("unexpected '" + reader.peek() + "' after 'end'");
  return plan;
}

Plan find_plan(const std::string& signature, const std::string& arch, int sm_count) {
  // A deployment must not work only because this machine's cache happens to hold a kernel.
  std::error_code ignored;
  const bool is_build = fs::exists(kLibraryDirectory / "manifest.json", ignored);
  std::vector<fs::path> directories = {kLibraryDirectory / "kernels"};
  if (!is_build) directories.push_back(get_cached_kernel_directory());
  const std::string hint =
      is_build ? "run `onnxopt build MODEL DIR --arch " + arch + "` for this model" : kCompileHint;
  const auto read_plan = [&](const fs::path& directory,
                             const fs::path& subdirectory) -> std::optional<Plan> {
    const fs::path path = directory / subdirectory / get_plan_file(signature);
    std::ifstream text(path);
    if (!text) return std::nullopt;
    try {
      Plan plan = parse_plan(text, signature, arch);
      plan.fatbin_path = directory / plan.fatbin_path;
      return plan;
    } catch (const Error& error) {
      throw Error("cannot use " + path.string() + ": " + error.what() + "; " + hint);
    }
  };
  for (const fs::path& root : directories) {
    std::optional<Plan> plan = read_plan(root / arch, get_plan_subdirectory(sm_count));
    if (plan) return *plan;
    if (!(plan = read_plan(root / arch, {}))) continue;
    const auto fallback = std::ranges::find_if(plan->fallbacks, [&](const Fallback& range) {
      return range.min_sm_count <= sm_count && sm_count <= range.max_sm_count;
    });
    if (fallback == plan->fallbacks.end()) return *plan;
    if (const auto fallback_plan =
            read_plan(root / arch, get_plan_subdirectory(fallback->min_sm_count))) {
      return *fallback_plan;
    }
    // Tuning and checking put a plan beside the library to run exactly that plan.
    if (root != directories.back()) return *plan;
  }
  throw Error("this GPU is an " + arch + " with " + std::to_string(sm_count) + " SMs, for which " +
              directories.back().string() + " has no kernel " + signature + "; " + hint);
}

std::optional<size_t> find_kernel(const Plan& plan, const std::string& name) {
  const auto match = std::ranges::find(plan.kernels, name, &KernelPlan::name);
  return match == plan.kernels.end() ? std::nullopt : std::optional(match - plan.kernels.begin());
}

size_t require_kernel(const Plan& plan, const std::string& name) {
  const auto kernel = find_kernel(plan, name);
  if (!kernel) throw Error("the launch plan lacks " + name + "; " + kCompileHint);
  return *kernel;
}

}  // namespace onnxopt::cuda
