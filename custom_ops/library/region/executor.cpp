#include "library/region/executor.h"

namespace onnxopt {

RunState::RunState(const RegionGraph& graph)
    : inputs(graph.input_indices().size()), addresses(graph.variables().size()) {
  for (const RegionNode& node : graph.nodes()) calls.push_back(node.op->create_call());
}

void Executor::execute(const RunContext& context, RunState& state) const {
  const ExecutionPlan& plan = *state.plan;
  const Buffer workspace =
      plan.workspace_bytes ? context.allocate_workspace(arena_, plan.workspace_bytes) : Buffer{};
  plan.assign_addresses(graph_, workspace.get(), state.addresses);

  // It stays empty if a node throws, since only some calls have then been prepared again.
  Addresses previous = std::move(state.prepared_addresses);
  const bool is_unchanged = previous == state.addresses;
  const bool is_resized = state.prepared_cache_lengths != state.cache_lengths;
  const auto make_context = [&](size_t index) {
    return InnerRunContext(context, graph_, graph_.nodes()[index], plan, state.shapes,
                           state.addresses);
  };
  const auto prepare_call = [&](size_t index) {
    const RegionNode& node = graph_.nodes()[index];
    if (previous.empty() || (is_resized && node.reads_cache_length) ||
        (!is_unchanged && has_moved(graph_, node, previous, state.addresses))) {
      state.calls[index]->prepare(make_context(index));
    }
  };
  for (size_t index = 0; index < state.calls.size();) {
    const RegionNode& node = graph_.nodes()[index];
    name_errors(node.op_type, node.name, [&] {
      if (const size_t length = plan.chain_lengths[index]; length > 1) {
        std::vector<InnerRunContext> contexts;
        for (size_t member = index; member < index + length; ++member) {
          prepare_call(member);
          contexts.push_back(make_context(member));
        }
        if (try_run_chain(std::span(state.calls).subspan(index, length), contexts)) {
          index += length;
          return;
        }
      }
      prepare_call(index);
      state.calls[index]->run(make_context(index));
      ++index;
    });
  }
  previous = state.addresses;
  state.prepared_addresses = std::move(previous);
  state.prepared_cache_lengths = state.cache_lengths;
}

}  // namespace onnxopt
