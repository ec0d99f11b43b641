// Parses seeded mutations of the launch plan on standard input. Asserts the launchers' invariants
// for each one that is accepted, and prints their count.
//
//   plan_fuzzer SIGNATURE ARCH TRIALS < plan
#include <cassert>
#include <iostream>
#include <iterator>
#include <random>
#include <sstream>

#include "cuda/launcher/plan.cpp"

using namespace onnxopt::cuda;

void check_routes(const std::vector<Route>& routes, const Plan& plan) {
  int64_t previous_size = 0;
  for (const Route& route : routes) {
    assert(previous_size ? route.first_size > previous_size : route.first_size == 1);
    assert(route.kernel < plan.kernels.size());
    previous_size = route.first_size;
  }
}

bool is_accepted(const std::vector<std::string>& tokens, const char* signature, const char* arch) {
  std::stringstream text;
  for (const std::string& token : tokens) text << token << ' ';
  try {
    const Plan plan = parse_plan(text, signature, arch);
    assert(plan.fatbin_path == plan.fatbin_path.filename() && plan.fatbin_path != ".." &&
           !plan.routes.empty());
    check_routes(plan.routes, plan);
    check_routes(plan.routes_3xtf32, plan);
    for (const KernelPlan& kernel : plan.kernels)
      assert(kernel.threads > 0 && kernel.cluster_size > 0);
    return true;
  } catch (const onnxopt::Error&) {
    return false;
  }
}

int main(int, char** argv) {
  const std::vector<std::string> valid_tokens(std::istream_iterator<std::string>(std::cin), {});
  const std::string edge_tokens[] = {"",
                                     "0",
                                     "1",
                                     "-1",
                                     "2147483648",
                                     "9223372036854775807",
                                     "99999999999999999999",
                                     "..",
                                     "../x",
                                     "/x",
                                     std::string(1, '\0'),
                                     std::string(5000, 'a')};
  assert(is_accepted(valid_tokens, argv[1], argv[2]));
  std::mt19937 random(0);
  int accepted_count = 0;
  for (int trial = std::stoi(argv[3]); trial > 0; --trial) {
    std::vector<std::string> tokens = valid_tokens;
    for (int edit_count = 1 + random() % 3; edit_count > 0; --edit_count) {
      std::string& token = tokens[random() % tokens.size()];
      switch (random() % 4) {
        case 0:
          token = edge_tokens[random() % std::size(edge_tokens)];
          break;
        case 1:
          token = valid_tokens[random() % valid_tokens.size()];
          break;
        case 2:
          token.insert(random() % (token.size() + 1), 1, char(random()));
          break;
        default:
          tokens.resize(tokens.size() - random() % 8);
      }
    }
    accepted_count += is_accepted(tokens, argv[1], argv[2]);
  }
  std::cout << accepted_count;
}
